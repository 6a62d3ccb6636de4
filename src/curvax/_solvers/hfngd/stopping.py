"""When HFNGD stops, and whether that is a success."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from .criteria import backward_error, has_level_gradient, is_on_plateau, is_small_step
from .model import Count, Flag, Scalar, Unknowns
from .summary import Summary
from .verdicts import STOP, first_that_holds

# The search has *stalled* after so many steps with no measurable gain, once its steps
# promise none; and after the larger number in any case.
_IDLE_STEPS, _HOPELESS_STEPS = 8, 64
# A negligible residual ends the solve when the loss has not halved in so many steps,
# or in half as many if the residual is ten times smaller still.
_PATIENCE = 20
# A bare call of optimistix raises after this many steps.
_CAP = 256
# At a stall, the largest share of the loss that the undamped step may still promise.
_NOISE_FLOOR = 5e-3
# With more noise, rounding may be all that makes J singular or the loss level.
_SHARP = 3e-4


class AbstractStoppingRule(eqx.Module):
    """Says when a solve ends. Its state is a pytree of arrays."""

    def init(self, y: Unknowns) -> Any:
        """The state at the flattened start, and after new points or a restart."""
        return None

    @abc.abstractmethod
    def judge(self, summary: Summary, state: Any) -> tuple[STOP, Any]:
        """The verdict on a step, `STOP.running` to go on, and the new state."""


class Progress(NamedTuple):
    """How the loss has fallen. Sizes are norms of the residual."""

    first: Scalar
    lowest: Scalar
    halved: Scalar  # The size where the loss last halved.
    slight: Flag  # Whether the Gauss-Newton step is as slight as noise.
    idle_steps: Count  # Since the loss last fell measurably.
    slow_steps: Count  # Since it last halved.
    root_steps: Count  # For which the residual has vanished beside the first.

    def after(self, summary: Summary) -> "Progress":
        curvature, model, size = summary.curvature, summary.model, summary.size
        lowest = jnp.minimum(self.lowest, model.size)
        gained = size < lowest * (1 - jnp.minimum(curvature.noise, 0.5))
        halved = 2**0.5 * size <= self.halved
        # A start that is a root but for rounding has nowhere to fall.
        first = model.size * (1 + curvature.rounding / model.eps**0.5)
        return self._replace(
            first=jnp.where(jnp.isinf(self.first), first, self.first),
            lowest=jnp.minimum(lowest, size),
            halved=jnp.where(halved, size, self.halved),
            idle_steps=jnp.where(gained, 0, self.idle_steps + 1),
            slow_steps=jnp.where(halved, 0, self.slow_steps + 1),
        )


class StoppingRule(AbstractStoppingRule):
    """The default rule, whose criteria are the members of `STOP`.

    **Arguments:** `rtol` and `residual_rtol`, as in `HFNGD`.
    """

    rtol: float = 1e-9
    residual_rtol: float | None = None

    def init(self, y: Unknowns) -> Progress:
        inf, zero = jnp.full((), jnp.inf, y.dtype), jnp.int32(0)
        return Progress(inf, inf, inf, jnp.array(False), zero, zero, zero)

    def judge(self, summary: Summary, state: Progress) -> tuple[STOP, Progress]:
        curvature, model = summary.curvature, summary.model
        state, direction = state.after(summary), summary.step.direction
        stalled = (state.idle_steps >= _IDLE_STEPS) & (
            direction.gain <= curvature.noise
        )
        stalled |= state.idle_steps >= _HOPELESS_STEPS
        negligible, spent, state = self._is_negligible(summary, state, stalled)

        rtol = jnp.maximum(jnp.asarray(self.rtol, model.y.dtype), 4 * model.eps)
        change, gain = curvature.undamped(direction)
        orthogonal, small = gain <= rtol**2, is_small_step(curvature, change, rtol)
        # A long step that gains little leads down a valley, and says nothing of noise.
        slight = (gain <= _NOISE_FLOOR) & is_small_step(
            curvature, change, _NOISE_FLOOR**0.5
        )
        slight |= gain <= jnp.minimum(100 * curvature.noise, _NOISE_FLOOR)
        # While the loss stands still, so does what was last known of that step.
        slight |= jnp.isinf(gain) & (state.idle_steps > 0) & state.slight
        noisy, state = stalled & slight, state._replace(slight=slight)
        stationary = orthogonal | small | noisy

        # Where J has lost rank, the Gauss-Newton step is blind to what was lost.
        blind = (
            curvature.rank + jnp.sum(model.binding, dtype=jnp.int32) < summary.top_rank
        )
        ends = stationary | stalled
        level = has_level_gradient(curvature, direction.gradient) & (stalled | blind)
        plateau = curvature.has_collapsed | is_on_plateau(
            curvature, ends & ~(negligible & spent), summary.key
        )
        # Where most of r lies in J's range, the iterate is a root, unique or not.
        singular = curvature.is_singular & (gain < 0.5)
        sharp = curvature.noise <= _SHARP
        verdict = first_that_holds(
            (negligible & spent, STOP.backward_error),
            (negligible & ~ends & (summary.steps == _CAP), STOP.cut_short),
            (~ends, STOP.running),
            (plateau, STOP.plateau),
            (level & sharp & (blind | ~stationary), STOP.level_gradient),
            (blind | ~stationary | (singular & ~sharp), STOP.stalled),
            (singular, STOP.singular_minimum),
            (orthogonal, STOP.relative_offset),
            (small, STOP.small_step),
            (noisy, STOP.noise_floor),
        )
        return verdict, state

    def _is_negligible(
        self, summary: Summary, state: Progress, stalled: Flag
    ) -> tuple[Flag, Flag, Progress]:
        """Whether the backward error is small, and whether more steps pay little."""
        model, tolerance = summary.model, self.residual_rtol
        tolerance = model.eps ** (1 / 3) if tolerance is None else tolerance
        fallen = state.lowest <= jnp.maximum(tolerance, model.eps) ** 0.5 * state.first
        vanished = state.lowest <= model.eps * state.first
        slow = stalled | (2 * state.slow_steps >= _PATIENCE) | (summary.steps == _CAP)
        # At a singular root the loss halves for ever, but only rounding may be left.
        tolerance = jnp.where(slow, tolerance, 0).astype(model.y.dtype)
        error = jax.lax.cond(
            fallen & (slow | vanished),
            lambda: backward_error(summary.curvature, tolerance, vanished, summary.key),
            lambda: jnp.full_like(model.size, jnp.inf),
        )
        root_steps = jnp.where(~slow & (error <= 1), state.root_steps + 1, 0)
        waited = jnp.maximum(root_steps, state.slow_steps)
        patient = stalled | (jnp.where(error <= 0.1, 2, 1) * waited >= _PATIENCE)
        exact = model.size == 0
        return (
            exact | (error <= 1),
            exact | patient,
            state._replace(root_steps=root_steps),
        )
