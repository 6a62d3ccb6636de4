"""All that works around XLA or LAPACK, each on the platform that needs it."""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jaxtyping import Array, Float

# After each call OpenBLAS's threads spin for 2²⁸ cycles or so, on the cores that XLA
# needs next. It reads this exponent on loading, which JAX leaves until first use.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")


def dot(a: Array, b: Array) -> Array:
    """`a @ b` in the operands' own precision. A GPU would round float32 to ten bits."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def chunk_entries(on_cpu: int) -> int:
    """The numbers to work on at once: a CPU's cache, or enough to fill a GPU."""
    return on_cpu if jax.default_backend() == "cpu" else 16 * on_cpu


def one_at_a_time(fn: Callable) -> Callable:
    """`fn`, which `vmap` turns into a loop on a CPU. It must close over no tracer.

    There a batched LAPACK call blocks one of XLA's threads while others do its work,
    so as many independent calls as there are threads wait for ever. Wrap those that
    can run side by side. Reverse mode cannot pass through the result.
    """
    wrapped = jax.custom_batching.custom_vmap(fn)

    @wrapped.def_vmap
    def _(size: int, batched: list, *args: Any) -> tuple[Any, Any]:
        def at(index: Array) -> Any:
            return jax.tree.map(lambda b, x: x[index] if b else x, batched, list(args))

        axes = jax.tree.map(lambda b: 0 if b else None, batched)
        out = jax.lax.platform_dependent(
            cpu=lambda: jax.lax.map(lambda i: wrapped(*at(i)), jnp.arange(size)),
            default=lambda: jax.vmap(fn, tuple(axes))(*args),
        )
        return out, jax.tree.map(lambda _: True, out)

    return wrapped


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


@one_at_a_time
def solve_lower(lower: Float[Array, "n n"], b: Float[Array, "n ..."]) -> Array:
    return jsl.solve_triangular(lower, b, lower=True)


@one_at_a_time
def solve_upper(upper: Float[Array, "n n"], b: Float[Array, "n ..."]) -> Array:
    return jsl.solve_triangular(upper, b)
