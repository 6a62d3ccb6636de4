"""Curved steps: geodesic acceleration, and corrections beyond it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..model import Model, Residuals, Scalar, Unknowns
from ..parts import AbstractCurvature, Count, Factor, Flag

# The fraction of the step at which the second derivative is taken by a difference.
PROBE = 0.1
_STIFFER = 100.0  # The corrections' damping over the step's, and its rise on a failure.
_HOPELESS = 1e5  # A loss ratio that corrections do not bring back.


def correction(
    model: Model,
    curvature: AbstractCurvature,
    factor: Factor,
    velocity: Unknowns,
    probed: Residuals,
) -> tuple[Unknowns, Count]:
    """Half the acceleration, given the residual at `PROBE` times the velocity."""
    change = probed - model.residual
    x, steps = curvature.estimate(factor, change, PROBE * velocity)
    # The difference magnifies rounding a hundredfold, which would swamp a short step.
    resolved = model.loss_ratio(change) > (curvature.rounding / PROBE**2) ** 2
    return jnp.where(resolved, x / PROBE**2, 0), steps


class _Path(NamedTuple):
    x: Unknowns  # The best point so far, and the loss ratio and residual there.
    ratio: Scalar
    residual: Residuals
    factor: Factor
    damping: Scalar  # What the next correction wants `factor` to have.
    stage: Count
    failures: Count
    cg_steps: Count


def follow(
    model: Model,
    curvature: AbstractCurvature,
    factor: Factor,
    velocity: Unknowns,
    goal: Scalar,
    damping: Scalar,
    corrections: int,
) -> tuple[Unknowns, Scalar, Count]:
    """Bend a step so that the residual stays near its linear prediction.

    Acceleration comes first. While the loss ratio is above `goal`, corrections
    remove what remains of the deviation. They take a multiple of `damping`, and so
    move only stiff directions, along which the old Jacobian still holds.

    Returns the step, its loss ratio and the number of CG steps. All stages share
    one loop, so that the residual function is compiled once.
    """

    def unfinished(path: _Path) -> Flag:
        open_ = (path.ratio > goal) & (path.ratio < _HOPELESS) & (path.failures < 2)
        return (path.stage < 2) | (open_ & (path.stage < 2 + corrections))

    def accelerate(path: _Path) -> tuple[_Path, Unknowns, Count]:
        bend, steps = correction(model, curvature, path.factor, velocity, path.residual)
        return path, velocity + bend, steps

    def correct(path: _Path) -> tuple[_Path, Unknowns, Count]:
        stiff = jax.lax.cond(
            path.factor.damping == path.damping,
            lambda: path.factor,
            lambda: curvature.factor(path.damping),
        )
        x, steps = curvature.estimate(stiff, path.residual - model.residual, velocity)
        return path._replace(factor=stiff), path.x + x, steps

    def advance(path: _Path) -> _Path:
        path, x, steps = jax.lax.switch(
            path.stage,
            [lambda path: (path, PROBE * velocity, jnp.int32(0)), accelerate, correct],
            path,
        )
        residual = model.evaluate(curvature.scale * x)
        ratio = model.loss_ratio(residual)
        better = (path.stage < 2) | (ratio < path.ratio)
        return _Path(
            jnp.where(better, x, path.x),
            jnp.where(better, ratio, path.ratio),
            jnp.where(better, residual, path.residual),
            path.factor,
            jnp.where(better, path.damping, _STIFFER * path.damping),
            path.stage + 1,
            path.failures + (~better).astype(jnp.int32),
            path.cg_steps + steps,
        )

    zero = jnp.int32(0)
    start = _Path(
        velocity, goal, model.residual, factor, _STIFFER * damping, zero, zero, zero
    )
    end = jax.lax.while_loop(unfinished, advance, start)
    return end.x, end.ratio, end.cg_steps
