"""What `HFNGD` asks of a policy."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from ...._operators.jacobian import rough_columns
from ...._trees import norm
from ..controls.base import Step
from ..curvature import AbstractCurvature
from ..model import Count, Model, Scalar, Unknowns

_COLUMN_PROBES = 4


class SKETCH(eqx.Enumeration):
    """Which kind of sketch a step used. `SKETCH[kind]` is its name."""

    none = "none"
    batched = "batched"
    partial = "partial"
    plain = "plain"
    dense = "dense"


class Approximation(eqx.Module):
    """What a policy knows of J before the unknowns are scaled."""

    columns: Unknowns  # The norms of J's columns.
    kind: SKETCH
    data: Any = None


class AbstractRoughCurvature(AbstractCurvature):
    """Its `columns` come from a few probes, so some are far too small."""

    def reach(self, change: Unknowns) -> Scalar:
        return jnp.maximum(super().reach(change), norm(self.model.push(change)))


class AbstractPolicy(eqx.Module):
    """Approximates the Gauss-Newton matrix. Its state is a pytree of arrays."""

    def init(self, y: Unknowns, residuals: int, memory: int) -> Any:
        return None

    def approximate(self, model: Model, key: PRNGKeyArray) -> Approximation:
        """By default the columns alone, roughly, from a few reverse passes."""
        columns = rough_columns(model.pull, model.residual, _COLUMN_PROBES, key)
        return Approximation(columns, SKETCH.none)

    @abc.abstractmethod
    def factor(
        self,
        model: Model,
        approximation: Approximation,
        scale: Unknowns,
        state: Any,
        key: PRNGKeyArray,
    ) -> tuple[AbstractCurvature, Any, Count | int]:
        """The curvature in scaled unknowns, the new state and the products spent."""

    def adapt(self, curvature: Any, state: Any, step: Step) -> Any:
        """The state for the next step, given how this one went."""
        return state
