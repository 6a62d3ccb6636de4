"""The CountSketch of a Jacobian's rows, and the exact diagonal of JᵀJ."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from .._checks import (
    check_count,
    check_fits,
    check_real_operator,
    check_shapes,
)
from .._chunks import Chunk, over_chunks
from .._devices import Devices
from .._random import random_bits
from .._rows.cost import chunk_size
from .._rows.cuts import make_plan
from .._rows.dealing import Rounds
from .._rows.labels import Labels
from .._rows.plan import Plan
from .._rows.report import report_of, warn_once
from .._rows.rows import row_functions
from .._trees import Structure, dtype_of, ravel, structure_of, unravel
from .low_rank import GramLinearOperator
from .metric import blocks_of, square_root
from .row_blocks import diagonal_by_rows


class RowSketch(GramLinearOperator):
    """YᵀY for Y = SJ, as `row_sketch` returns it.

    **Attributes:**

    - `factor`: Y, a rank × n array.
    - `signs`, `buckets`: S. In pass p, residual i is multiplied by `signs[p, i]`,
        which is ±1/√passes, and added into row `buckets[p, i]`. With a metric
        W = LLᵀ, `signs[p]` is L times such a vector.
    - `kind`: how Y was computed. `"batched"`: one reverse pass served all rows.
        `"plain"`: no batch was found, and each row took a pass. `"partial"`: part
        of the pass ran for each row. Y equals SJ in every case, and `explain_sketch`
        says why it was not batched.
    """

    signs: Float[Array, "passes m"]
    buckets: Int[Array, "passes m"]
    kind: str = eqx.field(static=True)

    def __init__(
        self,
        factor: Float[Array, "k n"],
        structure: Structure,
        signs: Float[Array, "passes m"],
        buckets: Int[Array, "passes m"],
        kind: str,
    ):
        super().__init__(factor, structure)
        self.signs, self.buckets, self.kind = signs, buckets, kind

    def apply(self, residual: PyTree[Array]) -> Float[Array, " k"]:
        """S·residual."""
        flat = ravel(residual).astype(self.signs.dtype)
        check_shapes(flat, structure_of(self.signs[0]), "the flattened residual")
        rows = jnp.zeros(len(self.factor), flat.dtype).at[self.buckets]
        return rows.add(self.signs * flat[None], wrap_negative_indices=False)


def row_sketch(
    jacobian: lx.AbstractLinearOperator,
    rank: int,
    *,
    key: PRNGKeyArray,
    memory: int | None = None,
) -> RowSketch:
    """Y = SJ with E[YᵀY] = JᵀJ, where S is a CountSketch of `rank` rows.

    S gives each residual a random sign, and adds it into a random bucket.
    Where the residuals are a batch of independent points, the whole of Y costs a
    few products; otherwise up to one reverse pass a row. The memory is rank × n.

    **Arguments:**

    - `jacobian`: any real lineax operator that has a transpose.
    - `rank`: the number of rows.
    - `key`: the source of the signs and the buckets.
    - `memory`: the bytes that Y and S may take. Larger ones are refused. The default
        is that of `HFNGD`.
    """
    check_real_operator(jacobian, "jacobian")
    return weighted_sketch(jacobian, None, rank, key, memory)


def plan_of(jacobian: lx.AbstractLinearOperator, blocks: Labels | None = None) -> Plan:
    """The plan for the rows of J, in which no point divides one of the `blocks`."""
    return make_plan(jacobian.T.mv, jacobian.out_structure(), blocks)


@eqx.filter_jit
def weighted_sketch(
    jacobian: lx.AbstractLinearOperator,
    metric: lx.AbstractLinearOperator | None,
    rank: int,
    key: PRNGKeyArray,
    memory: int | None,
) -> RowSketch:
    """The CountSketch of LᵀJ, where the metric is LLᵀ."""
    check_count(rank, "rank")
    if not jacobian.in_size() or not jacobian.out_size():
        raise ValueError("`jacobian` is empty. Pass at least one row and one column.")
    blocks = root = None
    if metric is not None:
        blocks = blocks_of(metric)
        root = square_root(metric, blocks, memory)
    plan = plan_of(jacobian, blocks)
    check_fits(
        f"A sketch of rank {rank}",
        rank * plan.unknowns + 2 * plan.passes(rank) * plan.residuals,
        dtype_of(jacobian.in_structure()),
        "Lower `rank` or raise `memory`.",
        memory,
    )
    return draw(plan, jacobian.in_structure(), rank, key, root)


def _random_bits(
    key: PRNGKeyArray, passes: int, start: int, count: int
) -> UInt32[Array, "passes count"]:
    """A hash of the key, the pass and each place from `start`."""
    return random_bits(
        key, jnp.arange(passes)[:, None], start + jnp.arange(count)[None]
    )


def draw(
    plan: Plan,
    unknowns: Structure,
    rank: int,
    key: PRNGKeyArray,
    root: Callable[[Float[Array, " m"]], Float[Array, " m"]] | None = None,
) -> RowSketch:
    """The sketch of that plan, with its columns divided among the devices.

    `root` is a linear map to apply to the signs. It must not mix two points.
    """
    residuals, report = plan.program.input_structure(), report_of(plan)
    warn_once(report)
    devices, passes = Devices(plan.program.constants()), plan.passes(rank)
    buckets = rank // passes
    rounds, plan = Rounds(plan, buckets), plan.for_rank(rank)
    row_function = row_functions(plan, buckets)

    def add_pass(factor: Array, drawn: tuple[Array, ...]) -> tuple[Array, Array]:
        index, signs, turns = drawn
        dealt = devices.replicate(rounds.rotated(devices.replicate(turns)))
        row = row_function(unravel(residuals, devices.replicate(signs)), dealt)

        def write(factor: Array, chunk: Chunk) -> Array:
            rows = devices.split(jax.vmap(row)(chunk.indices), 1)
            place = index * buckets + chunk.start
            factor = jax.lax.dynamic_update_slice_in_dim(factor, rows, place, 0)
            return devices.split(factor, 1)

        factor = over_chunks(write, factor, buckets, chunk_size(plan, buckets))
        return factor, index * buckets + dealt.bucket_of[:-1]

    size = jnp.asarray(passes**-0.5, dtype_of(residuals))
    heads = devices.replicate(_random_bits(key, passes, 0, plan.residuals) >> 31 == 1)
    turns = devices.replicate(_random_bits(key, passes, plan.residuals, rounds.count))
    signs = jnp.where(heads, size, -size)
    signs = devices.replicate(signs if root is None else jax.vmap(root)(signs))
    factor = devices.split(jnp.zeros((rank, plan.unknowns), dtype_of(unknowns)), 1)
    indices = jnp.arange(passes, dtype=jnp.int32)
    factor, bucket_of = jax.lax.scan(add_pass, factor, (indices, signs, turns))
    return RowSketch(factor, unknowns, signs, bucket_of, report.kind)


@eqx.filter_jit
def gram_diagonal(jacobian: lx.AbstractLinearOperator) -> PyTree[Array]:
    """The exact diagonal of JᵀJ, without forming J.

    It costs as much as a sketch with one row for each residual, in O(n) memory.
    """
    check_real_operator(jacobian, "jacobian")
    plan, unknowns = plan_of(jacobian), jacobian.in_structure()
    return unravel(unknowns, diagonal_by_rows(plan, unknowns))
