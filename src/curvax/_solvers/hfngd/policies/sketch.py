"""The default policy: a fresh row sketch at every step."""

import dataclasses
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
from ...._trees import column_norms, norm, reciprocal
from ...._workarounds import OneOf
from ..controls.base import Step
from ..curvature import AbstractCurvature, Direction, PreconditionedSystem
from ..model import Count, Flag, Model, Residuals, Scalar, Unknowns
from .base import SKETCH, AbstractPolicy, Approximation
from .ladder import CHEAP_RANK, FULL, Ladder, Rung, tallest_ladder

# A sketched step gains from the sketch's noise, while a preconditioner wants rows to
# spare. So beyond this fill an exact step widens the sketch, if that is cheap or if
# PCG has taken so many steps.
_CROWDED, _MANY_CG_STEPS = 0.5, 10
# A full sketch is widened at a high price only after a step that leaves so much loss.
_SLOW = 0.5
# A top rung that is too low is outgrown once so many steps have not halved the loss.
_PATIENCE = 7
# Bounds leave the sketch with columns of zeros. The refined inverse of a singular one
# is noise unless the root of its shift is this many times eps·‖Y‖.
_SINGULAR_FLOOR = 100


class _State(NamedTuple):
    level: Count  # The index of the rung in use.
    least_shift: Scalar
    halved: Scalar  # ‖r‖ where the loss last halved, and the steps taken since.
    slow_steps: Count
    outgrown: Flag  # Whether it is worth compiling a ladder above `CHEAP_RANK`.


class SketchPolicy(AbstractPolicy):
    """Precondition with (YᵀY + μI)⁻¹ for a row sketch Y of the Jacobian.

    The rank k starts near 256 and doubles whenever the sketch fills up, but past 1,024
    only once the steps slow. A step costs a few products and k²n operations. Once the
    damping falls to eps, the factorisation is refined so that it does not square the
    condition number. That costs three times as much, and 5.5·`max_rank`·n numbers in
    place of two.

    **Arguments:**

    - `max_rank`: the largest rank. The memory budget lowers it, and so does a
        residual whose batch is not found. A rank that is held in reserve slows every
        step, so `train` goes from the default to 2,048 only when a run needs it.
    """

    max_rank: int = CHEAP_RANK

    def __check_init__(self) -> None:
        check_count(self.max_rank, "max_rank")

    def init(self, y: Unknowns, residuals: int, memory: int) -> _State:
        none, zero = jnp.int32(0), jnp.zeros((), y.dtype)
        return _State(none, zero, zero + jnp.inf, none, jnp.array(False))

    def approximate(self, model: Model, key: PRNGKeyArray) -> Approximation:
        """The sketch at the largest rank, and folded in half for each smaller one."""
        plan, devices = plan_of(model.operator.jacobian, None), model._devices
        # Within bounds, each face of the box is factored beside the whole.
        spare = model._budget.spare // (1 if model.box is None else 2)
        ladder = tallest_ladder(plan, self.max_rank, spare, devices.count)
        model._budget.check(ladder.entries, "A step with the smallest sketch")
        *lower, top = sorted({rung.rank for rung in ladder.rungs})
        key = devices.after((model.size, model._aux), key)
        sketch = draw(plan, model.operator.in_structure(), top, key)
        rows, fewest = {top: sketch.factor}, sketch.factor
        for rank in reversed(lower):
            rows[rank] = fewest = _folded(fewest, rank)
        columns = devices.gather(column_norms(fewest))
        kind = getattr(SKETCH, sketch.kind)
        return Approximation(columns, kind, (sketch, rows, ladder))

    def factor(
        self,
        model: Model,
        approximation: Approximation,
        scale: Unknowns,
        state: _State,
        key: PRNGKeyArray,
    ) -> tuple[AbstractCurvature, _State, int]:
        sketch, rows, ladder = approximation.data
        scale = model._devices.replicate(scale)
        level = jnp.minimum(state.level, len(ladder.rungs) - 1)
        options = tuple(_Option(rows[k], refined) for k, refined in ladder.rungs)
        rungs = OneOf(level, options)
        rank = jnp.int32([rung.rank for rung in ladder.rungs])[level]
        shared = model, approximation.columns, scale, rank, sketch, rungs
        factored = rungs.map(_Option.factored, scale)
        resolved = state.least_shift
        if model.box is not None:
            least = _SINGULAR_FLOOR * model.eps * norm(scale * approximation.columns)
            resolved = jnp.maximum(resolved, least**2)
        return _Sketched(*shared, factored, resolved, ladder), state, 0

    def adapt(self, curvature: "_Sketched", state: _State, step: Step) -> _State:
        direction, level = step.direction, curvature.factored.index
        ladder = curvature.ladder
        wider, finer = jnp.int32([ladder.wider(), ladder.finer()])[:, level]
        cheap = 2 * curvature.rank <= CHEAP_RANK
        crowded = direction.fill > _CROWDED
        exact = ~(direction.is_estimate & step.accepted)
        strained = exact & crowded & (cheap | (direction.cg_steps >= _MANY_CG_STEPS))
        floored = direction.shift > jnp.maximum(direction.damping, state.least_shift)
        full = (direction.fill > FULL) & (cheap | (step.loss_ratio > _SLOW))
        higher = jnp.where(strained | full, wider, level)
        higher = jnp.maximum(higher, jnp.where(floored, finer, level))
        # Far below the damping that the widest sketch can resolve, a smaller shift only
        # blows up the directions that it missed.
        unresolved = (
            crowded & (wider == level) & (curvature.rank < len(curvature.scale))
        )
        least_shift = jnp.where(unresolved, direction.felt_damping / 10, 0)

        model, top = curvature.model, len(ladder.rungs) - 1
        halves = 2**0.5 * model.size <= state.halved
        slow_steps = jnp.where(halves, 0, state.slow_steps + 1)
        outgrown = (strained | full) & (level == top) & (slow_steps >= _PATIENCE)
        outgrown &= ladder.rungs[top] == Rung(CHEAP_RANK, refined=True)
        outgrown &= min(len(model.y), len(model.residual)) >= FULL * CHEAP_RANK
        return _State(
            jnp.where(outgrown, top + 1, higher),
            least_shift,
            jnp.where(halves, model.size, state.halved),
            slow_steps,
            state.outgrown | outgrown,
        )


class _Option(eqx.Module):
    rows: Float[Array, "k n"]
    refined: bool = eqx.field(static=True)

    def factored(self, scale: Unknowns) -> WoodburyLinearOperator:
        operator = WoodburyLinearOperator(GramLinearOperator(self.rows), 0, scale=scale)
        return operator.factor(refine=self.refined)


def _folded(rows: Float[Array, "top ..."], rank: int) -> Float[Array, "k ..."]:
    """Rows `rank` apart added together, which is again a sketch."""
    parts = jnp.split(rows, len(rows) // rank)
    return sum(parts[1:], parts[0])


class _Sketched(AbstractCurvature):
    sketch: RowSketch
    rungs: OneOf
    factored: OneOf  # A `WoodburyLinearOperator`, on the rung in use.
    resolved: Scalar
    ladder: Ladder = eqx.field(static=True)

    def _rescaled(self, scale: Unknowns) -> AbstractCurvature:
        factored = self.rungs.map(_Option.factored, scale)
        return dataclasses.replace(self, scale=scale, factored=factored)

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
