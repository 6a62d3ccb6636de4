"""Problems that a network can fit on its points, and get wrong between them.

`python -m benchmarks.pitfalls` trains each from five seeds, with default settings.
"""

import argparse
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import curvax as cx
from examples.networks import forward_laplacian, mlp
from examples.problem import Problem, grid, mean_square_scaled, relative_error

from .tables import Table

# The boundary of the L-shaped domain, in steps of length one.
OUTLINE = (0, 1, 1, 0, -1, -1, -1, 0, 0), (0, 0, 1, 1, 1, 0, -1, -1, 0)
SQUARE = (-1, -1), (1, 1)


class Pitfall(NamedTuple):
    """A problem, and the arguments of `train` that keep a network honest on it."""

    problem: Problem
    training: dict[str, Any]


def glorot_uniform(key, sizes):
    draw, shapes = jax.nn.initializers.glorot_uniform(), [*itertools.pairwise(sizes)]
    pairs = zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    return [(draw(key, shape, float), jnp.zeros(shape[1])) for key, shape in pairs]


def field(params, points):
    return jax.vmap(mlp, (None, 0))(params, points)[:, 0]


def growth(params, t):
    u, slope, _ = jax.vmap(forward_laplacian, (None, 0))(params, t)
    return {
        "equation": mean_square_scaled(slope[:, 0] - u * (1 - u / 1000)),
        "start": mlp(params, jnp.zeros(1)) - 1,
    }


@jax.jit
def times(key):
    return jax.random.uniform(key, (350, 1), maxval=5)


def logistic(key, hidden=(20, 20, 20)):
    """u′ = u(1 − u/1000) from u(0) = 1. A network can jump to u = 0 between points."""

    def error(params):
        t = jnp.linspace(0, 5, 1000)
        return relative_error(field(params, t[:, None]), 1000 / (1 + 999 * jnp.exp(-t)))

    network_key, point_key, key = jax.random.split(key, 3)
    params = glorot_uniform(network_key, [1, *hidden, 1])
    problem = Problem(growth, params, times(point_key), error)
    return Pitfall(problem, {"resample": times, "key": key})


def corner_solution(points):
    x, y = points.T
    angle = jnp.arctan2(y, x) % (2 * jnp.pi)
    return jnp.hypot(x, y) ** (2 / 3) * jnp.sin(2 * angle / 3)


def laplace(params, inside, power):
    along = jnp.arange(180.0) * 8 / 180
    sides = (jnp.interp(along, jnp.arange(9.0), jnp.array(x, float)) for x in OUTLINE)
    edge = jnp.stack([*sides], 1)
    *_, laplacian = jax.vmap(forward_laplacian, (None, 0))(params, inside)
    weights = jnp.linalg.norm(inside, axis=1, keepdims=True) ** power
    return {
        "equation": mean_square_scaled(weights * laplacian),
        "boundary": mean_square_scaled(field(params, edge) - corner_solution(edge)),
    }


@functools.cache
def weighted_laplace(power):
    """One function for every seed, so that they share a compilation."""
    return functools.partial(laplace, power=power)


@jax.jit(static_argnums=1)
def in_the_l(key, count=600):
    point_key, square_key = jax.random.split(key)
    corners = jnp.array([[0.0, 0], [-1, 0], [-1, -1]])
    corner = jax.random.choice(square_key, corners, (count,))
    return corner + jax.random.uniform(point_key, (count, 2))


def l_shape(key, power=0):
    """Δu = 0 around a re-entrant corner, at which the gradient of u is infinite.

    The equation is weighted by this `power` of the distance from the corner.
    """

    def error(params):
        test = in_the_l(jax.random.key(0), 10_000)
        return relative_error(field(params, test), corner_solution(test))

    network_key, point_key, key = jax.random.split(key, 3)
    params = glorot_uniform(network_key, [2, 20, 20, 1])
    problem = Problem(weighted_laplace(power), params, in_the_l(point_key), error)
    return Pitfall(problem, {"resample": in_the_l, "key": key})


def wave(points):
    return jnp.sin(3 * points[:, 0]) * jnp.cos(2 * points[:, 1])


def misfit(params, data):
    return field(params, data[0]) - data[1]


def noisy(key):
    """300 values with noise 0.1, and 100 more to validate. A network fits the noise."""

    def error(params):
        test = grid(*SQUARE, 100)
        return relative_error(field(params, test), wave(test))

    network_key, point_key, noise_key = jax.random.split(key, 3)
    points = jax.random.uniform(point_key, (400, 2), minval=-1, maxval=1)
    values = wave(points) + 0.1 * jax.random.normal(noise_key, (400,))
    params = glorot_uniform(network_key, [2, 32, 32, 1])
    problem = Problem(misfit, params, (points[:300], values[:300]), error)
    return Pitfall(problem, {"validation": (points[300:], values[300:])})


@jax.jit(static_argnums=0)
def by_adam(residuals, params, args, validation):
    """The iterate of least validation loss in 4,000 steps of Adam."""
    adam = optax.adam(3e-3)

    def loss(params, data):
        return jnp.mean(residuals(params, data) ** 2)

    def step(carry, _):
        params, state, best = carry
        updates, state = adam.update(jax.grad(loss)(params, args), state)
        params = optax.apply_updates(params, updates)
        now = params, loss(params, validation)
        return (params, state, optax.tree.where(now[1] < best[1], now, best)), None

    start = params, adam.init(params), (params, loss(params, validation))
    return jax.lax.scan(step, start, length=4000)[0][2][0]


PITFALLS = {
    "logistic": logistic,
    "l-shape": l_shape,
    "weighted-l-shape": functools.partial(l_shape, power=1),
    "noisy": noisy,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PITFALLS, default=[*PITFALLS])
    parser.add_argument("--seeds", type=int, default=5, help="how many")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    header = "problem", "seed", "error", "Adam's", "steps", "ending"
    table = Table("pitfalls", *header)
    for name, seed in itertools.product(options.problems, range(options.seeds)):
        (residuals, *start, error), training = PITFALLS[name](jax.random.key(seed))
        run = cx.train(residuals, cx.HFNGD(), *start, **training, progress=False)
        adams = "–"
        if "validation" in training:
            adams = f"{error(by_adam(residuals, *start, **training)):.2e}"
        ending = len(run.history["step"]), run.message.partition(":")[0]
        table.add(name, seed, f"{error(run.value):.2e}", adams, *ending)


if __name__ == "__main__":
    main()
