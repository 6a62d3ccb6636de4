"""The default control for networks: the least damped step that still gains."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ...._checks import check_setting
from ...._random import uniform
from ...._trees import binary_scale, norm, reciprocal
from ...._workarounds import select
from ...damping import next_damping
from ..curvature import AbstractCurvature
from ..model import Count, Flag, Model, Scalar, Unknowns
from ..verdicts import STOP, is_doubtful
from .base import AbstractStepControl, Step
from .geodesic import AIM, Trial, accelerate, correct

_FIRST_DAMPING = 1e-4
_RATIO = 3.0  # Between the dampings of neighbouring sketched trials.
_TRIALS = 5
_HISTORY = 5  # An exact step must beat the worst of this many losses.
# The corrections' damping over the step's, in each round.
_STIFFER = np.array([1e3, 1e5, 1e7])
# A step may change the unknowns by this multiple of their norm, unless it proves
# linear. A longer one saturates a network's units, and they take long to recover.
_LONGEST = 2.5
# The residual counts as curved, or as linear, by the misfit of a step's prediction.
_CURVED, _LINEAR = 1e-2, 1e-6
_RELIEF_IF_LINEAR = 1000
_ROOMY = 0.7  # Below this fill, two steps of PCG give most of a step's gain.
_SLIGHT = 1e-3  # A predicted gain below this share of the loss.
_JIGGLE = 0.01  # The relative change that breaks a symmetry between unknowns.


class _State(NamedTuple):
    damping: Scalar
    exact: Flag
    sizes: Float[Array, " history"]  # The latest norms of the residual.
    equilibrated: Flag  # Whether the columns are scaled to equal norms.
    jiggles: Count
    misfit: Scalar  # The relative error in the last exact step's predicted gain.


class _Search(NamedTuple):
    best: Step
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
    corrections: int = 12

    def __check_init__(self) -> None:
        gain, count = self.gain, self.corrections
        check_setting("gain", gain, (gain >= 0) & (gain < 1), "a fraction in [0, 1)")
        check_setting("corrections", count, count >= 0, "a count ≥ 0")

    def init(self, y: Unknowns) -> _State:
        damping, no = jnp.asarray(_FIRST_DAMPING, y.dtype), jnp.array(False)
        sizes, misfit = jnp.zeros(_HISTORY, y.dtype), jnp.ones_like(damping)
        return _State(damping, no, sizes, no, jnp.int32(0), misfit)

    def renew(self, state: _State) -> _State:
        return state._replace(sizes=jnp.zeros_like(state.sizes))

    def scale(self, model: Model, columns: Unknowns, state: _State) -> Unknowns:
        squares = (columns / binary_scale(columns)) ** 2
        # Networks train best with a quarter of Marquardt's scaling.
        partial = (squares * reciprocal(jnp.mean(squares)) + 1e-6) ** -0.125
        scale = jnp.where(state.equilibrated, reciprocal(columns), partial)
        # G gets unit trace, which makes the damping a pure number.
        return scale * reciprocal(norm(scale * columns))

    def _trial(
        self, curvature: AbstractCurvature, damping: Scalar, state: _State
    ) -> Step:
        """A step with acceleration, and with corrections if it falls short.

        These take a higher damping, and so move only the stiff directions, along
        which the old Jacobian holds.
        """
        model, system = curvature.model, curvature.damped(damping)
        exact = state.exact
        direction = jax.lax.cond(
            exact,
            lambda: system.solve(model.residual, *_forcing(state.misfit, system.fill)),
            lambda: system.estimate(model.residual),
        )
        goal = 1 - jnp.where(exact, AIM * direction.gain, self.gain)

        def falls_short(trial: Trial) -> Flag:
            return (trial.loss_ratio > goal) & (trial.evaluations <= self.corrections)

        def stiffen(carry: tuple[Trial, Count]) -> tuple[Trial, Count]:
            trial, round_ = carry
            felt = jnp.where(exact, direction.felt_damping, direction.shift)
            system = curvature.damped(felt * jnp.asarray(_STIFFER, felt.dtype)[round_])
            return correct(model, system, trial, falls_short), round_ + 1

        def goes_on(carry: tuple[Trial, Count]) -> Flag:
            trial, round_ = carry
            hopeful = falls_short(trial) & jnp.isfinite(trial.loss_ratio)
            return (round_ == 0) | (hopeful & (round_ < len(_STIFFER)))

        first = accelerate(curvature, system, direction.change), jnp.int32(0)
        trial, _ = jax.lax.while_loop(goes_on, stiffen, first)
        ratio = trial.loss_ratio
        excess = norm(trial.change) * reciprocal(_LONGEST * norm(model.y))
        linear = ratio < jnp.where(exact, goal, 0.1)
        # A step that is too long fails, and by more the longer it is.
        ratio = jnp.where(
            (excess > 1) & ~linear, jnp.maximum(ratio, 1) * excess**4, ratio
        )
        return Step(trial.change, ratio, ratio < 1, direction, trial.cg_steps)

    def step(self, curvature: AbstractCurvature, state: _State) -> tuple[Step, _State]:
        exact, size = state.exact, curvature.model.size
        worst = jnp.maximum(jnp.max(state.sizes) * reciprocal(size), 1) ** 2
        passes = jnp.where(exact, worst + curvature.noise, 1 - self.gain)
        trial_at = jax.jit(lambda damping: self._trial(curvature, damping, state))

        def attempt(search: _Search) -> _Search:
            trial, best = trial_at(search.damping), search.best
            ratio, shift = trial.loss_ratio, trial.direction.shift
            better = exact | (search.trials == 0) | (ratio < best.loss_ratio)
            kept = select(better, trial, best)
            total = sum(x.other_cg_steps + x.direction.cg_steps for x in (trial, best))
            kept = dataclasses.replace(
                kept, other_cg_steps=total - kept.direction.cg_steps
            )
            # Past the minimum over dampings, more damping only gains less.
            beyond = ~better & (best.loss_ratio < 1) & (search.damping > state.damping)
            # An exact trial is dear, so the damping jumps by how badly it failed.
            jump = jnp.maximum(search.damping, shift / 30) * jnp.clip(
                ratio**0.25, 4, 100
            )
            damping = jnp.where(exact, jump, _RATIO * shift)
            return _Search(kept, damping, search.trials + 1, (ratio < passes) | beyond)

        first = jnp.where(exact, state.damping, state.damping / _RATIO**2)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(trial_at, first))
        step, raised, *_ = jax.lax.while_loop(
            lambda search: ~search.done & (search.trials < _TRIALS),
            attempt,
            _Search(blank, first, jnp.int32(0), jnp.array(False)),
        )
        accepted = step.loss_ratio < jnp.where(exact, passes, 1)
        step = dataclasses.replace(step, accepted=accepted)
        after_exact = _after_exact(curvature, state, step, raised)
        return step, select(exact, after_exact, self._after_sketched(state, step))

    def _after_sketched(self, state: _State, step: Step) -> _State:
        passed = step.loss_ratio < 1 - self.gain
        return _State(
            jnp.where(passed, step.direction.shift, state.damping),
            ~passed,
            jnp.zeros_like(state.sizes),
            state.equilibrated & (step.direction.damping < 1),
            state.jiggles,
            jnp.ones_like(state.misfit),
        )

    def restart(
        self,
        model: Model,
        verdict: STOP,
        best: Unknowns,
        state: _State,
        key: PRNGKeyArray,
    ) -> tuple[Flag, Unknowns, _State]:
        """From nearby, to leave what may be a saddle, and to confirm a level point."""
        draw = uniform(key, state.jiggles, best)
        y = best + _JIGGLE * jnp.where(best == 0, 1, best) * draw
        fresh = self.init(y)._replace(jiggles=state.jiggles + 1)
        allowed = jnp.where(verdict == STOP.level_gradient, 2, 1)
        return is_doubtful(verdict) & (state.jiggles < allowed), y, fresh


def _forcing(misfit: Scalar, fill: Scalar) -> tuple[Scalar, Count]:
    """PCG's tolerance and steps, by how well the model held (Eisenstat and Walker).

    With a sketch that has rows to spare, each step leaves about √fill of the error.
    """
    rough = (misfit > _CURVED) & (fill > 0) & (fill < _ROOMY)
    return jnp.clip(misfit / _CURVED, 0.01, 1) / 10, jnp.where(rough, 2, 30)


def _after_exact(
    curvature: AbstractCurvature, state: _State, step: Step, raised: Scalar
) -> _State:
    direction, model = step.direction, curvature.model
    gain, damping = direction.gain, direction.damping
    eased = next_damping(damping, 1 - step.loss_ratio, gain, curvature.noise)
    misfit = jnp.abs((1 - step.loss_ratio) * reciprocal(gain) - 1)
    misfit = jnp.where(_LINEAR * gain > curvature.noise, misfit, state.misfit)
    eased = jnp.where(misfit < _LINEAR, damping / _RELIEF_IF_LINEAR, eased)
    # Near a minimum the stopping rule needs solves that converge.
    near = jnp.where(direction.converged, jnp.fmin(misfit, _CURVED), _CURVED)
    # A sketched solve leaves 1/(1 − fill) times the loss that an exact one does.
    promising = step.accepted & (1 - gain < 0.9 * (1 - direction.fill))
    # When even the least damping gains little, it may be hiding unknowns whose units
    # are tiny. Full scaling shows them, until the damping swamps G.
    hidden = (gain < curvature.noise) | ((gain < _SLIGHT) & (damping < direction.shift))
    return _State(
        jnp.clip(
            jnp.where(step.accepted, eased, raised),
            direction.shift / _RELIEF_IF_LINEAR,
            model.eps**-2,
        ),
        ~promising,
        jnp.roll(state.sizes, 1).at[0].set(model.size),
        jnp.where(state.equilibrated, damping < 1, hidden),
        state.jiggles,
        jnp.where(gain > _SLIGHT, misfit, near),
    )
