"""When HFNGD stops, and whether that is a success."""

from typing import NamedTuple

import jax.numpy as jnp
import lineax as lx
import optimistix as optx

from ..._trees import norm, reciprocal
from .model import Model, Scalar, Unknowns
from .parts import AbstractCurvature, Count, Flag, Report

# Steps with no measurable gain before the search counts as exhausted.
_IDLE_STEPS = 8
# Steps in which the loss must halve for training to go on below the residual tolerance.
_PATIENCE = 20
# The same once the residual is this many times below it.
_SHORT_PATIENCE, _FAR_BELOW = 5, 10
# Steps with no measurable gain after which even an unexhausted search is given up.
_HOPELESS_STEPS = 64


class Watch(NamedTuple):
    """What the stopping rule remembers."""

    done: Flag
    result: optx.RESULTS
    start: Unknowns
    first: Scalar  # The first norm of the residual, and the least.
    lowest: Scalar
    columns: Unknowns  # The largest norm that each column of J has had.
    idle_steps: Count
    cornered: Flag  # Whether less damping has failed since the last gain.
    retried: Flag  # Whether the control has started afresh since the last gain.
    milestone: Scalar  # The norm at which the loss last halved.
    slow_steps: Count


class Verdict(NamedTuple):
    watch: Watch
    accepted: Flag
    is_best: Flag
    retry: Flag  # Whether the control should forget its damping and scaling.


def start_watch(y: Unknowns) -> Watch:
    no, zero, inf = jnp.array(False), jnp.int32(0), jnp.full((), jnp.inf, y.dtype)
    fine, columns = optx.RESULTS.successful, jnp.zeros_like(y)
    return Watch(no, fine, y, inf, inf, columns, zero, no, no, inf, zero)


def observe(
    watch: Watch,
    model: Model,
    curvature: AbstractCurvature,
    report: Report,
    rtol: float,
    residual_rtol: float,
) -> Verdict:
    """Apply the stopping rule to one step."""
    solve, noise = report.solve, 4 * curvature.rounding
    rtol, per_size = max(rtol, 4 * model.eps), reciprocal(model.size)
    scaled_columns = curvature.scale * curvature.columns

    # A gain that rounding in J explains comes from a null direction, and is no gain.
    length = norm(scaled_columns * solve.x) * per_size
    spurious = report.exact & solve.converged & (solve.gain <= 4 * model.eps * length)
    accepted = report.accepted & ~spurious
    size = model.size * jnp.sqrt(jnp.where(accepted, report.loss_ratio, 1))
    lowest = jnp.minimum(watch.lowest, model.size)
    gained = size < lowest * (1 - jnp.minimum(noise, 0.5))
    is_best = accepted & (size <= lowest * (1 + noise))
    lowest = jnp.minimum(lowest, size)

    # Level: the gradient is no larger than rounding explains, in any unknown's units.
    # Where J vanishes at the minimum, only its former size gives a scale.
    columns = jnp.maximum(watch.columns, curvature.columns)
    cosine = jnp.max(jnp.abs(solve.gradient) * reciprocal(scaled_columns))
    former = jnp.max(jnp.abs(solve.gradient) * reciprocal(curvature.scale * columns))
    slope = jnp.maximum(10 * jnp.sqrt(noise), rtol)
    level, faded = cosine <= slope, former <= slope

    # Blind: even the least damping holds the step back, and the gradient is real.
    undamped = report.exact & (report.factor.shift <= 2 * curvature.floor)
    held_back = report.factor.shift * (norm(solve.x) * per_size) ** 2
    blind = undamped & ((100 * held_back > solve.gain) | ~solve.converged)
    blind &= cosine > jnp.minimum(10 * noise, 1e4 * model.eps)

    # Settled: the undamped step would change no unknown, or not the residual.
    nil = model.eps * jnp.abs(watch.start)
    reach = rtol * jnp.maximum(jnp.abs(model.y), nil)
    still = jnp.all(jnp.abs(curvature.scale * solve.x) <= reach)
    settled = spurious | (
        undamped & solve.converged & (still | (solve.gain <= rtol**2))
    )
    in_view = (scaled_columns == 0) | (scaled_columns > 1e-3 / len(columns) ** 0.5)
    settled &= level | (faded & jnp.all(in_view | (jnp.abs(model.y) < nil)))

    # Exhausted: no step gains more than the rounding in the loss.
    idle_steps = jnp.where(gained, 0, watch.idle_steps + 1)
    cornered = ~gained & (watch.cornered | undamped | (report.exact & report.refused))
    exhausted = (idle_steps >= _IDLE_STEPS) & cornered & (solve.gain <= noise) & ~blind
    exhausted = report.exact & (exhausted | (idle_steps >= _HOPELESS_STEPS))
    retry = exhausted & ~level & ~watch.retried
    exhausted &= ~retry
    stationary = (settled | (exhausted & faded)) & ~blind

    # Trained: the residual is negligible, and more steps gain little.
    halved = 2**0.5 * size <= watch.milestone
    slow_steps = jnp.where(halved, 0, watch.slow_steps + 1)
    first = jnp.where(jnp.isinf(watch.first), model.size, watch.first)
    negligible = residual_rtol * _sensitivity(model, curvature, watch.start)
    patience = jnp.where(_FAR_BELOW * lowest <= negligible, _SHORT_PATIENCE, _PATIENCE)
    trained = (
        (lowest <= negligible)
        & (lowest <= residual_rtol**0.5 * first)
        & (exhausted | (slow_steps >= patience))
    )

    finite = jnp.isfinite(model.size) & jnp.all(jnp.isfinite(curvature.columns))
    success = (model.size == 0) | (finite & (stationary | trained))
    codes = optx.RESULTS
    stalled = codes.promote(lx.RESULTS.stagnation)
    result = codes.where(exhausted, stalled, codes.successful)
    result = codes.where(finite, result, codes.nonfinite)
    watch = Watch(
        success | exhausted | ~finite,
        codes.where(success, codes.successful, result),
        watch.start,
        first,
        lowest,
        columns,
        jnp.where(retry, 0, idle_steps),
        cornered & ~retry,
        retry | (watch.retried & ~gained),
        jnp.where(halved, size, watch.milestone),
        slow_steps,
    )
    return Verdict(watch, accepted, is_best, retry)


def _sensitivity(model: Model, curvature: AbstractCurvature, start: Unknowns) -> Scalar:
    """How far the residual moves if every unknown moves by as much as it has.

    Offsets must not inflate this. So each move counts from the nearer of the start
    and zero, and the mean is of square roots, which a few large terms do not sway.
    """
    moved = jnp.minimum(jnp.abs(model.y), jnp.abs(model.y - start))
    return len(start) ** 0.5 * jnp.mean(jnp.sqrt(curvature.columns * moved)) ** 2
