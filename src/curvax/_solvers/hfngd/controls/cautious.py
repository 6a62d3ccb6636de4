"""The default control for curve fits: Levenberg-Marquardt with acceleration."""

from typing import NamedTuple

import jax.numpy as jnp

from ...._checks import check_setting
from ...._trees import reciprocal
from ..fusion import Packed, sums
from ..model import Model, Scalar, Shape, Unknowns
from ..parts import AbstractCurvature, AbstractStepControl, Report
from .geodesic import PROBE, bend

# How much of a column's earlier norm is remembered after a step.
_MEMORY = 0.5
# Above this damping all of it is. Second derivatives then rule the step, and they do
# not fade with the columns.
_HEAVY_DAMPING = 1e-2


class _State(NamedTuple):
    damping: Scalar
    growth: Scalar  # The factor for the next refusal, which doubles with each.
    columns: Unknowns


class CautiousControl(AbstractStepControl):
    """One trial a step, which must lower the loss and stay nearly straight.

    Each unknown is scaled by the norm of its column of J, so that steps do not
    depend on units. The damping follows the ratio of actual to predicted gain.

    **Arguments:**

    - `max_bend`: the largest ratio of the second-order term of a step to the first.
    """

    max_bend: float = 0.375

    def __check_init__(self) -> None:
        check_setting("max_bend", self.max_bend, self.max_bend > 0, "a ratio > 0")

    def init(self, shape: Shape) -> Packed[_State]:
        one = jnp.ones((), shape.dtype)
        columns = jnp.zeros(shape.unknowns, shape.dtype)
        return Packed(_State(1e-3 * one, 2 * one, columns))

    def prepare(
        self, model: Model, state: Packed[_State], columns: Unknowns
    ) -> tuple[Unknowns, Scalar]:
        damping, _, earlier = state.unpack()
        # Without a memory, an unknown whose column fades would run off to infinity.
        return reciprocal(jnp.maximum(columns, earlier)), damping

    def step(
        self, model: Model, curvature: AbstractCurvature, state: Packed[_State]
    ) -> tuple[Report, Packed[_State]]:
        damping, growth, earlier = state.unpack()
        factor = curvature.factor(damping)
        solve = curvature.solve(factor, model.residual)
        change = model.evaluate(PROBE * curvature.scale * solve.x) - model.residual
        curve, steps = curvature.estimate(factor, change, PROBE * solve.x)
        curve = bend(model, curvature, change, curve)
        step = curvature.scale * (solve.x + curve)
        ratio = model.loss_ratio(model.evaluate(step))

        noise = curvature.noise
        accepted = ratio < 1 + noise
        first, second = sums((solve.x / model.unit) ** 2, (curve / model.unit) ** 2)
        accepted &= second <= self.max_bend**2 * first
        # A gain below the noise in the loss cannot be checked, and is trusted.
        agreement = jnp.where(solve.gain > noise, (1 - ratio) / solve.gain, 1)
        relief = jnp.maximum(1 / 3, 1 - (2 * jnp.maximum(agreement, 0) - 1) ** 3)
        relief = jnp.where(jnp.abs(agreement - 1) < 0.01, 1 / 30, relief)
        relief = jnp.where(solve.gain > noise, relief, 1e-6)
        # After a refusal, skip the dampings that are too small to change the step.
        felt = solve.gain * reciprocal(first) / 100
        raised = jnp.maximum(growth * damping, felt)
        damping = jnp.where(accepted, relief * damping, raised)
        fades = accepted & (damping < _HEAVY_DAMPING)
        columns = jnp.maximum(curvature.columns, earlier)
        after = _State(
            jnp.clip(damping, curvature.floor, model.eps**-2),
            jnp.where(accepted, 2, 2 * growth),
            jnp.where(fades, _MEMORY * columns, columns),
        )
        steps += solve.steps
        report = Report(
            step,
            ratio,
            accepted,
            factor._replace(data=None),
            solve,
            exact=jnp.array(True),
            refused=~accepted,
            cg_steps=steps,
            products=steps,
            undamped=curvature.barely_damps(factor),
        )
        return report, Packed(after)
