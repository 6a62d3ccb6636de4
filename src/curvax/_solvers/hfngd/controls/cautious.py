"""The default control for curve fits: Levenberg-Marquardt with acceleration."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from ...._checks import check_setting
from ...._random import uniform
from ...._trees import norm, reciprocal
from ...damping import next_damping
from ..curvature import AbstractCurvature
from ..model import Count, Flag, Model, Scalar, Unknowns
from ..verdicts import STOP, is_any, is_doubtful, is_failure
from .base import AbstractStepControl, Step
from .geodesic import AIM, Trial, accelerate, correct

_FIRST_DAMPING = 1e-3
# Below this damping, half of a column's earlier norm is forgotten after each step.
_HEAVY_DAMPING = 1e-2
_CORRECTIONS = 4
# The first, undamped, step must have this share of its predicted gain.
_LINEAR = 0.999
# An attempt *crawls* if so many steps have gained under 1%. It has fewer if it is
# behind an earlier attempt, and fewer still if an unknown has grown by `_GROWTH`.
_PATIENCE, _PATIENCE_IF_BEHIND, _PATIENCE_IF_GROWN = 40, 12, 3
_GROWTH = 100
# Restarts end in time for the best attempt to finish within optimistix's 256 steps.
_LAST_RESTART = 200
# A fit that changes a sign is tried again if it takes more steps than this.
_QUICK = 15
# The restarts that test a minimum at which J is singular.
_CHECKS = 3
# A shaken start is within this factor of the given one.
_SHAKE = 30


class _State(NamedTuple):
    damping: Scalar
    growth: Scalar  # The factor for the next refusal, which doubles with each.
    columns: Unknowns  # The recent norms of J's columns.
    fallen: Scalar  # ‖r‖ where the loss last fell by 1%, and the steps taken since.
    slow_steps: Count
    record: Scalar  # The least ‖r‖ at which an attempt has ended.
    steps: Count
    attempt: Count
    last: Count  # The attempt after which no other is worth making.


class CautiousControl(AbstractStepControl):
    """Levenberg-Marquardt with geodesic acceleration, which restarts after a failure.

    A step makes one trial, which must lower the loss and stay nearly straight. The
    first is undamped, and so solves a linear problem at once.

    The first attempt measures each unknown against its own size. That depends on no
    units, and gives no long lever to an unknown that hardly matters. If it fails or
    crawls towards infinity, the second leaves the unknowns unscaled. Later attempts
    shake the start, and bound Marquardt's scaling by the first.

    **Arguments:**

    - `max_bend`: the largest ratio of the second-order term of a step to the first.
    - `restarts`: the most attempts after the first. None starts after step 200.
    """

    max_bend: float = 0.75
    restarts: int = 9

    def __check_init__(self) -> None:
        check_setting("max_bend", self.max_bend, self.max_bend > 0, "a ratio > 0")
        check_setting("restarts", self.restarts, self.restarts >= 0, "a count ≥ 0")

    def init(self, y: Unknowns) -> _State:
        zero, none = jnp.zeros((), y.dtype), jnp.int32(0)
        inf = zero + jnp.inf
        counts = none, none, none + self.restarts
        return _State(zero, zero + 2, jnp.zeros_like(y), inf, none, inf, *counts)

    def renew(self, state: _State) -> _State:
        inf, none = jnp.full_like(state.fallen, jnp.inf), jnp.int32(0)
        return state._replace(fallen=inf, slow_steps=none, record=inf)

    def scale(self, model: Model, columns: Unknowns, state: _State) -> Unknowns:
        # Without a memory, an unknown whose column fades would run off to infinity.
        marquardt = jnp.maximum(columns, state.columns)
        # An unknown that starts at zero has no size but the one that its column gives.
        typical = jnp.where(model.start == 0, 0, model.typical)
        largest = jnp.max(marquardt * typical)
        # A start that was far too large must not hide the other unknowns for ever.
        largest = jnp.minimum(largest, _GROWTH * jnp.max(columns * jnp.abs(model.y)))
        relative = jnp.maximum(largest * reciprocal(typical), marquardt)
        bounded = jnp.hypot(marquardt, model.size * reciprocal(typical))
        later = jnp.where(state.attempt == 1, jnp.max(marquardt), bounded)
        return reciprocal(jnp.where(state.attempt == 0, relative, later))

    def step(self, curvature: AbstractCurvature, state: _State) -> tuple[Step, _State]:
        model, noise = curvature.model, curvature.noise
        system = curvature.damped(state.damping)
        direction = system.solve(model.residual)
        trial, gain = accelerate(curvature, system, direction.change), direction.gain

        def length(change: Unknowns) -> Scalar:
            return norm(change * reciprocal(curvature.scale)) / model.unit

        speed = length(trial.velocity)
        straight = length(trial.change - trial.velocity) <= self.max_bend * speed

        def falls_short(trial: Trial) -> Flag:
            short = trial.loss_ratio > 1 - AIM * gain + noise
            return straight & short & (trial.evaluations <= _CORRECTIONS)

        # Halfway up the spectrum, the corrections move only the valley's steep walls.
        stiff = curvature.damped(jnp.maximum(system.shift, jnp.sqrt(system.shift)))
        trial = correct(model, stiff, trial, falls_short)
        ratio = trial.loss_ratio

        # Models often have a pole or a symmetry where an unknown changes its sign.
        crosses = (model.y * model.moved(trial.change) <= 0) & (model.y != 0)
        crosses = jnp.any(crosses & (model.start != 0))
        share = jnp.where(crosses & (state.attempt == 0), AIM, 0).astype(gain.dtype)
        share = jnp.where(state.damping == 0, _LINEAR, share)
        accepted = straight & (ratio < 1 - share * gain + noise)

        # After a refusal, skip the dampings that are too small to change the step.
        felt = gain * reciprocal(speed) ** 2 / 100
        raised = jnp.maximum(state.growth * state.damping, felt)
        raised = jnp.where(state.damping == 0, _FIRST_DAMPING, raised)
        eased = next_damping(state.damping, 1 - ratio, gain, noise)
        damping = jnp.where(accepted, eased, raised)
        columns = jnp.maximum(curvature.columns, state.columns)
        size = model.size * jnp.sqrt(jnp.where(accepted, ratio, 1))
        fell = size < 0.99**0.5 * state.fallen
        state = _State(
            jnp.clip(damping, curvature.floor, model.eps**-2),
            jnp.where(accepted, 2, 2 * state.growth),
            jnp.where(accepted & (damping < _HEAVY_DAMPING), columns / 2, columns),
            jnp.where(fell, size, state.fallen),
            jnp.where(fell, 0, state.slow_steps + accepted.astype(jnp.int32)),
            state.record,
            state.steps + 1,
            state.attempt,
            state.last,
        )
        return Step(trial.change, ratio, accepted, direction, trial.cg_steps), state

    def restart(
        self,
        model: Model,
        verdict: STOP,
        best: Unknowns,
        state: _State,
        key: PRNGKeyArray,
    ) -> tuple[Flag, Unknowns, _State]:
        running, retried = verdict == STOP.running, state.attempt > 0
        trails = 0.99 * state.fallen > state.record
        patience = jnp.where(trails, _PATIENCE_IF_BEHIND, _PATIENCE)
        patience = jnp.where(model.has_grown(_GROWTH), _PATIENCE_IF_GROWN, patience)
        crawls = state.slow_steps >= patience
        out_of_time = retried & (state.steps == _LAST_RESTART)
        # Convergence is slow where the residual stays large, as it does beyond a pole.
        flipped = jnp.any(model.y * model.start < 0) & (state.steps > _QUICK) & ~retried
        flipped &= ~is_any(verdict, STOP.backward_error, STOP.cut_short)
        doubtful = is_failure(verdict) | is_doubtful(verdict)
        troubled = jnp.where(running, crawls | out_of_time, doubtful | flipped)
        # A success under check, or a doubtful one found twice, needs few more tries.
        twice = is_doubtful(verdict) & (jnp.abs(model.size / state.record - 1) < 1e-3)
        last = jnp.where(twice, jnp.minimum(state.last, _CHECKS), state.last)
        last = jnp.where(running | doubtful, last, jnp.minimum(last, 1))
        again = troubled & (state.attempt < last) & (state.steps < _LAST_RESTART)
        # When the attempts run out, the best of them goes on.
        finishes = troubled & retried & (state.attempt <= self.restarts)

        draw = uniform(key, state.attempt, best)
        shaken = jnp.where(model.start == 0, draw, model.start * _SHAKE**draw)
        y = jnp.where(again, jnp.where(state.attempt == 0, model.start, shaken), best)
        fresh = self.init(y)._replace(
            damping=jnp.full_like(state.damping, _FIRST_DAMPING),
            record=jnp.fmin(state.record, model.size),
            steps=state.steps,
            attempt=jnp.where(again, state.attempt, self.restarts) + 1,
            last=last,
        )
        return again | finishes, y, fresh
