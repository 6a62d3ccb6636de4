"""Curved steps, along which the residual stays near its linear prediction."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ...._workarounds import select
from ..curvature import AbstractCurvature, AbstractDampedSystem
from ..model import Count, Flag, Model, Residuals, Scalar, Unknowns

# The fraction of the step at which the second derivative is taken by a difference.
_PROBE = 0.1
# Corrections aim for this share of the gain that an exact solve predicts.
AIM = 0.8
# Another correction follows one that took the loss below this share of what it was.
_PROGRESS = 0.8


class Trial(NamedTuple):
    """The best point so far on the way that `velocity` leads."""

    velocity: Unknowns
    change: Unknowns
    residual: Residuals
    loss_ratio: Scalar
    evaluations: Count
    cg_steps: Count


def accelerate(
    curvature: AbstractCurvature, system: AbstractDampedSystem, velocity: Unknowns
) -> Trial:
    """The step v + a/2, with Transtrum and Sethna's geodesic acceleration a.

    It is left for `correct` to evaluate.
    """
    model = curvature.model
    velocity = model.bent(velocity, 0)
    moved = model.evaluate(_PROBE * velocity) - model.residual
    bend = system.estimate(moved, minus=_PROBE * velocity)
    # The difference magnifies rounding a hundredfold, which would swamp a short step.
    resolved = model.loss_ratio(moved) > (curvature.rounding / _PROBE**2) ** 2
    change = model.bent(velocity, jnp.where(resolved, bend.change / _PROBE**2, 0))
    unknown = jnp.full_like(model.size, jnp.inf)
    return Trial(velocity, change, model.residual, unknown, jnp.int32(0), bend.cg_steps)


def correct(
    model: Model,
    system: AbstractDampedSystem,
    trial: Trial,
    wanted: Callable[[Trial], Flag],
) -> Trial:
    """Evaluate a new trial, then apply the chord method to r(y + δ) = r + Jv.

    The damping bounds the sum of the corrections, and not each alone, so that they have
    a fixed point. They go on while they are `wanted` and lower the loss well.
    """

    def corrected(old: Trial) -> Trial:
        made = old.change - trial.change
        pull = system.estimate(old.residual - model.residual, minus=old.velocity + made)
        steps = old.cg_steps + pull.cg_steps
        return old._replace(
            change=model.bent(trial.change, pull.change), cg_steps=steps
        )

    def improve(carry: tuple[Trial, Flag]) -> tuple[Trial, Flag]:
        old, is_new = carry[0], carry[0].evaluations == 0
        new = jax.lax.cond(is_new, lambda: old, lambda: corrected(old))
        residual = model.evaluate(new.change)
        new = new._replace(residual=residual, loss_ratio=model.loss_ratio(residual))
        better = is_new | (new.loss_ratio < old.loss_ratio)
        tally = {"evaluations": old.evaluations + 1, "cg_steps": new.cg_steps}
        worthwhile = is_new | (new.loss_ratio < _PROGRESS * old.loss_ratio)
        return select(better, new, old)._replace(**tally), worthwhile

    def goes_on(carry: tuple[Trial, Flag]) -> Flag:
        trial, improved = carry
        return (trial.evaluations == 0) | (improved & wanted(trial))

    return jax.lax.while_loop(goes_on, improve, (trial, jnp.array(True)))[0]
