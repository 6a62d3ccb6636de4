"""The rows of a Jacobian, a block at a time, and what is computed from them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, Int

from .._chunks import Chunk, over_chunks
from .._devices import Devices, default_memory
from .._rows.cost import chunk_size
from .._rows.dealing import Rounds, place_in_group
from .._rows.plan import USUAL_RANK, Plan
from .._rows.rows import row_functions
from .._trees import Structure, dtype_of, flat_mv, unravel
from .._workarounds import chunk_entries, dot

# Measured on a CPU against a unit of a pass's work: a multiply-add in a large matrix
# product, and the writing and reading of an entry of a row.
_MATRIX_COST, _ENTRY_COST = 0.25, 8
# Fewer vectors than this do not repay the time that J's rows take to compile.
_FEW_VECTORS = 8
# The rows, and the most numbers, in a block for a matrix product.
_TALL, _TALL_ENTRIES = 512, 2**24


class RowBlock(NamedTuple):
    """Some rows of J and of WJ. A row that stands for no residual is zero."""

    rows: Float[Array, "b n"]
    weighted: Float[Array, "b n"]
    residuals: Int[Array, " b"]  # The number of each row, or m for none.

    def take(self, array: Float[Array, "m ..."]) -> Float[Array, "b ..."]:
        return array.at[self.residuals].get(mode="fill", fill_value=0)

    def put(self, array: Float[Array, "m ..."], part: Float[Array, "b ..."]) -> Array:
        return array.at[self.residuals].set(part.astype(array.dtype), mode="drop")


def over_rows[Carry](
    fn: Callable[[Carry, RowBlock], Carry],
    carry: Carry,
    plan: Plan,
    unknowns: Structure,
    metric: lx.AbstractLinearOperator | None = None,
    tall: bool = False,
) -> Carry:
    """Fold `fn` over blocks that hold each row of J once.

    A block fits the cache, unless it is to be `tall` enough for a matrix product.
    """
    residuals, buckets, m = plan.program.input_structure(), plan.points, plan.residuals
    # A loop of several groups holds a row for every bucket.
    if not all(loop.is_one_group(buckets) for loop in plan.loops()):
        buckets = min(buckets, USUAL_RANK)
    rounds, row_function = Rounds(plan, buckets), row_functions(plan, buckets)
    place = place_in_group(plan.point_of[:-1])
    pass_of = rounds.round_of[:-1] * plan.largest_point + place

    height = few = chunk_size(plan, buckets)
    if tall:
        height = max(few, min(_TALL, chunk_entries(_TALL_ENTRIES) // plan.unknowns))

    def formed(row: Callable[[Array], Array], block: Chunk) -> Float[Array, "b n"]:
        def write(rows: Array, chunk: Chunk) -> Array:
            part = jax.vmap(row)(chunk.of(block.indices)).astype(rows.dtype)
            return chunk.into(rows, jnp.where(chunk.of(block.new)[:, None], part, 0))

        rows = jnp.zeros((len(block.new), plan.unknowns), dtype_of(unknowns))
        return over_chunks(write, rows, len(rows), few)

    def one_pass(index: Array, carry: Carry) -> Carry:
        # With one residual of one point in each bucket, the rows are those of J.
        chosen = jnp.asarray(pass_of, index.dtype) == index
        seats = jnp.where(chosen, rounds.fixed.bucket_of[:-1], buckets)  # pyright: ignore
        seated = jnp.full(buckets, m).at[seats].set(jnp.arange(m), mode="drop")
        chosen = chosen.astype(dtype_of(residuals))
        sides = [chosen] if metric is None else [chosen, flat_mv(metric)(chosen)]
        sides = [row_function(unravel(residuals, x), rounds.fixed) for x in sides]

        def visit(carry: Carry, chunk: Chunk) -> Carry:
            rows = [formed(row, chunk) for row in sides]
            numbers = jnp.where(chunk.new, chunk.of(seated), m)
            return fn(carry, RowBlock(rows[0], rows[-1], numbers))

        return over_chunks(visit, carry, buckets, height)

    return jax.lax.fori_loop(0, rounds.count * plan.largest_point, one_pass, carry)


def rows_may_pay(jacobian: lx.AbstractLinearOperator, count: int) -> bool:
    """Whether there are enough vectors, on one device, with room for their copies."""
    entries = 4 * count * jacobian.in_size()
    fits = entries * dtype_of(jacobian.in_structure()).itemsize <= default_memory(
        jacobian
    )
    return count >= _FEW_VECTORS and fits and not Devices(jacobian).mesh


def gain_of_rows(plan: Plan, count: int, sides: int = 1) -> float:
    """About how much faster `count` Gauss-Newton products are by rows than by passes.

    The rows are formed `sides` times.
    """
    row = sides * (plan.bucket_work() + _ENTRY_COST * plan.unknowns)
    row += 2 * _MATRIX_COST * count * plan.unknowns
    return 2 * count * plan.pass_work() / (plan.points * plan.largest_point * row)


def diagonal_by_rows(
    plan: Plan, unknowns: Structure, metric: lx.AbstractLinearOperator | None = None
) -> Float[Array, " n"]:
    """The diagonal of JᵀWJ: the sum over the rows of J, each times that of WJ."""

    def add(total: Array, block: RowBlock) -> Array:
        return total + jnp.sum(block.rows * block.weighted, axis=0)

    zeros = jnp.zeros(plan.unknowns, dtype_of(unknowns))
    return over_rows(add, zeros, plan, unknowns, metric)


def products_by_rows(
    plan: Plan,
    unknowns: Structure,
    metric: lx.AbstractLinearOperator | None,
    vectors: Float[Array, "k n"],
) -> Float[Array, "k n"]:
    """JᵀWJ times each of `vectors`, by two matrix products a block."""
    columns = vectors.T

    def add(total: Array, block: RowBlock) -> Array:
        return total + dot(dot(block.weighted, columns).T, block.rows)

    return over_rows(add, jnp.zeros_like(vectors), plan, unknowns, metric, tall=True)
