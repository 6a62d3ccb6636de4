"""Rayleigh-Ritz steps on a basis whose trailing rows may be unused."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from ..._trees import binary_scale, norm


def leading_eigh(
    lower: Float[Array, "m m"], count: Int[ArrayLike, ""]
) -> tuple[Float[Array, " m"], Float[Array, "m m"]]:
    """Eigenpairs of the leading `count` × `count` block, read from its lower triangle.

    Values descend and vectors are rows. Both are zero past `count`.
    """
    used = jnp.arange(len(lower), dtype=jnp.int32) < count
    inside = used[:, None] & used[None, :]
    lower = jnp.where(inside, jnp.tril(lower), 0)
    scale = binary_scale(lower)
    lower = lower / scale
    # Unused rows get an eigenvalue below all the others, so that they sort last.
    below = -1 - 2 * jnp.linalg.norm(lower)
    padded = lower + jnp.diag(jnp.where(used, 0, below))
    values, columns = jnp.linalg.eigh(-padded, UPLO="L", symmetrize_input=False)
    return jnp.where(used, -values * scale, 0), jnp.where(inside, columns.T, 0)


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
    scale = binary_scale(products)
    products = jnp.where(used[:, None], products / scale, 0)
    values, rotation = leading_eigh(products @ rows.T, jnp.sum(used, dtype=jnp.int32))
    vectors, images = rotation @ rows, rotation @ products
    residual_norms = jax.vmap(norm)(images - values[:, None] * vectors)
    next_rows = jnp.where(used[:, None], jnp.linalg.qr(images.T)[0].T, 0)
    return Sweep(scale * values, vectors, scale * residual_norms, next_rows)
