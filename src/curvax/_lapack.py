"""LAPACK calls that cannot hang under `vmap`, for the reason in `one_at_a_time`."""

import os

import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jaxtyping import Array, Float

from ._devices import one_at_a_time

# After each call OpenBLAS's threads spin for 2²⁸ cycles or so, on the cores that XLA
# needs next. It reads this exponent on loading, which JAX leaves until first use.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")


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
