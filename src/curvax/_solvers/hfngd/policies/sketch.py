"""The default policy: a fresh row sketch at every step."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ...._checks import check_count
from ...._operators.low_rank import GramLinearOperator
from ...._operators.sketch import RowSketch, draw, plan_of
from ...._operators.woodbury import (
    WoodburyInverseLinearOperator,
    WoodburyLinearOperator,
)
from ...._rows.cost import affordable_rank, nested_ranks, sketch_entries
from ...._trees import column_norms, reciprocal
from ...._workarounds import OneOf
from ..controls.base import Step
from ..curvature import AbstractCurvature, Direction, PreconditionedSystem
from ..model import Count, Model, Residuals, Scalar, Unknowns
from .base import SKETCH, AbstractPolicy, Approximation

# The fills at which the rank doubles. A sketched step gains from the sketch's noise,
# while a preconditioner wants rows to spare.
_FULL_FOR_SKETCHED_STEPS, _FULL_FOR_PCG = 0.8, 0.5


class _State(NamedTuple):
    level: Count  # The index of the rank in use.
    least_shift: Scalar


class SketchPolicy(AbstractPolicy):
    """Precondition with (YᵀY + μI)⁻¹ for a row sketch Y of the Jacobian.

    The rank starts near 256 and doubles whenever the sketch fills up. A step costs
    a few products, k²n operations and up to 1.75·`max_rank`·n numbers.

    **Arguments:**

    - `max_rank`: the largest rank. The memory budget lowers it, and so does a
        residual whose batch is not found.
    - `refine`: whether to factor the sketch without squaring its condition number. The
        damping can then fall to eps², at 3k²n operations and twice the memory.
    """

    max_rank: int = 1024
    refine: bool = eqx.field(default=False, static=True)

    def __check_init__(self) -> None:
        check_count(self.max_rank, "max_rank")

    def init(self, y: Unknowns, residuals: int, memory: int) -> _State:
        return _State(jnp.int32(0), jnp.zeros((), y.dtype))

    def approximate(self, model: Model, key: PRNGKeyArray) -> Approximation:
        """The sketch at the largest rank, and folded in half for each smaller one."""
        plan, devices = plan_of(model.operator.jacobian, None), model._devices
        copies = 3 if self.refine else 1  # Y, scaled and then whitened.
        spare = model._budget.spare // copies
        top = affordable_rank(plan, self.max_rank, spare, devices.count)
        needed = copies * sketch_entries(plan, top, devices.count)
        model._budget.check(needed, "A step with the smallest sketch")
        *lower, top = nested_ranks(top)
        key = devices.after((model.size, model._aux), key)
        sketch = draw(plan, model.operator.in_structure(), top, key)
        rows = [sketch.factor]
        for rank in reversed(lower):
            rows.insert(0, _folded(rows[0], rank))
        columns = devices.gather(column_norms(rows[0]))
        return Approximation(columns, getattr(SKETCH, sketch.kind), (sketch, rows))

    def factor(
        self,
        model: Model,
        approximation: Approximation,
        scale: Unknowns,
        state: _State,
        key: PRNGKeyArray,
    ) -> tuple[AbstractCurvature, _State, int]:
        (sketch, rows), scale = approximation.data, model._devices.replicate(scale)
        level = jnp.minimum(state.level, len(rows) - 1)
        operators = tuple(
            WoodburyLinearOperator(GramLinearOperator(y), 0, scale=scale) for y in rows
        )
        factored = OneOf(level, operators).map(lambda m: m.factor(refine=self.refine))
        shared = model, approximation.columns, scale, len(rows[0]) << level
        return (
            _Sketched(*shared, sketch, factored, state.least_shift, self.refine),
            state,
            0,
        )

    def adapt(self, curvature: "_Sketched", state: _State, step: Step) -> _State:
        direction = step.direction
        sketched = direction.is_estimate & step.accepted
        crowded = direction.fill > _FULL_FOR_PCG
        full = jnp.where(sketched, direction.fill > _FULL_FOR_SKETCHED_STEPS, crowded)
        grows = full & (state.level + 1 < len(curvature.factored.options))
        # Far below the damping that the sketch can resolve, a smaller shift only
        # blows up the directions that it missed.
        least_shift = jnp.where(crowded & ~grows, direction.felt_damping / 10, 0)
        return _State(state.level + grows.astype(jnp.int32), least_shift)


def _folded(rows: Float[Array, "top ..."], rank: int) -> Float[Array, "k ..."]:
    """Rows `rank` apart added together, which is again a sketch."""
    parts = jnp.split(rows, len(rows) // rank)
    return sum(parts[1:], parts[0])


class _Sketched(AbstractCurvature):
    sketch: RowSketch
    factored: OneOf  # A `WoodburyLinearOperator`, at the rank in use.
    resolved: Scalar
    refined: bool = eqx.field(static=True)

    @property
    def floor(self) -> float:
        return self.model.eps**2 if self.refined else super().floor

    def damped(self, damping: Scalar) -> PreconditionedSystem:
        shift = jnp.maximum(damping, self.resolved)
        inverse = self.factored.map(lambda m, x: m.with_damping(x).inverse(), shift)
        shift, fill = inverse.apply(lambda inverse: (inverse.damping, inverse.fill))

        def precondition(v: Unknowns) -> Unknowns:
            return inverse.apply(lambda inverse, v: inverse.mv(inverse.damping * v), v)

        return _SketchedSystem(damping, shift, fill, self, precondition, inverse)


class _SketchedSystem(PreconditionedSystem):
    curvature: _Sketched
    inverse: OneOf

    def estimate(self, b: Residuals, minus: Unknowns | None = None) -> Direction:
        def solve(inverse: WoodburyInverseLinearOperator, w: Array, v: Array) -> Array:
            return inverse.least_squares(_folded(w, inverse.rank), offset=v)

        curvature = self.curvature
        w = curvature.sketch.apply(b).astype(b.dtype)
        v = None if minus is None else minus * reciprocal(curvature.scale)
        return self._direction(-curvature.scale * self.inverse.apply(solve, w, v))
