"""What `HFNGD` asks of a step control."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from ..curvature import AbstractCurvature, Direction
from ..model import Count, Flag, Model, Scalar, Unknowns
from ..verdicts import STOP


class Step(eqx.Module):
    """What a control tried last, or best.

    **Arguments:**

    - `change`: the change in the unknowns.
    - `loss_ratio`: the loss there, over the loss at the iterate.
    - `accepted`: whether the solver is to move there.
    - `direction`: the solve that `change` came from.
    - `other_cg_steps`: those of any other solves, for the statistics.
    """

    change: Unknowns
    loss_ratio: Scalar
    accepted: Flag
    direction: Direction
    other_cg_steps: Count | int = 0


class AbstractStepControl(eqx.Module):
    """Chooses the damping and the length of a step. Its state is a pytree of arrays."""

    def init(self, y: Unknowns) -> Any:
        """The state at the flattened start."""
        return None

    def renew(self, state: Any) -> Any:
        """The state for new points, without any loss that it saw on the old ones."""
        return state

    def scale(self, model: Model, columns: Unknowns, state: Any) -> Unknowns:
        """D, given the norms of J's columns. The default leaves the units alone."""
        return jnp.ones_like(columns)

    @abc.abstractmethod
    def step(self, curvature: AbstractCurvature, state: Any) -> tuple[Step, Any]:
        """Try one or more steps, and return the one to report and the new state."""

    def restart(
        self, model: Model, verdict: STOP, best: Unknowns, state: Any, key: PRNGKeyArray
    ) -> tuple[ArrayLike, Unknowns, Any]:
        """Whether to go on from another point in spite of `verdict`, and with what.

        It is asked after every step. `best` is the iterate of least loss.
        """
        return False, best, state
