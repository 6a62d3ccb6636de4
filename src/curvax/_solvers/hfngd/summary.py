"""What a stopping rule may know of a step."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from .controls.base import Step
from .curvature import AbstractCurvature
from .model import Count, Model, Scalar


class Summary(eqx.Module):
    """One step, as a stopping rule sees it.

    **Attributes:**

    - `curvature`: the curvature at the iterate that the step started from.
    - `step`: what the control did.
    - `key`: a random key of this step's own.
    - `steps`: how many have been taken, this one included.
    - `top_rank`: the largest `firm_rank` that any step has had.
    """

    curvature: AbstractCurvature
    step: Step
    key: PRNGKeyArray
    top_rank: Count
    steps: Count

    @property
    def model(self) -> Model:
        return self.curvature.model

    @property
    def size(self) -> Scalar:
        """‖r‖ after the step."""
        ratio = jnp.where(self.step.accepted, self.step.loss_ratio, 1)
        return self.model.size * jnp.sqrt(ratio)

    @property
    def loss(self) -> Scalar:
        """½‖r‖² after the step."""
        return self.size**2 / 2
