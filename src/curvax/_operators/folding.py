"""What turns a sketch into a preconditioner: YYᵀ and its Cholesky factor."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jaxtyping import Array, Float

from .._devices import Devices
from .._rows.cost import BLOCK_ENTRIES
from .._workarounds import one_at_a_time

# Rows in a block of YYᵀ. Only the blocks of one triangle are multiplied.
_BLOCK = 256


def folded(rows: Float[Array, "top ..."], rank: int) -> Float[Array, "k ..."]:
    """Rows `rank` apart added together, which is again a sketch."""
    parts = jnp.split(rows, len(rows) // rank)
    return sum(parts[1:], parts[0])


def lower_kernel(
    rows: Float[Array, "top n"], scale: Float[Array, " n"], rank: int
) -> Float[Array, "k k"]:
    """The lower block triangle of YYᵀ, where Y is `rows` folded, with scaled columns.

    It works through the columns in blocks, and so never copies Y.
    """

    def of_block(rows: Array, scale: Array) -> list[list[Array]]:
        rows = folded(rows, rank)
        # The barrier stops XLA from scaling a block again for each of its products.
        blocks = jax.lax.optimization_barrier(
            [rows[i : i + _BLOCK] * scale[None] for i in range(0, rank, _BLOCK)]
        )
        return [[a @ b.T for b in blocks[: i + 1]] for i, a in enumerate(blocks)]

    def of_device(rows: Array, scale: Array) -> Float[Array, "k k"]:
        strips = map(jnp.hstack, _sum_over_blocks(of_block, rows, scale))
        return jnp.vstack(
            [jnp.pad(x, ((0, 0), (0, rank - x.shape[1]))) for x in strips]
        )

    return Devices(rows).sum_over_columns(of_device, rows, scale)


def _sum_over_blocks(
    fn: Callable, rows: Float[Array, "k n"], scale: Float[Array, " n"]
) -> list[list[Array]]:
    n, count = len(scale), -(-rows.size // BLOCK_ENTRIES)
    if count == 1:
        return fn(rows, scale)
    width = -(-n // count)

    def part(index: Array) -> list[list[Array]]:
        # The last block is moved back to fit, and skips the columns that are done.
        start = jnp.minimum(index * width, n - width)
        new = start + jnp.arange(width, dtype=start.dtype) >= index * width
        return fn(
            jax.lax.dynamic_slice_in_dim(rows, start, width, axis=1),
            jnp.where(new, jax.lax.dynamic_slice_in_dim(scale, start, width), 0),
        )

    return jax.lax.fori_loop(
        jnp.int32(0),
        jnp.int32(count),
        lambda index, total: jax.tree.map(jnp.add, total, part(index)),
        jax.tree.map(jnp.zeros_like, jax.eval_shape(part, jnp.int32(0))),
    )


@one_at_a_time
def shifted_cholesky(
    kernel: Float[Array, "k k"], shift: Float[Array, ""]
) -> tuple[Float[Array, "k k"], Float[Array, " k"]]:
    """The lower factor L of YYᵀ + shift·I, and L⁻¹ times a probe for `fill_of`."""
    shifted = kernel + shift * jnp.eye(len(kernel), dtype=kernel.dtype)
    lower = jax.lax.linalg.cholesky(shifted, symmetrize_input=False)
    # The signs of Y's rows are random, so the probe's need not be.
    probe = np.resize(np.array([1, -1], kernel.dtype), len(kernel))
    return lower, jsl.solve_triangular(lower, probe, lower=True)


def fill_of(probed: Float[Array, " k"], shift: Float[Array, ""]) -> Float[Array, ""]:
    """An estimate of the sketch's *fill*, tr YYᵀ(YYᵀ + shift·I)⁻¹ / k.

    Near one, the sketch has too few rows to resolve so small a shift. It is NaN
    where rounding in YYᵀ has outweighed the shift.
    """
    return jnp.clip(1 - shift * jnp.mean(probed**2), 0, 0.999)


def woodbury_solve(
    basis: Float[Array, "k n"],
    core: Callable[[Float[Array, " k"]], Float[Array, " k"]],
    complement: Float[Array, ""],
    v: Float[Array, " n"],
) -> Float[Array, " n"]:
    """Apply `core` within the span of `basis`, and divide by `complement` outside."""
    inside = basis @ v
    outside = v - inside @ basis
    # Project twice: rounding leaves a trace of the basis in `outside`, and dividing
    # by a tiny damping would let that swamp the answer.
    trace = basis @ outside
    return (core(inside + trace) - trace / complement) @ basis + outside / complement
