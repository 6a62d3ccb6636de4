"""A control for noisy data: the broad features first, and the detail last."""

import jax.numpy as jnp

from ...._trees import norm, reciprocal
from ...damping import next_damping
from ..curvature import AbstractCurvature
from ..model import Model, Scalar, Unknowns
from .base import AbstractStepControl, Step
from .geodesic import accelerate

_FIRST_DAMPING = 0.1
# The most that the damping falls after a step, and how it grows after one that fails.
_RELIEF, _GROWTH = 3, 4


class GradualControl(AbstractStepControl):
    """Levenberg's method with geodesic acceleration, from a heavy damping.

    The damping falls by at most a factor of three in a step. So the iterates pass from
    a smooth fit to a detailed one, as ridge regression does while its penalty falls,
    and a validation set can choose among them. `train` takes it for a network that has
    `validation` and no `resample`.
    """

    def init(self, y: Unknowns) -> Scalar:
        return jnp.asarray(_FIRST_DAMPING, y.dtype)

    def scale(self, model: Model, columns: Unknowns, state: Scalar) -> Unknowns:
        # G gets unit trace, which makes the damping a pure number.
        return jnp.full_like(columns, reciprocal(norm(columns)))

    def step(self, curvature: AbstractCurvature, state: Scalar) -> tuple[Step, Scalar]:
        model, system, noise = curvature.model, curvature.damped(state), curvature.noise
        direction = system.solve(model.residual)
        trial = accelerate(curvature, system, direction.change)
        ratio = model.loss_ratio(model.evaluate(trial.change))
        accepted = ratio < 1 + noise
        eased = next_damping(state, 1 - ratio, direction.gain, noise)
        damping = jnp.where(
            accepted, jnp.maximum(eased, state / _RELIEF), _GROWTH * state
        )
        step = Step(trial.change, ratio, accepted, direction, trial.cg_steps)
        return step, jnp.clip(damping, curvature.floor, model.eps**-2)
