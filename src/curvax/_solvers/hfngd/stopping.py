"""When HFNGD stops, and whether that is a success."""

from typing import NamedTuple

import jax.numpy as jnp
import optimistix as optx

from ..._trees import norm, reciprocal
from .model import Model, Scalar, Unknowns
from .parts import AbstractCurvature, Count, Flag, Report

# Steps with no measurable gain before the search counts as exhausted.
_IDLE_STEPS = 8
# Steps in which the loss must halve for training to go on below the residual tolerance.
_PATIENCE = 20
# Steps with no measurable gain after which even an unexhausted search is given up.
_HOPELESS_STEPS = 64


class Watch(NamedTuple):
    """What the stopping rule remembers."""

    done: Flag
    result: optx.RESULTS
    start: Unknowns  # The magnitudes of the first iterate.
    columns: Unknowns  # The largest norm that each column of J has had.
    lowest: Scalar  # The least norm of the residual.
    idle_steps: Count
    cornered: Flag  # Whether less damping has failed since the last gain.
    milestone: Scalar  # The norm at which the loss last halved.
    slow_steps: Count


def start_watch(y: Unknowns) -> Watch:
    no, zero, inf = jnp.array(False), jnp.int32(0), jnp.full((), jnp.inf, y.dtype)
    fine = optx.RESULTS.successful
    return Watch(no, fine, jnp.abs(y), jnp.zeros_like(y), inf, zero, no, inf, zero)


def observe(
    watch: Watch,
    model: Model,
    curvature: AbstractCurvature,
    report: Report,
    rtol: float,
    residual_rtol: float,
) -> tuple[Watch, Flag]:
    """Apply the rule. Also say whether the step's iterate is the best so far."""
    solve, rounding = report.solve, curvature.rounding
    noise, rtol = 4 * rounding, jnp.maximum(rtol, 4 * model.eps).astype(model.y.dtype)
    size = model.size * jnp.sqrt(jnp.where(report.accepted, report.loss_ratio, 1))
    lowest = jnp.minimum(watch.lowest, model.size)
    gained = size < lowest * (1 - jnp.minimum(noise, 0.5))
    is_best = report.accepted & (size <= lowest * (1 + noise))

    # Level: the gradient is no larger than rounding explains, in any unknown's units.
    columns = jnp.maximum(watch.columns, curvature.columns)
    cosines = jnp.abs(solve.gradient) * reciprocal(curvature.scale * columns)
    level = jnp.max(cosines) <= jnp.maximum(10 * jnp.sqrt(noise), rtol)

    # Settled: the undamped step would change no unknown, or not the residual.
    undamped = report.exact & (report.factor.shift <= 2 * curvature.floor)
    reach = rtol * jnp.maximum(jnp.abs(model.y), model.eps * watch.start)
    still = jnp.all(jnp.abs(curvature.scale * solve.x) <= reach)
    settled = undamped & solve.converged & (still | (solve.gain <= rtol**2))

    # Exhausted: no step gains more than the rounding in the loss.
    idle_steps = jnp.where(gained, 0, watch.idle_steps + 1)
    cornered = ~gained & (watch.cornered | undamped | (report.exact & report.refused))
    exhausted = (idle_steps >= _IDLE_STEPS) & cornered & (solve.gain <= noise)
    exhausted = report.exact & (exhausted | (idle_steps >= _HOPELESS_STEPS))
    stationary = level & (settled | exhausted)

    # Trained: the residual is negligible, and more steps gain little.
    halved = 2**0.5 * size <= watch.milestone
    slow_steps = jnp.where(halved, 0, watch.slow_steps + 1)
    lowest = jnp.minimum(lowest, size)
    negligible = lowest <= residual_rtol * norm(curvature.columns * model.y)
    trained = negligible & (exhausted | (slow_steps >= _PATIENCE))

    finite = jnp.isfinite(model.size) & jnp.all(jnp.isfinite(curvature.columns))
    success = (model.size == 0) | (finite & (stationary | trained))
    codes = optx.RESULTS
    result = codes.where(exhausted, codes.stagnation, codes.successful)
    result = codes.where(finite, result, codes.nonfinite)
    watch = Watch(
        success | exhausted | ~finite,
        codes.where(success, codes.successful, result),
        watch.start,
        columns,
        lowest,
        idle_steps,
        cornered,
        jnp.where(halved, size, watch.milestone),
        slow_steps,
    )
    return watch, is_best
