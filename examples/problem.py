"""What the examples and the benchmarks need to know of a problem."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Problem(NamedTuple):
    residuals: Callable  # (params, args) -> a pytree of residuals
    params: Any
    args: Any
    error: Callable  # params -> relative L2 error, away from the training points


def mean_square_scaled(term):
    """Scale a term so that its sum of squares is a mean over its points."""
    return term / len(term) ** 0.5


def relative_error(value, exact):
    return jnp.linalg.norm(value - exact) / jnp.linalg.norm(exact)


def midpoints(lower, upper, count):
    """The centres of `count` equal cells of an interval."""
    return lower + (upper - lower) * (jnp.arange(count, dtype=float) + 0.5) / count


def grid(lower, upper, count):
    """`count` × `count` points on a rectangle, as rows."""
    axes = (jnp.linspace(a, b, count) for a, b in zip(lower, upper, strict=True))
    return jnp.stack(jnp.meshgrid(*axes), axis=-1).reshape(-1, 2)


def scattered(key, lower, upper, count):
    """`count` uniformly random points of a box, as rows."""
    lower, upper = jnp.array([[lower], [upper]], dtype=float)
    return lower + (upper - lower) * jax.random.uniform(key, (count, lower.size))


def jittered(key, axis):
    """An evenly spaced axis, with each inner point moved at random within its cell."""
    shifts = jax.random.uniform(key, (len(axis) - 2,), minval=-0.5, maxval=0.5)
    return axis.at[1:-1].add(shifts * (axis[1] - axis[0]))


def perimeter(lower, upper, count):
    """`count` points on each side of a rectangle, as rows."""
    (x0, y0), (x1, y1) = lower, upper
    corners = jnp.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], dtype=float)
    sides = jnp.linspace(corners, jnp.roll(corners, -1, 0), count, endpoint=False)
    return sides.reshape(-1, 2)
