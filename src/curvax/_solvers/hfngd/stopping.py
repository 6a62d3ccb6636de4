"""When HFNGD stops, and whether that is a success."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx

from .fusion import Packed, sums
from .model import Model, Scalar, Unknowns
from .parts import AbstractCurvature, Count, Flag, Report

# Steps with no measurable gain before the search counts as exhausted.
_IDLE_STEPS = 8
# Steps with no measurable gain after which even an unexhausted search is given up.
_HOPELESS_STEPS = 64
# Steps in which the loss must halve for training to go on below the residual tolerance.
_PATIENCE = 20
# The same once the residual is this many times below it.
_SHORT_PATIENCE, _FAR_BELOW = 10, 10
# A *fall* takes the loss to this share of what it was after the last fall.
_FALL = 0.95
# The factor by which an unknown that runs off grows between two falls.
_GROWTH = 10


class _Search(NamedTuple):
    """What has happened since the last measurable gain."""

    idle_steps: Count
    cornered: Flag  # Whether less damping has failed.
    roamed: Flag  # Whether a long step has been tried.
    pinned: Flag  # Whether a short step has failed, or the undamped one is futile.
    retried: Flag  # Whether the control has started afresh.

    @property
    def is_fresh(self) -> Flag:
        """Whether the control is to start afresh now."""
        return self.retried & (self.idle_steps == 0)

    @property
    def on_plateau(self) -> Flag:
        """Whether long steps gain nothing, and nothing shows the loss curving up."""
        return self.roamed & ~self.pinned


class _Tallies(NamedTuple):
    search: _Search
    slow_steps: Count  # Since the loss last halved.
    done: Flag
    result: optx.RESULTS


class _Sizes(NamedTuple):
    first: Scalar  # The norm of the residual at the start, and its least.
    lowest: Scalar
    milestone: Scalar  # The same where the loss last halved, and at its last fall.
    fallen: Scalar
    extent: Unknowns  # The largest that each unknown has been at a fall.
    fallen_columns: Unknowns  # The norms of J's columns at the last fall.
    columns: Unknowns  # The largest norm that each column of J has had.


class Watch(NamedTuple):
    """What the stopping rule remembers."""

    start: Unknowns
    tallies: Packed[_Tallies]
    sizes: Packed[_Sizes]

    def outcome(self) -> tuple[Flag, optx.RESULTS]:
        """Whether to stop, and with which result."""
        tallies = self.tallies.unpack()
        return tallies.done, tallies.result


class Verdict(NamedTuple):
    watch: Watch
    lowest: Scalar  # The least norm of the residual.
    accepted: Flag
    is_best: Flag  # Whether the next iterate has the least loss so far.
    retry: Flag  # Whether the control should forget its damping and scaling.


def start_watch(y: Unknowns) -> Watch:
    no, zero, inf = jnp.array(False), jnp.int32(0), jnp.full((), jnp.inf, y.dtype)
    tallies = _Tallies(_Search(zero, no, no, no, no), zero, no, optx.RESULTS.successful)
    sizes = _Sizes(inf, inf, inf, inf, *[jnp.zeros_like(y)] * 3)
    return Watch(y, Packed(tallies), Packed(sizes))


class _Survey(NamedTuple):
    """Two squared lengths of the step, and flags for whether any unknown is..."""

    length: Scalar  # With every column of J scaled to unit norm, over ‖r‖.
    scaled_length: Scalar  # In the control's scaling.
    sloped: Flag  # ...on a gradient that rounding could not explain at all.
    steep: Flag  # ...on a gradient from which a step could gain measurably.
    formerly_steep: Flag  # The same, judged by the largest that its column has been.
    far: Flag  # ...stepping so far that, alone, it moves the residual by its norm.
    formerly_far: Flag
    moving: Flag  # ...to change by more than `rtol`.
    dim: Flag  # ...so scaled that it takes next to no step.
    hidden: Flag  # ...both dim and sloped.
    grown: Flag  # ...important to the residual, and far beyond its earlier extent.
    changed: Flag  # ...on a column far from its size at the last fall.
    lost: Flag  # ...so far from its start that it has ceased to matter.
    nonfinite: Flag  # ...on a column of J that is not finite.


def _survey(
    start: Unknowns,
    sizes: _Sizes,
    curvature: AbstractCurvature,
    report: Report,
    rtol: Scalar,
) -> _Survey:
    model = curvature.model
    scale, columns, noise = curvature.scale, curvature.columns, curvature.noise
    former, scaled = jnp.maximum(sizes.columns, columns), scale * columns
    x, gradient = report.solve.x / model.unit, jnp.abs(report.solve.gradient)
    y, start, then = jnp.abs(model.y), jnp.abs(start), sizes.fallen_columns
    nil = model.eps * start
    slope = jnp.maximum(10 * jnp.sqrt(noise), rtol)
    sloped = gradient > jnp.minimum(10 * noise, 1e4 * model.eps) * scaled
    dim = (scaled > 0) & (scaled <= 1e-3 / len(y) ** 0.5) & (y >= nil)
    # A network may lose a unit and be none the worse, so it takes more to count.
    fit = model.eps ** (1 / 3), model.eps ** (2 / 3), _GROWTH
    much, nothing, growth = fit if model.shape.is_fit else (1, model.eps, _GROWTH**2)
    mattered = (former * y > much * model.size) & (columns * y <= nothing * model.size)
    terms = _Survey(
        length=(scaled * x) ** 2,
        scaled_length=x**2,
        sloped=sloped,
        steep=~(gradient <= slope * scaled),
        formerly_steep=~(gradient <= slope * scale * former),
        far=columns * jnp.abs(report.step) > model.size,
        formerly_far=former * jnp.abs(report.step) > model.size,
        moving=~(jnp.abs(scale * report.solve.x) <= rtol * jnp.maximum(y, nil)),
        dim=dim,
        hidden=dim & sloped,
        grown=(columns * y > model.size) & (y > _GROWTH * sizes.extent),
        changed=jnp.maximum(columns, then) > _GROWTH * jnp.minimum(columns, then),
        lost=mattered & (y > growth * start) & (start > 0),
        nonfinite=~jnp.isfinite(columns),
    )
    totals = zip(sums(*terms), terms, strict=True)
    return _Survey(*(total.astype(term.dtype) for total, term in totals))


class _Step:
    """The facts about one step that the rules share. None depends on any units."""

    def __init__(
        self,
        start: Unknowns,
        sizes: _Sizes,
        model: Model,
        curvature: AbstractCurvature,
        report: Report,
        rtol: float,
    ):
        self.model, self.curvature, self.report = model, curvature, report
        self.rtol = jnp.maximum(jnp.asarray(rtol, model.y.dtype), 4 * model.eps)
        self.noise = curvature.noise
        self.survey = survey = _survey(start, sizes, curvature, report, self.rtol)
        solve = report.solve
        self.futile = solve.gain <= self.noise  # It promises no measurable gain.

        # A gain that rounding in J explains comes from a null direction: it is none.
        self.spurious = report.exact & solve.converged
        self.spurious &= solve.gain**2 <= (4 * model.eps) ** 2 * survey.length
        self.accepted = report.accepted & ~self.spurious
        ratio = jnp.where(self.accepted, report.loss_ratio, 1)
        self.size = model.size * jnp.sqrt(ratio)
        lowest = jnp.minimum(sizes.lowest, model.size)
        self.gained = self.size < lowest * (1 - jnp.minimum(self.noise, 0.5))
        self.is_best = self.size <= lowest * (1 + self.noise)
        self.lowest = jnp.minimum(lowest, self.size)

        # Where J vanishes at the minimum, only its former size gives a scale.
        self.level, self.faded = ~survey.steep, ~survey.formerly_steep
        self.long = jnp.where(self.level, survey.far, survey.formerly_far)
        self.refused = report.exact & report.refused

        # Free: the damping is at its least, and does not hold the step back.
        least = report.undamped | (report.factor.shift <= 2 * curvature.floor)
        self.undamped = report.exact & least
        held_back = 100 * report.factor.shift * survey.scaled_length > solve.gain
        self.free = self.undamped & solve.converged & ~held_back
        # Blind: even the least damping holds it back, and the gradient is real.
        unseen = (~self.free & survey.sloped) | (survey.hidden & survey.steep)
        self.blind = self.undamped & unseen


def observe(
    watch: Watch,
    model: Model,
    curvature: AbstractCurvature,
    report: Report,
    rtol: float,
    residual_rtol: float,
) -> Verdict:
    """Apply the stopping rule to one step."""
    tallies, sizes = watch.tallies.unpack(), watch.sizes.unpack()
    step = _Step(watch.start, sizes, model, curvature, report, rtol)
    halved = 2**0.5 * step.size <= sizes.milestone
    slow_steps = jnp.where(halved, 0, tallies.slow_steps + 1)
    fell = model.size < _FALL**0.5 * sizes.fallen
    sizes = _Sizes(
        jnp.where(jnp.isinf(sizes.first), model.size, sizes.first),
        step.lowest,
        jnp.where(halved, step.size, sizes.milestone),
        jnp.where(fell, model.size, sizes.fallen),
        jnp.maximum(sizes.extent, jnp.where(fell, jnp.abs(model.y), 0)),
        jnp.where(fell, curvature.columns, sizes.fallen_columns),
        jnp.maximum(sizes.columns, curvature.columns),
    )

    search, exhausted = _exhausted(tallies.search, step)
    stationary = _settled(step) | (exhausted & step.faded & ~search.on_plateau)
    stationary &= ~step.blind & ~_ran_off(step, fell)
    trained = _trained(step, watch.start, sizes, slow_steps, exhausted, residual_rtol)

    finite = jnp.isfinite(model.size) & ~step.survey.nonfinite
    success = (model.size == 0) | (finite & (stationary | trained))
    codes = optx.RESULTS
    stalled = codes.promote(lx.RESULTS.stagnation)
    result = codes.where(exhausted, stalled, codes.successful)
    result = codes.where(finite, result, codes.nonfinite)
    result = codes.where(success, codes.successful, result)
    done = success | exhausted | ~finite
    # Without the barrier, each reader of a tally would apply the whole rule again.
    packed = Packed(_Tallies(search, slow_steps, done, result))
    packed = jax.lax.optimization_barrier(packed)
    watch = Watch(watch.start, packed, Packed(sizes))
    retry = packed.unpack().search.is_fresh
    return Verdict(watch, step.lowest, step.accepted, step.is_best, retry)


def _settled(step: _Step) -> Flag:
    """Whether the undamped step would change no unknown, or not the residual."""
    solve = step.report.solve
    small = ~step.survey.moving | (solve.gain <= step.rtol**2)
    still = step.spurious | (step.undamped & solve.converged & small)
    return still & step.faded & ~step.survey.hidden


def _exhausted(search: _Search, step: _Step) -> tuple[_Search, Flag]:
    """Whether no step gains more than the rounding in the loss, or a retry is due."""
    idle, flat = ~step.gained, step.futile & ~step.blind
    pins = (step.refused & ~step.long) | (step.undamped & flat & step.level)
    search = _Search(
        jnp.where(idle, search.idle_steps + 1, 0),
        idle & (search.cornered | step.undamped | step.refused),
        idle & (search.roamed | step.long),
        idle & (search.pinned | pins | (step.noise >= 1)),
        idle & search.retried,
    )
    exhausted = (search.idle_steps >= _IDLE_STEPS) & search.cornered & flat
    exhausted = step.report.exact & (exhausted | (search.idle_steps >= _HOPELESS_STEPS))
    doubtful = ~step.level | step.survey.hidden | search.on_plateau
    retry = exhausted & doubtful & ~search.retried
    search = search._replace(
        idle_steps=jnp.where(retry, 0, search.idle_steps),
        cornered=search.cornered & ~retry,
        retried=search.retried | retry,
    )
    return search, exhausted & ~retry


def _ran_off(step: _Step, fell: Flag) -> Flag:
    """Whether the fit has gone towards infinity, where rounding hides the slope.

    Unknowns that grow on a flat loss are in an endless valley if J changes as they
    do, unless a free step shows its bottom. A linear fit is merely ill-conditioned.
    """
    bottom = step.free & step.futile & ~step.survey.dim
    valley = ~fell & step.survey.grown & step.survey.changed & ~bottom
    return valley | (step.survey.lost & (step.noise < 1))


def _trained(
    step: _Step,
    start: Unknowns,
    sizes: _Sizes,
    slow_steps: Count,
    exhausted: Flag,
    residual_rtol: float,
) -> Flag:
    """Whether the residual is negligible, and more steps gain little."""
    if isinstance(residual_rtol, float | int) and residual_rtol == 0:
        return jnp.array(False)
    negligible = residual_rtol * _sensitivity(step, start, sizes)
    far_below = _FAR_BELOW * step.lowest <= negligible
    slow = slow_steps >= jnp.where(far_below, _SHORT_PATIENCE, _PATIENCE)
    fallen = step.lowest <= residual_rtol**0.5 * sizes.first
    return (step.lowest <= negligible) & fallen & (exhausted | slow)


def _sensitivity(step: _Step, start: Unknowns, sizes: _Sizes) -> Scalar:
    """How far the residual moves if every unknown moves by as much as it has.

    Offsets must not inflate this. So each move counts from the nearer of the start
    and zero, and the mean is of square roots, which a few large terms do not sway.
    Nor must unknowns that run off, so little growth counts since the last fall.
    """
    y = step.model.y
    moved = jnp.minimum(jnp.minimum(jnp.abs(y), jnp.abs(y - start)), 2 * sizes.extent)
    columns = jnp.minimum(step.curvature.columns, 2 * sizes.fallen_columns)
    return len(y) ** 0.5 * jnp.mean(jnp.sqrt(columns * moved)) ** 2
