"""The small runs that the tests of training share.

Run as a module under curvax 0.3.0, it writes the checkpoints in `format-1`.
"""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx

import curvax as cx
from examples import networks

T = np.linspace(0, 2, 30)
DATA = 3 * np.exp(-1.5 * T)
X = np.linspace(-1, 1, 20)
SKETCHED = cx.HFNGD(policy=cx.SketchPolicy(64))
ADAM = optx.OptaxMinimiser(optax.adam(0.05, mu_dtype=jnp.bfloat16), 0, 0)


def decay(p, data):
    return p[0] * jnp.exp(-p[1] * T) - data


def fit(solver=None, fn=decay, start=(1.0, 1.0), data=DATA, **kwargs):
    kwargs.setdefault("progress", False)
    return cx.train(fn, solver or cx.HFNGD(), jnp.array(start), data, **kwargs)


def sine(params, x):
    return jax.vmap(networks.mlp, (None, 0))(params, x) - jnp.sin(3 * x)


def points(key):
    return jax.random.uniform(key, (100, 1), minval=-1, maxval=1)


def train_sine(solver=SKETCHED, width=8, **kwargs):
    params = networks.init_mlp(jax.random.key(0), [1, width, width, 1])
    kwargs = {"resample": points, "resample_every": 4, "progress": False} | kwargs
    return cx.train(sine, solver, params, points(jax.random.key(1)), **kwargs)


def layer(p, data):
    x, values = data
    return jnp.tanh(jnp.outer(x, p[0])) @ p[1] - values


def train_layer(x=X, values=None, seed=0, fn=layer, solver=ADAM, **kwargs):
    """A network whose last layer starts at zero, so its first loss says little."""
    start = np.random.RandomState(seed).normal(size=4), np.zeros(4)
    data = x, np.sin(3 * X) if values is None else values
    with jax.numpy_dtype_promotion("standard"):
        return fit(solver, fn, start, data, **kwargs)


def other_points(key):
    x = jax.random.uniform(key, X.shape, minval=-1, maxval=1)
    return x, jnp.sin(3 * x)


# Each run of format 1, and the cap on its steps.
OLD_RUNS = {
    "network": (train_sine, 6),
    "fit": (fit, 2),
    "paper": (partial(fit, cx.HFNGD.paper()), 2),
    "finished": (fit, 100),
    "optax": (train_layer, 20),
    "redrawn": (partial(train_layer, resample=other_points, resample_every=8), 20),
}
OLD_FOLDER = Path(__file__).with_name("format-1")

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for name, (run, steps) in OLD_RUNS.items():
        if not (path := OLD_FOLDER / f"{name}.zip").exists():
            print(name, run(max_steps=steps, checkpoint=path).message)
