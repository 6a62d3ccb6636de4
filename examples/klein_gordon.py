"""Klein-Gordon with a separable network: `python -m examples.klein_gordon`.

u_tt − Δu + u² = f on [−5, 5]² × [0, 1]. The network is a sum of products of three
functions of one variable, so a grid of N³ points costs 3N evaluations.
"""

import jax
import jax.numpy as jnp

from .command import main
from .networks import forward_laplacian, init_mlp
from .pictures import solution_and_error
from .problem import Problem, jittered, mean_square_scaled, midpoints, relative_error

AXES = (0.0, 1.0), (-5.0, 5.0), (-5.0, 5.0)  # t, x, y
PAPER = {"widths": (128,) * 4, "points": (64, 64, 64)}


def product(ts, xs, ys):
    """Sum over the features of three tables, giving a t × x × y array."""
    return jnp.einsum("tr,xr,yr->txy", ts, xs, ys)


def exact(t, x, y):
    factors = jnp.cos(2 * t), jnp.cos(jnp.pi * x), jnp.cos(jnp.pi * y)
    return product(*(factor[:, None] for factor in factors))


def features(net, axis):
    """One net's outputs along its axis, and their first two derivatives."""
    value, slope, bend = jax.vmap(forward_laplacian, (None, 0))(net, axis[:, None])
    return value, slope[:, 0], bend


def solution(params, *axes):
    return product(*(features(*pair)[0] for pair in zip(params, axes, strict=True)))


def residuals(params, axes):
    (t, t_t, t_tt), (x, _, x_xx), (y, _, y_yy) = map(
        features, params, axes, strict=True
    )
    given, u = exact(*axes), product(t, x, y)
    source = (2 * jnp.pi**2 - 4) * given + given**2
    waves = product(t_tt, x, y) - product(t, x_xx, y) - product(t, x, y_yy)
    x_ends, y_ends = (slice(None, None, len(table) - 1) for table in (x, y))
    terms = (
        waves + u**2 - source,
        product(t[:1], x, y) - given[:1],
        product(t_t[:1], x, y),
        product(t, x[x_ends], y) - given[:, x_ends],
        product(t, x, y[y_ends]) - given[:, :, y_ends],
    )
    return [mean_square_scaled(term.ravel()) for term in terms]


def init_net(key, axis, widths):
    """The first layer's steps are spread over the axis, or training stays at u = 0."""
    slope_key, rest_key = jax.random.split(key)
    slopes = jax.random.uniform(slope_key, (1, widths[0]), minval=1, maxval=2)
    centres = jnp.linspace(*axis, widths[0])
    return [(slopes, -slopes[0] * centres), *init_mlp(rest_key, widths)]


def problem(key, widths=(32, 32, 8), points=(16, 64, 64)):
    def error(params):
        test = [midpoints(*axis, 50) for axis in AXES]
        return relative_error(solution(params, *test), exact(*test))

    keys = jax.random.split(key, 3)
    params = [init_net(key, axis, widths) for key, axis in zip(keys, AXES, strict=True)]
    axes = [jnp.linspace(*axis, n) for axis, n in zip(AXES, points, strict=True)]
    return Problem(residuals, params, axes, error)


def redraw(axes, key):
    return [*map(jittered, jax.random.split(key, 3), axes, strict=True)]


def draw(params, path):
    t, x = jnp.array([1.0]), jnp.linspace(-5, 5, 200)
    u, given = solution(params, t, x, x)[0], exact(t, x, x)[0]
    solution_and_error(path, "u at t = 1", {"x": x, "y": x}, u, given)


if __name__ == "__main__":
    main("klein_gordon", problem, PAPER, draw, redraw)
