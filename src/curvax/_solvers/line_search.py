"""The line search: a scan of a grid, then of finer grids round the best length."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Scalar = Float[Array, ""]

# A zoom tries these fractions of the way from the best length to each neighbour.
_QUARTERS = np.array([0.25, 0.5, 0.75])


def line_search(
    loss: Callable[[Scalar], Scalar], lengths: Float[Array, " grid"], zooms: int = 2
) -> tuple[Scalar, Scalar]:
    """The length of least loss within the span of `lengths`, and the loss there.

    It tries every one of `lengths`, since a loss can have many local minima along a
    line. Each zoom then quarters the gaps on both sides of the best length so far. That
    is len(lengths) + 6 · zooms evaluations, one at a time, and `loss` compiles once.

    NaN counts as infinity, and a tie goes to the length that was tried first. So if no
    loss is finite, the result is (lengths[0], infinity).
    """
    fresh = 2 * len(_QUARTERS)
    quarters = jnp.asarray(_QUARTERS, lengths.dtype)

    def scan(zoom: Array, table: tuple[Array, Array]) -> tuple[Array, Array]:
        tried, values = table

        def evaluate(index: Array, values: Array) -> Array:
            value = loss(tried[index]).astype(values.dtype)
            return values.at[index].set(jnp.where(jnp.isnan(value), jnp.inf, value))

        stop = len(lengths) + fresh * zoom
        start = jnp.where(zoom == 0, 0, stop - fresh)
        values = jax.lax.fori_loop(start, stop, evaluate, values)
        best = tried[jnp.argmin(values)]
        below = jnp.max(tried, where=tried < best, initial=jnp.min(lengths))
        above = jnp.min(tried, where=tried > best, initial=jnp.max(lengths))
        finer = best + jnp.outer(jnp.stack([below, above]) - best, quarters).ravel()
        return jax.lax.dynamic_update_slice(tried, finer, [stop]), values

    tried = jnp.pad(lengths, (0, fresh * (zooms + 1)), mode="edge")
    table = tried, jnp.full_like(tried, jnp.inf)
    tried, values = jax.lax.fori_loop(0, zooms + 1, scan, table)
    return tried[jnp.argmin(values)], jnp.min(values)
