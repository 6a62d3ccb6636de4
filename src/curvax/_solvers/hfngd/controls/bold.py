"""The default control for networks: the least damped step that still gains."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...._checks import check_setting
from ...._trees import binary_scale, norm, reciprocal
from ..model import Model, Scalar, Shape, Unknowns
from ..parts import (
    AbstractCurvature,
    AbstractStepControl,
    Count,
    Factor,
    Flag,
    Report,
    Solve,
)
from .geodesic import follow

_FIRST_DAMPING = 1e-4
_RATIO = 3.0  # Between the dampings of neighbouring trials.
_TRIALS = 5
_HISTORY = 5  # An exact step must beat the worst of this many losses.


class _State(NamedTuple):
    damping: Scalar
    exact: Flag
    sizes: Float[Array, " history"]  # The latest norms of the residual.
    equilibrated: Flag  # Whether the columns are scaled to equal norms.


class _Search(NamedTuple):
    best: Report
    damping: Scalar  # For the next trial.
    trials: Count
    done: Flag


class BoldControl(AbstractStepControl):
    """Long, curved steps, solved on the sketch alone for as long as that works.

    A *sketched* step tries dampings upwards from a ninth of the last one, and takes
    the first that lowers the loss by `gain`. Such steps gain little each, but lead
    to a better-conditioned region (the idea is from arXiv 2607.02194). When none
    passes, *exact* steps follow: they solve by PCG, and may raise the loss briefly.

    **Arguments:**

    - `gain`: the fraction of the loss that a sketched step must remove.
    - `corrections`: how often a trial may be pulled back towards its prediction, at
        one evaluation of the residual each.
    """

    gain: float = 0.05
    corrections: int = 6

    def __check_init__(self) -> None:
        gain, count = self.gain, self.corrections
        check_setting("gain", gain, (gain >= 0) & (gain < 1), "a fraction in [0, 1)")
        check_setting("corrections", count, count >= 0, "a count ≥ 0")

    def init(self, shape: Shape) -> _State:
        damping = jnp.asarray(_FIRST_DAMPING, shape.dtype)
        sizes = jnp.zeros(_HISTORY, shape.dtype)
        return _State(damping, jnp.array(False), sizes, jnp.array(False))

    def prepare(
        self, model: Model, state: _State, columns: Unknowns
    ) -> tuple[Unknowns, Scalar]:
        squares = (columns / binary_scale(columns)) ** 2
        # Networks train best with a quarter of Marquardt's scaling.
        partial = (squares * reciprocal(jnp.mean(squares)) + 1e-6) ** -0.125
        scale = jnp.where(state.equilibrated, reciprocal(columns), partial)
        # G gets unit trace, which makes the damping a pure number.
        return scale * reciprocal(norm(scale * columns)), state.damping

    def step(
        self, model: Model, curvature: AbstractCurvature, state: _State
    ) -> tuple[Report, _State]:
        exact, noise, blank = state.exact, curvature.noise, _blank(model)
        worst = jnp.maximum(jnp.max(state.sizes) * reciprocal(model.size), 1) ** 2
        passes = jnp.where(exact, worst + noise, 1 - self.gain)

        def attempt(search: _Search) -> _Search:
            trial = follow(
                model,
                curvature,
                blank,
                search.damping,
                exact,
                self.gain,
                self.corrections,
            )
            ratio, best = trial.loss_ratio, search.best
            better = exact | (search.trials == 0) | (ratio < best.loss_ratio)
            kept = jax.lax.cond(better, lambda: trial, lambda: best)._replace(
                cg_steps=best.cg_steps + trial.cg_steps,
                products=best.products + trial.products,
                refused=best.refused | ~(ratio < passes),
            )
            # Past the minimum over dampings, more damping only gains less.
            beyond = ~better & (best.loss_ratio < 1) & (search.damping > state.damping)
            # An exact trial is dear, so the damping jumps by how badly it failed.
            jump = jnp.maximum(search.damping, trial.factor.shift / 30)
            jump *= jnp.clip(ratio**0.25, 4, 100)
            damping = jnp.where(exact, jump, _RATIO * trial.factor.shift)
            return _Search(kept, damping, search.trials + 1, (ratio < passes) | beyond)

        first = jnp.where(exact, state.damping, state.damping / _RATIO**2)
        search = jax.lax.while_loop(
            lambda search: ~search.done & (search.trials < _TRIALS),
            attempt,
            _Search(blank, first, jnp.int32(0), jnp.array(False)),
        )
        report = search.best
        accepted = report.loss_ratio < jnp.where(exact, passes, 1)
        report = report._replace(accepted=accepted)
        return report, self._next(model, curvature, state, report, search.damping)

    def _next(
        self,
        model: Model,
        curvature: AbstractCurvature,
        state: _State,
        report: Report,
        raised: Scalar,
    ) -> _State:
        factor, gain, ratio = report.factor, report.solve.gain, report.loss_ratio
        agreement = (1 - ratio) * reciprocal(gain)
        relief = jnp.full_like(gain, 2)
        for least, value in (0, 1), (0.25, 3**-0.5), (0.75, 1 / 3):
            relief = jnp.where(agreement > least, value, relief)
        relief = jnp.where(gain < curvature.noise, 1e-3, relief)
        after_exact = jnp.where(report.accepted, relief * factor.damping, raised)
        after_exact = jnp.maximum(after_exact, factor.shift / 1000)
        passed = ratio < 1 - self.gain
        after_sketched = jnp.where(passed, factor.shift, state.damping)
        # A sketched solve leaves 1/(1 − fill) times the loss that an exact one does.
        promising = report.accepted & (1 - gain < 0.9 * (1 - factor.fill))
        # When even the least damping gains little, it may be hiding unknowns whose
        # units are tiny. Full scaling shows them, until the damping swamps G.
        hidden = state.exact & (gain < 1e-3) & (factor.damping < factor.shift)
        sizes = jnp.roll(state.sizes, 1).at[0].set(model.size)
        return _State(
            jnp.minimum(
                jnp.where(state.exact, after_exact, after_sketched), model.eps**-2
            ),
            jnp.where(state.exact, ~promising, ~passed),
            jnp.where(state.exact, sizes, 0),
            jnp.where(state.equilibrated, factor.damping < 1, hidden),
        )


def _blank(model: Model) -> Report:
    zero, vector = jnp.zeros_like(model.size), jnp.zeros_like(model.y)
    none, no = jnp.int32(0), jnp.array(False)
    factor = Factor(zero, zero, zero, None)
    solve = Solve(vector, vector, zero, none, no)
    return Report(vector, zero, no, factor, solve, no, no, none, none)
