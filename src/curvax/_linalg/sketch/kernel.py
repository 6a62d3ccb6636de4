"""What turns a sketch into a preconditioner: its rank, YYᵀ and a Cholesky factor."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ..._checks import check_fits
from .plan import Plan

DEFAULT_MEMORY = 4 * 2**30

_LEAST_RANK = 8
# Y, its scaled blocks and the working space of the pass, in units of Y.
_COPIES = 3
# A sketch may cost this many reverse passes, or this much work if that is more.
_MAX_PASSES, _FREE_WORK = 256, 10**9
# Rows in a block of YYᵀ. Only the blocks of one triangle are multiplied.
_BLOCK = 256


def affordable_rank(plan: Plan, max_rank: int, dtype: DTypeLike, memory: int) -> int:
    """The largest rank that is of use, is worth its cost and fits in `memory`."""
    unknowns = sum(value.size for value in plan.program.outputs)
    residuals = sum(value.size for value in plan.program.inputs)
    check_least_sketch(unknowns, max_rank, dtype, memory)
    work = max(_MAX_PASSES * plan.pass_work(), _FREE_WORK)
    return min(
        max_rank,
        4 * min(unknowns, residuals) + _LEAST_RANK,
        max(_MAX_PASSES // 2, work // max(plan.bucket_work(), 1)),
        memory // (_COPIES * unknowns * jnp.dtype(dtype).itemsize),
    )


def check_least_sketch(
    unknowns: int, max_rank: int, dtype: DTypeLike, memory: int
) -> None:
    entries = _COPIES * min(_LEAST_RANK, max_rank) * unknowns
    check_fits("The smallest sketch", entries, dtype, "Raise `memory`.", memory)


def lower_kernel(
    rows: Float[Array, "k n"], scale: Float[Array, " n"]
) -> Float[Array, "k k"]:
    """The lower block triangle of YYᵀ, where Y is `rows` with scaled columns."""
    rank = len(rows)
    # The barrier stops XLA from scaling a block again for each of its products.
    blocks = jax.lax.optimization_barrier(
        [rows[i : i + _BLOCK] * scale[None] for i in range(0, rank, _BLOCK)]
    )
    strips = [
        jnp.concatenate([a @ b.T for b in blocks[: i + 1]], axis=1)
        for i, a in enumerate(blocks)
    ]
    return jnp.concatenate(
        [jnp.pad(x, ((0, 0), (0, rank - x.shape[1]))) for x in strips]
    )


def shifted_cholesky(
    kernel: Float[Array, "k k"], shift: Float[Array, ""], signs: Float[Array, "..."]
) -> tuple[Float[Array, "k k"], Float[Array, ""]]:
    """The lower factor of YYᵀ + shift·I, and the sketch's *fill* at that shift.

    The fill is tr YYᵀ(YYᵀ + shift·I)⁻¹ / k, estimated with random `signs` as a probe.
    Near one, the sketch has too few rows to resolve so small a shift. It is NaN
    where rounding in YYᵀ has outweighed the shift.
    """
    shifted = kernel + shift * jnp.eye(len(kernel), dtype=kernel.dtype)
    lower = jax.lax.linalg.cholesky(shifted, symmetrize_input=False)
    probe = jnp.resize(jnp.sign(signs.ravel()), kernel.shape[:1]).astype(kernel.dtype)
    image = jsl.solve_triangular(lower, probe, lower=True)
    return lower, jnp.clip(1 - shift * jnp.mean(image**2), 0, 0.999)
