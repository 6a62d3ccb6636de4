"""The linear least-squares problems of one step, as a control sees them.

With δ = D·x for the control's scaling D, each is to minimise ‖Jδ + b‖² + μ‖x‖². Below,
G stands for DJᵀJD.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from ..._bounds import Mask
from ..._operators.gauss_newton import GaussNewtonLinearOperator
from ..._random import uniform
from ..._trees import norm, reciprocal
from ..._workarounds import dot
from .active_set import within_bounds
from .model import Count, Flag, Model, Residuals, Scalar, Unknowns

# Evaluations that estimate the norms of J's rows, to a factor of four in every row.
_ROW_PROBES = 8
# Where PCG stops, unless the control says otherwise.
_RTOL, _MAX_STEPS = 0.1, 30


class Direction(eqx.Module):
    """The solution of an `AbstractDampedSystem`.

    **Attributes:**

    - `change`: δ, in the unknowns' own units.
    - `gain`: the fraction of ‖b‖² that δ removes if the residual is linear, or NaN
        for an estimate.
    - `gradient`: Jᵀb/‖b‖, or NaN for an estimate.
    - `cg_steps`, `converged`: what PCG took, and whether it met its tolerance.
    - `damping`, `shift`, `fill`: those of the system.
    """

    change: Unknowns
    gain: Scalar
    gradient: Unknowns
    cg_steps: Count
    converged: Flag
    damping: Scalar
    shift: Scalar
    fill: Scalar

    @property
    def is_estimate(self) -> Flag:
        return jnp.isnan(self.gain)

    @property
    def felt_damping(self) -> Scalar:
        """The damping at which an exact solve resembles a sketched one."""
        return self.shift / jnp.maximum(1 - self.fill, 1e-3)


class AbstractDampedSystem(eqx.Module):
    """The problem at one damping, factored and ready for any right-hand side b.

    **Attributes:** `damping` is μ. `shift` is the damping in the preconditioner, which
    rounding may make larger. `fill` is the effective dimension of G over the rank of
    a sketch, and otherwise zero.
    """

    damping: Scalar
    shift: Scalar
    fill: Scalar
    curvature: "AbstractCurvature"

    def solve(
        self,
        b: Residuals,
        rtol: ArrayLike = _RTOL,
        max_steps: ArrayLike = _MAX_STEPS,
        euclidean: bool = False,
    ) -> Direction:
        """Solve exactly, or by PCG until its residual has fallen by `rtol`.

        That residual is measured in the preconditioner's norm, unless `euclidean`.
        The change keeps to the bounds. One that they cut short is not `converged`.
        """
        direction = self._solve(b, rtol, max_steps, euclidean)
        model, scale = self.curvature.model, self.curvature.scale
        if model.box is None:
            return direction

        def solve(b: Residuals, free: Mask, start: Unknowns) -> tuple[Unknowns, Count]:
            face = self.curvature._rescaled(jnp.where(free, scale, 0))
            found = face.damped(self.damping)._solve(
                b, rtol, max_steps, euclidean, start=start
            )
            return found.change, found.cg_steps

        room, first = model.box.around(model.y), direction.change
        weights = jnp.sqrt(self.damping) * reciprocal(scale)
        point, cg_steps = within_bounds(
            room, b, norm(b), first, weights, model.push, solve
        )
        cut = jnp.any(room.excludes(first))
        return dataclasses.replace(
            direction,
            change=jnp.where(cut, point.change, first),
            gain=jnp.where(cut, jnp.maximum(point.gain, 0), direction.gain),
            cg_steps=direction.cg_steps + cg_steps,
            converged=direction.converged & ~cut,
        )

    @abc.abstractmethod
    def _solve(
        self, b: Residuals, *stopping: Any, start: Unknowns | None = None
    ) -> Direction:
        """`solve`, as if there were no bounds. PCG may begin at the change `start`."""

    @abc.abstractmethod
    def estimate(self, b: Residuals, minus: Unknowns | None = None) -> Direction:
        """The cheapest solve for b − J·`minus`: with a sketch, that on the sketch.

        It ignores the bounds.
        """

    def _direction(
        self,
        change: Unknowns,
        gain: ArrayLike = jnp.nan,
        gradient: ArrayLike = jnp.nan,
        cg_steps: ArrayLike = 0,
        converged: ArrayLike = True,
    ) -> Direction:
        numbers = (
            jnp.asarray(gain, change.dtype),
            jnp.full_like(change, gradient),
            jnp.int32(cg_steps),
        )
        own = self.damping, self.shift, self.fill
        return Direction(change, *numbers, jnp.asarray(converged), *own)


class AbstractCurvature(eqx.Module):
    """One step's Gauss-Newton matrix, scaled and factored for every damping.

    **Attributes:**

    - `model`: the `Model`.
    - `columns`: the norms of J's columns, which may be estimates.
    - `scale`: D.
    - `rank`: that of the approximation.
    """

    model: Model
    columns: Unknowns
    scale: Unknowns
    rank: Count

    @abc.abstractmethod
    def damped(self, damping: Scalar) -> AbstractDampedSystem:
        """The system at this damping."""

    def _rescaled(self, scale: Unknowns) -> "AbstractCurvature":
        return dataclasses.replace(self, scale=scale)

    @property
    def operator(self) -> GaussNewtonLinearOperator:
        """G, on pytrees like the unknowns."""
        return self.model.operator.scaled(self.model.unflatten(self.scale))

    @property
    def floor(self) -> float:
        """The least useful damping, where G has unit trace."""
        return self.model.eps / 4

    @property
    def least_shift(self) -> Scalar:
        """The same at G's own trace. It is never zero."""
        least = self.floor * norm(self.scale * self.columns) ** 2
        return jnp.maximum(least, jnp.finfo(least.dtype).tiny ** 0.5)

    @property
    def rounding(self) -> Scalar:
        """About how far rounding moves the residual, relative to its norm."""
        model = self.model
        moved = jnp.linalg.norm(self.columns * model.y / model.unit)
        return model.eps * (1 + jnp.minimum(moved, model.eps**-2))

    @property
    def noise(self) -> Scalar:
        """The least relative change in the loss that can be told from rounding."""
        return 4 * self.rounding

    @property
    def switched_off(self) -> Mask:
        """The unknowns that have no effect while others are held by their bounds."""
        binding = self.model.binding
        return jnp.any(binding) & ~binding & (self.columns == 0)

    @property
    def is_singular(self) -> Flag:
        """Whether the columns of J that are not zero are known to be dependent."""
        return jnp.array(False)

    @property
    def has_collapsed(self) -> Flag:
        """Whether J is known to be singular because few residuals respond at all."""
        return jnp.array(False)

    @property
    def firm_rank(self) -> Count:
        """The rank that J is known to have, by a wide margin over rounding."""
        return jnp.int32(0)

    def reach(self, change: Unknowns) -> Scalar:
        """A bound on ‖J·`change`‖."""
        return jnp.sum(self.columns * jnp.abs(change))

    def sensitivities(self, weights: Unknowns, key: PRNGKeyArray) -> Residuals:
        """The norms of the rows of J·diag(`weights`), or estimates by differences."""
        model = self.model

        def add(index: Count, total: Residuals) -> Residuals:
            probe = 3**0.5 * uniform(key, index, weights)
            return jnp.hypot(total, model.evaluate(probe * weights) - model.residual)

        total = jax.lax.fori_loop(0, _ROW_PROBES, add, jnp.zeros_like(model.residual))
        return total / _ROW_PROBES**0.5

    def undamped(self, direction: Direction) -> tuple[Unknowns, Scalar]:
        """The Gauss-Newton step and its gain, or ∞ where they are not known.

        Without a factor of J, they are known when `direction` had the least damping.
        """
        scaled = direction.change * reciprocal(self.scale) / self.model.unit
        least = direction.converged & (direction.damping <= 2 * self.least_shift)
        # Even that may hold the step back, and hide some of the gain.
        free = 100 * direction.damping * dot(scaled, scaled) <= direction.gain
        known = least & (free | (direction.gain <= self.noise))
        unknown = jnp.where(known, 0, jnp.inf).astype(scaled.dtype)
        return direction.change + unknown, jnp.where(known, direction.gain, jnp.inf)


class PreconditionedSystem(AbstractDampedSystem):
    """Solved by PCG. `preconditioner` is a multiple of about (G + μI)⁻¹."""

    preconditioner: Callable[[Unknowns], Unknowns]

    def _solve(
        self, b: Residuals, *stopping: Any, start: Unknowns | None = None
    ) -> Direction:
        scale = self.curvature.scale
        operator = self.curvature.operator.with_damping(self.damping)
        start = None if start is None else -start * reciprocal(scale)
        found = operator._cgls(b, self.preconditioner, *stopping, start)
        gradient = found.gradient * reciprocal(scale)
        tally = found.num_steps, found.converged
        return self._direction(-scale * found.value, found.gain, gradient, *tally)

    def estimate(self, b: Residuals, minus: Unknowns | None = None) -> Direction:
        b = b if minus is None else b - self.curvature.model.push(minus)
        return self._solve(b, _RTOL, _MAX_STEPS, False)
