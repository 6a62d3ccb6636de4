"""LAPACK calls that cannot hang under `vmap`, for the reason in `one_at_a_time`."""

import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jaxtyping import Array, Float

from ._devices import one_at_a_time


@one_at_a_time
def qr(matrix: Float[Array, "m n"]) -> tuple[Array, ...]:
    return tuple(jnp.linalg.qr(matrix))


@one_at_a_time
def eigh(matrix: Float[Array, "n n"]) -> tuple[Array, ...]:
    return tuple(jnp.linalg.eigh(matrix))


@one_at_a_time
def cho_solve(lower: Float[Array, "n n"], b: Float[Array, " n"]) -> Float[Array, " n"]:
    """(LLᵀ)⁻¹b, where L is the lower triangle of `lower`."""
    return jsl.cho_solve((lower, True), b)
