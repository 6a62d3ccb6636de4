"""Policies that make a preconditioner at each damping: yours, and two baselines."""

import abc
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import lineax as lx
from jaxtyping import PRNGKeyArray

from ...._checks import check_real_operator, check_shapes
from ...._operators.gauss_newton import GaussNewtonLinearOperator
from ...._rows.cost import CHUNK_ENTRIES
from ...._trees import flat_mv
from ...._workarounds import chunk_entries
from ..curvature import AbstractCurvature, PreconditionedSystem
from ..model import Model, Scalar, Unknowns
from .base import SKETCH, AbstractPolicy, AbstractRoughCurvature, Approximation

Preconditioner = Callable[[GaussNewtonLinearOperator], lx.AbstractLinearOperator]


class _AbstractFunctionPolicy(AbstractPolicy):
    @abc.abstractmethod
    def _inverse(
        self, curvature: AbstractCurvature, damping: Scalar
    ) -> Callable[[Unknowns], Unknowns]:
        """The product with about (G + μI)⁻¹."""

    def factor(
        self,
        model: Model,
        approximation: Approximation,
        scale: Unknowns,
        state: Any,
        key: PRNGKeyArray,
    ) -> tuple[AbstractCurvature, Any, int]:
        rank = jnp.int32(0)
        return _Unfactored(model, approximation.columns, scale, rank, self), state, 0


class _Unfactored(AbstractRoughCurvature):
    policy: _AbstractFunctionPolicy

    def damped(self, damping: Scalar) -> PreconditionedSystem:
        shift = jnp.maximum(damping, self.least_shift)
        inverse = self.policy._inverse(self, shift)
        return PreconditionedSystem(damping, shift, 0 * shift, self, inverse)


class FunctionPolicy(_AbstractFunctionPolicy):
    """What `HFNGD(preconditioner=...)` runs."""

    preconditioner: Preconditioner

    def _inverse(
        self, curvature: AbstractCurvature, damping: Scalar
    ) -> Callable[[Unknowns], Unknowns]:
        operator, name = curvature.operator, "preconditioner(operator)"
        inverse = self.preconditioner(operator.with_damping(damping))
        check_real_operator(inverse, name)
        for side in inverse.in_structure(), inverse.out_structure():
            check_shapes(side, operator.in_structure(), f"a vector of `{name}`")
        return flat_mv(inverse)


class IdentityPolicy(_AbstractFunctionPolicy):
    """Plain conjugate gradients, in O(n) memory."""

    def _inverse(
        self, curvature: AbstractCurvature, damping: Scalar
    ) -> Callable[[Unknowns], Unknowns]:
        return lambda v: v


class DiagonalPolicy(_AbstractFunctionPolicy):
    """Jacobi's preconditioner: the exact diagonal of G, afresh at every step."""

    def approximate(self, model: Model, key: PRNGKeyArray) -> Approximation:
        entries = 2 * chunk_entries(CHUNK_ENTRIES)
        model._budget.check(entries, "A step with the diagonal")
        return Approximation(jnp.sqrt(lx.diagonal(model.operator)), SKETCH.none)

    def _inverse(
        self, curvature: AbstractCurvature, damping: Scalar
    ) -> Callable[[Unknowns], Unknowns]:
        return lambda v: v / ((curvature.scale * curvature.columns) ** 2 + damping)
