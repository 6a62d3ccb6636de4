"""Rayleigh-Ritz steps on a basis whose trailing rows may be unused."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from ..._trees import norm
from ..._workarounds import dot, eigh, qr


def magnitude(x: Float[Array, "..."]) -> Float[Array, ""]:
    """The largest entry of a JAX or NumPy array in size, or 1 if all are zero."""
    xp = x.__array_namespace__()
    largest = xp.max(xp.abs(x))
    return xp.where(largest == 0, 1, largest)


def leading_eigh(
    lower: Float[Array, "m m"], count: Int[ArrayLike, ""]
) -> tuple[Float[Array, " m"], Float[Array, "m m"]]:
    """Eigenpairs of the leading `count` × `count` block, read from its lower triangle.

    Values descend and vectors are rows. Both are zero past `count`. The matrix may be
    a JAX or a NumPy array.
    """
    xp = lower.__array_namespace__()
    used = xp.arange(len(lower), dtype=xp.int32) < count
    inside = used[:, None] & used[None, :]
    lower = xp.where(inside, xp.tril(lower), 0)
    scale = magnitude(lower)  # Not finite, and so the values, if any entry is not.
    lower = xp.nan_to_num(lower / scale)
    # Unused rows get an eigenvalue below all the others, so that they sort last.
    below = -1 - 2 * xp.linalg.norm(lower)
    padded = lower + xp.tril(lower, -1).T + xp.diag(xp.where(used, 0, below))
    values, columns = (eigh if xp is jnp else xp.linalg.eigh)(-padded)
    return xp.where(used, -values * scale, 0), xp.where(inside, columns.T, 0)


class Sweep(NamedTuple):
    values: Float[Array, " m"]
    vectors: Float[Array, "m n"]
    residual_norms: Float[Array, " m"]
    next_rows: Float[Array, "m n"]


def sweep(rows: Float[Array, "m n"], products: Float[Array, "m n"]) -> Sweep:
    """One sweep of orthogonal iteration, given `products[i]` = A·`rows[i]`.

    `rows` are orthonormal, but for trailing rows of zeros, and m ≤ n. No product is
    made here, and the cost is about 10·m²·n operations.

    Returns the Ritz `values` of A on the span of `rows`, descending; the Ritz
    `vectors` and their `residual_norms`; and `next_rows`, the images of the Ritz
    vectors orthonormalised in that order. All are zero where `rows` is.
    """
    used = jnp.any(rows != 0, axis=1)
    scale = magnitude(products)
    products = jnp.where(used[:, None], products / scale, 0)
    count = jnp.sum(used, dtype=jnp.int32)
    values, rotation = leading_eigh(dot(products, rows.T), count)
    vectors, images = dot(rotation, rows), dot(rotation, products)
    residual_norms = jax.vmap(norm)(images - values[:, None] * vectors)
    next_rows = jnp.where(used[:, None], qr(images.T)[0].T, 0)
    return Sweep(scale * values, vectors, scale * residual_norms, next_rows)
