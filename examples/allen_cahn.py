"""Allen-Cahn with a modified MLP: `python -m examples.allen_cahn`.

u_t − 1e-4 u_xx + 5u³ − 5u = 0 on [−1, 1] × [0, 1], periodic, from x² cos πx.
"""

import jax
import jax.numpy as jnp

from .allen_cahn_reference import DIFFUSION, REACTION, reference
from .command import main
from .networks import init_mlp
from .pictures import solution_and_error
from .problem import Problem, mean_square_scaled, midpoints, relative_error

PAPER = {"width": 128, "depth": 4, "points": 16384}


def u(params, t, x):
    """Each hidden layer blends two encodings of the input, which is periodic in x."""

    def layer(weight, bias, z):
        return jnp.tanh(z @ weight + bias)

    z = jnp.stack([t, jnp.cos(jnp.pi * x), jnp.sin(jnp.pi * x)])
    first, second = (layer(*encoder, z) for encoder in params["encoders"])
    *hidden, (weight, bias) = params["layers"]
    for pair in hidden:
        z = second + layer(*pair, z) * (first - second)
    return (z @ weight + bias)[0]


def equation(params, t, x):
    def u_x(x):
        return jax.jvp(lambda x: u(params, t, x), (x,), (1.0,))[1]

    value, u_t = jax.jvp(lambda t: u(params, t, x), (t,), (1.0,))
    u_xx = jax.jvp(u_x, (x,), (1.0,))[1]
    return u_t - DIFFUSION * u_xx + REACTION * (value**3 - value)


def residuals(params, args):
    t, x, line = args
    interior = jax.vmap(equation, (None, 0, 0))(params, t, x)
    start = jax.vmap(u, (None, None, 0))(params, 0.0, line)
    mismatch = start - line**2 * jnp.cos(jnp.pi * line)
    return mean_square_scaled(interior), mean_square_scaled(mismatch)


def solution(params, t, x):
    return jax.vmap(lambda t: jax.vmap(u, (None, None, 0))(params, t, x))(t)


def sample(key, points):
    times, places = jax.random.uniform(key, (2, points))
    return times, 2 * places - 1, midpoints(-1, 1, 500)


def problem(key, width=32, depth=3, points=4096):
    layer_key, point_key, *encoder_keys = jax.random.split(key, 4)
    params = {
        "encoders": [init_mlp(key, [3, width])[0] for key in encoder_keys],
        "layers": init_mlp(layer_key, [3, *[width] * depth, 1]),
    }
    t, x, given = reference()

    def error(params):
        return relative_error(solution(params, t, x), given)

    return Problem(residuals, params, sample(point_key, points), error)


def redraw(args, key):
    return sample(key, len(args[0]))


def draw(params, path):
    t, x, given = reference()
    solution_and_error(path, "u", {"t": t, "x": x}, solution(params, t, x), given)


if __name__ == "__main__":
    main("allen_cahn", problem, PAPER, draw, redraw)
