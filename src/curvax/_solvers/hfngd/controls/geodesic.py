"""Curved steps: geodesic acceleration, and corrections beyond it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..fusion import Packed
from ..model import Model, Residuals, Scalar, Unknowns
from ..parts import AbstractCurvature, Count, Factor, Flag, Report, Solve

# The fraction of the step at which the second derivative is taken by a difference.
PROBE = 0.1
_STIFFER = 100.0  # The corrections' damping over the step's, and its rise on a failure.
_HOPELESS = 1e5  # A loss ratio that corrections do not bring back.


def bend(
    model: Model, curvature: AbstractCurvature, change: Residuals, x: Unknowns
) -> Unknowns:
    """Half the acceleration.

    `change` is the residual's over `PROBE` times the velocity, and `x` the solution
    for the part of it that is not linear.
    """
    # The difference magnifies rounding a hundredfold, which would swamp a short step.
    resolved = model.loss_ratio(change) > (curvature.rounding / PROBE**2) ** 2
    return jnp.where(resolved, x / PROBE**2, 0)


class _Tally(NamedTuple):
    stage: Count  # The velocity is found in stage 0, and the acceleration in stage 1.
    failures: Count
    cg_steps: Count


class _Path(NamedTuple):
    x: Unknowns  # The best point so far, and the residual and loss ratio there.
    residual: Residuals
    ratio: Scalar
    velocity: Unknowns
    tally: Packed[_Tally]


class _Leg(NamedTuple):
    """A part of the path that shares one factor."""

    path: _Path
    damping: Scalar  # For the next leg.
    factor: Factor  # Of the first leg, without its data.
    solve: Solve


def follow(
    model: Model,
    curvature: AbstractCurvature,
    blank: Report,
    damping: Scalar,
    exact: Flag,
    gain: float,
    corrections: int,
) -> Report:
    """A step that is bent so that the residual stays near its linear prediction.

    The velocity is an `exact` solve, or else an estimate. Acceleration comes first.
    While the loss has not fallen by `gain`, or by most of what an exact solve
    predicts, corrections remove what remains of the deviation. They take a higher
    damping, and so move only stiff directions, along which the old Jacobian holds.

    All stages share one loop, so that the residual, the factorisation and the
    estimate are each compiled once.
    """

    def unfinished(path: _Path, solve: Solve) -> Flag:
        stage, failures, _ = path.tally.unpack()
        goal = 1 - jnp.where(exact, 0.8 * solve.gain, gain)
        open_ = (path.ratio > goal) & (path.ratio < _HOPELESS) & (failures < 2)
        return (stage < 2) | (open_ & (stage < 2 + corrections))

    def advance(factor: Factor, path: _Path) -> _Path:
        stage, failures, cg_steps = path.tally.unpack()
        starts, accelerates = stage == 0, stage == 1
        # At the start of an exact step both sides are zero, and the velocity stays.
        change = path.residual - jnp.where(starts & ~exact, 0, model.residual)
        linear = jnp.where(stage < 2, path.x, path.velocity)
        x, steps = curvature.estimate(factor, change, linear)
        velocity = jnp.where(starts, path.velocity + x, path.velocity)
        x = jnp.where(
            accelerates, velocity + bend(model, curvature, change, x), path.x + x
        )
        x = jnp.where(starts, PROBE * velocity, x)
        residual = model.evaluate(curvature.scale * x)
        ratio = model.loss_ratio(residual)
        better = (stage < 2) | (ratio < path.ratio)
        failures += (~better).astype(jnp.int32)
        return _Path(
            jnp.where(better, x, path.x),
            jnp.where(better, residual, path.residual),
            jnp.where(better, ratio, path.ratio),
            velocity,
            Packed(_Tally(stage + 1, failures, cg_steps + steps)),
        )

    def walk(leg: _Leg) -> _Leg:
        factor, before = curvature.factor(leg.damping), leg.path.tally.unpack()
        starts = before.stage == 0
        solve = jax.lax.cond(
            starts & exact,
            lambda: curvature.solve(factor, model.residual),
            lambda: leg.solve,
        )

        def goes_on(path: _Path) -> Flag:
            stage, failures, _ = path.tally.unpack()
            same = (failures == before.failures) & ~(starts & (stage == 2))
            return same & unfinished(path, solve)

        path = leg.path._replace(velocity=solve.x)
        path = jax.lax.while_loop(goes_on, functools.partial(advance, factor), path)
        felt = jnp.where(exact, factor.effective_damping, factor.shift)
        first = jax.lax.cond(
            starts, lambda: factor._replace(data=None), lambda: leg.factor
        )
        damping = _STIFFER * jnp.where(starts, felt, leg.damping)
        return _Leg(path, damping, first, solve._replace(x=path.velocity))

    zero, none = blank.step, blank.cg_steps
    tally = Packed(_Tally(none, none, none))
    path = _Path(zero, model.residual, blank.loss_ratio, zero, tally)
    path, _, factor, solve = jax.lax.while_loop(
        lambda leg: unfinished(leg.path, leg.solve),
        walk,
        _Leg(path, damping, blank.factor, blank.solve),
    )
    steps = solve.steps + path.tally.unpack().cg_steps
    return blank._replace(
        step=curvature.scale * path.x,
        loss_ratio=path.ratio,
        factor=factor,
        solve=solve,
        exact=exact,
        cg_steps=steps,
        products=steps,
    )
