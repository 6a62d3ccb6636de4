"""The default policy: a fresh row sketch at every step."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ...._checks import check_count
from ...._devices import Devices
from ...._operators.folding import (
    fill_of,
    folded,
    lower_kernel,
    shifted_cholesky,
)
from ...._operators.sketch import RowSketch, draw
from ...._rows.cost import affordable_rank, nested_ranks, sketch_entries
from ...._rows.plan import Plan, make_plan
from ...._trees import column_norms
from ...._workarounds import cho_solve, one_at_a_time
from ..budget import check_step_fits, spare_entries
from ..model import Model, Residuals, Scalar, Shape, Unknowns
from ..parts import (
    SKETCH,
    AbstractCurvature,
    AbstractPreconditionerPolicy,
    Count,
    Factor,
    Flag,
    Prepare,
    Report,
)

# A square matrix for each rank, of which only that in use is not zero. Each is flat
# and by columns, and so is not transposed for LAPACK whenever it enters a loop.
Squares = tuple[Float[Array, " entries"], ...]


class _State(NamedTuple):
    level: Count  # The index of the rank in use.
    least_shift: Scalar


class SketchPolicy(AbstractPreconditionerPolicy):
    """Precondition with (YᵀY + μI)⁻¹ for a row sketch Y of the Jacobian.

    The rank starts near 256 and doubles whenever the sketch fills up. A step costs
    a few products, k²n operations and kn numbers.

    **Arguments:**

    - `max_rank`: the largest rank. The memory budget lowers it, and so does a
        residual whose batch is not found.
    """

    max_rank: int = 1024

    def __check_init__(self) -> None:
        check_count(self.max_rank, "max_rank")

    def init(self, shape: Shape) -> _State:
        return _State(jnp.int32(0), jnp.zeros((), shape.dtype))

    def _ranks(self, model: Model, plan: Plan) -> tuple[int, ...]:
        devices = model.devices.count
        top = affordable_rank(plan, self.max_rank, spare_entries(model), devices)
        needed = sketch_entries(plan, top, devices)
        check_step_fits(model, needed, "A step with the smallest sketch")
        return nested_ranks(top)

    def build(
        self, model: Model, state: _State, prepare: Prepare, key: PRNGKeyArray
    ) -> tuple[AbstractCurvature, _State]:
        plan = make_plan(model.linear.pull, model.outputs)
        ranks = self._ranks(model, plan)
        key = model.devices.after((model.size, model.linear.aux), key)
        sketch = draw(plan, model.linear.inputs, ranks[-1], key)
        return _Sketched(model, prepare, sketch, ranks, state), state

    def adapt(self, curvature: "_Sketched", state: _State, report: Report) -> _State:
        # A sketched step gains from noise; a preconditioner wants rows to spare.
        crowded = jnp.where(report.exact | ~report.accepted, 0.5, 0.8)
        grows = report.factor.fill > crowded.astype(report.factor.fill.dtype)
        grows &= state.level + 1 < len(curvature.ranks)
        # Far below the damping that the sketch can resolve, a smaller shift only
        # blows up the directions that it missed.
        resolved = report.factor.effective_damping / 10
        return _State(
            state.level + grows.astype(jnp.int32),
            jnp.where(grows | ~(report.factor.fill > 0.5), 0, resolved),
        )


def _at_rank(fn: Callable, ranks: tuple[int, ...], level: Count, *args: Any) -> Any:
    """`fn(index, *args)`. Under vmap too, only the rank in use is computed."""
    branches = [functools.partial(fn, index) for index in range(len(ranks))]
    return one_at_a_time(lambda i, *xs: jax.lax.switch(i, branches, *xs))(level, *args)


def _stored(ranks: tuple[int, ...], square: Float[Array, "k k"]) -> Squares:
    return tuple(
        square.T.ravel() if rank == len(square) else jnp.zeros(rank**2, square.dtype)
        for rank in ranks
    )


def _square(ranks: tuple[int, ...], index: int, stored: Squares) -> Float[Array, "k k"]:
    return stored[index].reshape(ranks[index], -1).T


class _Rows(NamedTuple):
    """Y, and Y folded, which the lowest rank reads in a fraction of the time."""

    whole: Float[Array, "top n"]
    few: Float[Array, "few n"]

    def for_rank(self, rank: int) -> Float[Array, "rows n"]:
        return self.few if rank <= len(self.few) else self.whole


@jax.jit(static_argnums=0)
def _project(
    ranks: tuple[int, ...],
    level: Count,
    rows: _Rows,
    lower: Squares,
    w: Float[Array, " top"],
    v: Unknowns,
) -> Unknowns:
    """Yᵀ(YYᵀ + shift·I)⁻¹(w − Yv), for w given at the largest rank."""
    devices = Devices(rows)

    def project(index: int, rows: _Rows, lower: Squares, w: Array, v: Array) -> Array:
        rank, factor = ranks[index], rows.for_rank(ranks[index])
        image = devices.replicate(factor @ devices.split(v, 0))
        target = folded(w, rank) - folded(image, rank)
        z = cho_solve(_square(ranks, index, lower), target)
        return devices.gather(jnp.tile(z, len(factor) // rank) @ factor)

    return _at_rank(project, ranks, level, rows, lower, w, devices.replicate(v))


class _Sketched(AbstractCurvature):
    """The sketch is drawn at the largest rank; a smaller one adds its rows together."""

    def __init__(
        self,
        model: Model,
        prepare: Prepare,
        sketch: RowSketch,
        ranks: tuple[int, ...],
        state: _State,
    ):
        self.rows = _Rows(sketch.factor, folded(sketch.factor, ranks[0]))
        columns = column_norms(self.rows.few)
        super().__init__(model, model.devices.gather(columns), prepare)
        self.scale = model.devices.replicate(self.scale)
        self.sketch, self.ranks = sketch, ranks
        self.level = jnp.minimum(state.level, len(ranks) - 1)
        self.rank = ranks[0] << self.level
        self.kind = getattr(SKETCH, sketch.kind)

        def kernel(index: int, rows: _Rows, scale: Unknowns) -> Squares:
            rank = ranks[index]
            return _stored(ranks, lower_kernel(rows.for_rank(rank), scale, rank))

        self.kernel = _at_rank(kernel, ranks, self.level, self.rows, self.scale)
        trace = jnp.sum((self.scale * self.columns) ** 2)
        self.least_shift = jnp.maximum(self.floor * trace, state.least_shift)

    def factor(self, damping: Scalar) -> Factor:
        ranks, first = self.ranks, jnp.maximum(damping, self.least_shift)
        most = 8**5 * first

        def cholesky(index: int, kernel: Squares, shift: Scalar) -> tuple:
            lower, probed = shifted_cholesky(_square(ranks, index, kernel), shift)
            return _stored(ranks, lower), jnp.tile(probed, ranks[-1] // len(probed))

        def attempt(last: Factor) -> Factor:
            shift = 8 * last.shift
            lower, probed = _at_rank(cholesky, ranks, self.level, self.kernel, shift)
            return Factor(damping, shift, fill_of(probed, shift), lower)

        def failed(last: Factor) -> Flag:
            """Near the floor, rounding in YYᵀ can outweigh the shift."""
            untried, can_rise = last.fill < 0, (last.shift > 0) & (last.shift < most)
            return untried | (jnp.isnan(last.fill) & can_rise)

        blank = jax.tree.map(jnp.zeros_like, self.kernel)
        start = Factor(damping, first / 8, -jnp.ones_like(first), blank)
        return jax.lax.while_loop(failed, attempt, start)

    def _project(self, factor: Factor, w: Float[Array, " top"], v: Unknowns) -> Array:
        inputs = self.level, self.rows, factor.data, w, self.scale * v
        return self.scale * _project(self.ranks, *inputs)

    def precondition(self, factor: Factor, v: Unknowns) -> Unknowns:
        return v + self._project(factor, jnp.zeros(self.ranks[-1], v.dtype), v)

    def estimate(
        self, factor: Factor, b: Residuals, minus: Unknowns | None = None
    ) -> tuple[Unknowns, Count]:
        minus = jnp.zeros_like(self.scale) if minus is None else minus
        w = self.sketch.apply(b).astype(b.dtype)
        return -self._project(factor, w, minus), jnp.int32(0)
