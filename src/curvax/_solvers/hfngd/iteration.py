"""One step of HF-NGD, from the linearisation to the verdict."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from ..._trees import detached
from ..._workarounds import select
from .controls.base import AbstractStepControl
from .model import Count, Flag, Model, Scalar, Unknowns
from .policies.base import SKETCH, AbstractPolicy
from .stopping import AbstractStoppingRule
from .summary import Summary
from .verdicts import STOP, first_that_holds, is_any

# An attempt has stalled once it has met an overflowing Jacobian so often.
_MAX_RETREATS = 8
# Two attempts have reached one point if their unknowns agree to this share.
_SAME_POINT = 1e-3
# A solve that stalls has run away if an unknown has grown by this factor.
_GROWTH = 10


class Parts(NamedTuple):
    """The three parts of the solver, or their states."""

    policy: Any
    control: Any
    rule: Any


class Attempt(NamedTuple):
    """The run of steps since the last restart."""

    previous: Unknowns  # The last iterate at which J was finite, or the first.
    retreats: Count
    leads: Flag  # Whether the iterate of least loss is one of these.
    confirmed: Flag  # Whether two attempts have reached that iterate.
    number: Count  # Of the restarts before it.

    @classmethod
    def first(cls, y: Unknowns) -> "Attempt":
        yes = jnp.array(True)
        return cls(detached(y), jnp.int32(0), yes, ~yes, jnp.int32(0))


class HFNGDState(eqx.Module):
    """`best` is the flattened iterate of least loss, and `stats` the statistics."""

    best: Unknowns
    stats: dict[str, Any]
    steps: Count
    parts: Parts
    attempt: Attempt
    start: Unknowns
    lowest: Scalar  # ‖r‖ at `best`.
    top_rank: Count


def first_state(parts: Parts, y: Unknowns, residuals: int, memory: int) -> HFNGDState:
    zero, inf, start = jnp.int32(0), jnp.full((), jnp.inf, y.dtype), detached(y)
    stats = {
        "loss": inf,
        "stop": STOP.running,
        "num_products": zero,
        "num_cg_steps": zero,
        "rank": zero,
        "damping": jnp.zeros((), y.dtype),
        "sketch": SKETCH.none,
    }
    policy = parts.policy.init(start, residuals, memory)
    states = Parts(policy, parts.control.init(start), parts.rule.init(start))
    return HFNGDState(y, stats, zero, states, Attempt.first(y), start, inf, zero)


def renewed(state: HFNGDState, parts: Parts, y: Unknowns) -> HFNGDState:
    """The state without what it knows of the loss."""
    control = parts.control.renew(state.parts.control)
    return dataclasses.replace(
        state,
        best=y,
        stats=state.stats | {"stop": STOP.running},
        parts=state.parts._replace(control=control, rule=parts.rule.init(detached(y))),
        attempt=Attempt.first(y),
        lowest=jnp.full_like(state.lowest, jnp.inf),
        top_rank=jnp.zeros_like(state.top_rank),
    )


def advance(
    parts: Parts, model: Model, state: HFNGDState, key: PRNGKeyArray
) -> tuple[Unknowns, Flag, HFNGDState]:
    """The next iterate, whether it is the best, and the new state."""
    policy: AbstractPolicy = parts.policy
    control: AbstractStepControl = parts.control
    rule: AbstractStoppingRule = parts.rule
    old = state.parts

    approximation = policy.approximate(model, key)
    model._budget.check()  # A policy that holds much has added its own share.
    # With no column and no scale, an unknown is a constant to every part.
    columns = model.free(approximation.columns)
    approximation = dataclasses.replace(approximation, columns=columns)
    scale = model.free(control.scale(model, columns, old.control))
    curvature, kept, products = policy.factor(
        model, approximation, scale, old.policy, key
    )
    step, controlled = model._devices.replicate(control.step(curvature, old.control))
    key = model._devices.after((step, controlled), key)
    top_rank, steps = jnp.maximum(state.top_rank, curvature.firm_rank), state.steps + 1
    summary = Summary(curvature, step, key, top_rank, steps)
    verdict, judged = rule.judge(summary, old.rule)
    new = Parts(policy.adapt(curvature, kept, step), controlled, judged)

    cg_steps = step.direction.cg_steps + step.other_cg_steps
    stats = {
        "num_products": state.stats["num_products"] + products + cg_steps,
        "num_cg_steps": state.stats["num_cg_steps"] + cg_steps,
        "rank": curvature.rank,
        "damping": step.direction.damping,
        "sketch": approximation.kind,
    }
    state = dataclasses.replace(state, stats=stats, steps=steps, top_rank=top_rank)
    y, size, verdict, state = _move(summary, verdict, new, state)
    is_best, verdict, state = _rank(summary, size, verdict, state)
    return _restart(parts, summary, y, is_best, verdict, state)


def _move(
    summary: Summary, verdict: STOP, new: Parts, state: HFNGDState
) -> tuple[Unknowns, Scalar, STOP, HFNGDState]:
    """Take the step, or where J is not finite, go halfway back to where it was."""
    model, step, attempt = summary.model, summary.step, state.attempt
    finite = jnp.isfinite(model.size) & jnp.all(jnp.isfinite(summary.curvature.columns))
    ahead = jnp.where(step.accepted, model.moved(step.change), model.y)
    y = jnp.where(finite, ahead, (model.y + attempt.previous) / 2)
    cornered = jnp.all(model.y == attempt.previous) | (
        attempt.retreats >= _MAX_RETREATS
    )
    verdict = first_that_holds(
        (finite, verdict),
        (jnp.all(model.y == model.start) | jnp.isinf(state.lowest), STOP.nonfinite),
        (cornered, STOP.stalled),
    )
    attempt = attempt._replace(
        previous=jnp.where(finite, model.y, attempt.previous),
        retreats=attempt.retreats + (~finite).astype(jnp.int32),
    )
    state = dataclasses.replace(
        state, parts=select(finite, new, state.parts), attempt=attempt
    )
    return y, jnp.where(finite, summary.size, jnp.nan), verdict, state


def _rank(
    summary: Summary, size: Scalar, verdict: STOP, state: HFNGDState
) -> tuple[Flag, STOP, HFNGDState]:
    """Whether the new iterate is the best. A success at a clearly worse one is none."""
    model, noise, attempt = summary.model, summary.curvature.noise, state.attempt
    first = jnp.fmin(model.size, jnp.inf)
    lowest = jnp.where(jnp.isinf(state.lowest), first, state.lowest)
    margin = jnp.sqrt(jnp.minimum(noise, 0.25))
    # Among equal minima, that of the earliest attempt is kept.
    overtakes = ~attempt.leads & (size < lowest * (1 - margin))
    is_best = overtakes | (attempt.leads & (size <= lowest * (1 + noise)))

    # A control may go uphill, and come to rest there.
    rests = is_any(verdict, STOP.relative_offset, STOP.small_step, STOP.noise_floor)
    ended = jnp.where(attempt.leads, rests & (noise < 0.01), verdict != STOP.running)
    worse = ended & (size > lowest * (1 + margin))

    # A singular minimum is a set of points, and any other is one.
    near = jnp.abs(model.y - state.best) <= _SAME_POINT * model.typical
    # A bound can switch unknowns off, as a height of zero does to a peak's place.
    same = jnp.all(near | summary.curvature.switched_off)
    same |= verdict == STOP.singular_minimum
    repeated = ~attempt.leads & same & (size <= lowest * (1 + margin))
    attempt = attempt._replace(
        leads=(attempt.leads & ~worse) | overtakes,
        confirmed=(attempt.confirmed | repeated) & ~overtakes,
    )
    lowest = jnp.where(is_best, jnp.minimum(lowest, size), lowest)
    state = dataclasses.replace(state, lowest=lowest, attempt=attempt)
    return is_best, STOP.where(worse, STOP.stalled, verdict), state


def _restart(
    parts: Parts,
    summary: Summary,
    y: Unknowns,
    is_best: Flag,
    verdict: STOP,
    state: HFNGDState,
) -> tuple[Unknowns, Flag, HFNGDState]:
    """Go on from where the control asks. A verdict stands only at the best iterate."""
    model, states, attempt = summary.model, state.parts, state.attempt
    best = jnp.where(is_best, y, state.best)
    asked, elsewhere, fresh = parts.control.restart(
        model, verdict, best, states.control, summary.key
    )
    elsewhere = elsewhere if model.box is None else model.box.fold(elsewhere)
    asked &= jnp.isfinite(state.lowest)
    restarts = asked | ((verdict != STOP.running) & ~state.attempt.leads)
    # The end of a valley looks level or singular too, but no two attempts agree on it.
    grown = model.has_grown(_GROWTH)
    lone = (verdict == STOP.level_gradient) & (grown | (attempt.number > 0))
    lone |= (verdict == STOP.singular_minimum) & (attempt.number > 1)
    lone &= ~attempt.confirmed
    stalled = lone | (verdict == STOP.stalled)
    verdict = STOP.where(
        stalled, STOP.where(grown, STOP.runaway, STOP.stalled), verdict
    )
    start = jnp.where(asked, elsewhere, best)
    afresh = (
        start,
        Parts(states.policy, fresh, parts.rule.init(start)),
        Attempt(
            start,
            jnp.int32(0),
            jnp.all(start == best),
            attempt.confirmed,
            attempt.number + 1,
        ),
        STOP.running,
    )
    y, states, attempt, verdict = select(
        restarts, afresh, (y, states, state.attempt, verdict)
    )
    stats = state.stats | {"loss": state.lowest**2 / 2, "stop": verdict}
    state = dataclasses.replace(
        state, best=best, stats=stats, parts=states, attempt=attempt
    )
    return y, is_best & ~restarts, state
