"""The minimum residual method, for symmetric matrices of any sign and rank."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._trees import reciprocal
from .._workarounds import dot
from .pcg import Product, Vector

Scalar = Float[Array, ""]

# A product's rounding error is taken to be at most this many times eps·‖A‖‖x‖.
_ROUNDING = 16
# MINRES cannot bring ‖Ar‖/‖A‖‖r‖ much below √eps. This many times that will do.
_FLAT = 10
# The share of a residual that is too small to count.
_NEGLIGIBLE = 0.01


class Outcome(NamedTuple):
    x: Vector
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    stalled: Bool[Array, ""]


class _Iterate(NamedTuple):
    x: Vector
    residual: Scalar  # ±‖r‖, where r = b − Ax.
    rounding: Scalar  # eps·‖A‖‖x‖, below which that is not the true residual.


class _Run(NamedTuple):
    now: _Iterate
    basis: tuple[Vector, Vector]  # The last two Lanczos vectors, and their coupling.
    coupling: Scalar
    directions: tuple[Vector, Vector]
    rotations: tuple[tuple[Scalar, Scalar], ...]  # The last two cosines and sines.
    operator_norm: Scalar
    flattest: _Iterate  # The iterate of least ‖Ar‖/‖r‖, and that ratio.
    slope: Scalar
    steps: Int[Array, ""]
    in_null_space: Bool[Array, ""]
    done: Bool[Array, ""]

    def is_outside(self) -> Bool[Array, ""]:
        """Whether b is outside the range. Then x ends up growing for no gain."""
        grew = jnp.linalg.norm(self.now.x) > 10 * jnp.linalg.norm(self.flattest.x)
        left = jnp.maximum(jnp.abs(self.now.residual), self.now.rounding)
        in_vain = left > _NEGLIGIBLE * jnp.abs(self.flattest.residual)
        return self.in_null_space | (grew & in_vain)

    def best(self) -> _Iterate:
        return jax.lax.cond(self.is_outside(), lambda: self.flattest, lambda: self.now)


class Residual(NamedTuple):
    """r = b − Ax and Ar, computed afresh, and what it takes to judge them."""

    value: Vector
    image: Vector
    b_norm: Scalar
    rounding: Scalar
    operator_norm: Scalar

    @classmethod
    def of(cls, mv: Product, b: Vector, x: Vector, operator_norm: Scalar) -> Self:
        value, eps = b - mv(x), jnp.finfo(b.dtype).eps
        rounding = _ROUNDING * eps * operator_norm * jnp.linalg.norm(x)
        # A huge x would excuse any residual.
        rounding = jnp.minimum(rounding, _NEGLIGIBLE * jnp.linalg.norm(b))
        return cls(value, mv(value), jnp.linalg.norm(b), rounding, operator_norm)

    def is_small(self, rtol: float | Scalar) -> Bool[Array, ""]:
        """Whether x solves the system, to `rtol` or to rounding."""
        return jnp.linalg.norm(self.value) <= rtol * self.b_norm + self.rounding

    def is_least(self) -> Bool[Array, ""]:
        """Whether x solves the normal equations."""
        allowed = _FLAT * jnp.finfo(self.value.dtype).eps ** 0.5 * self.b_norm
        allowed = self.operator_norm * (allowed + self.rounding)
        return jnp.linalg.norm(self.image) <= allowed


class _Progress(NamedTuple):
    x: Vector
    residual: Residual
    outside: Bool[Array, ""]  # Whether b has turned out to be outside the range.
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    stalled: Bool[Array, ""]


def minimum_residual(
    mv: Product, b: Vector, rtol: float | Scalar, max_steps: int | Int[Array, ""]
) -> Outcome:
    """The shortest x of least ‖b − Ax‖, for A and b of moderate size.

    MINRES is restarted until the true residual is small, or lies in the null space, or
    no longer halves. A step costs one product, and each check two.
    """
    size, eps = jnp.linalg.norm(b), jnp.finfo(b.dtype).eps

    def unfinished(now: _Progress) -> Bool[Array, ""]:
        return ~now.converged & ~now.stalled & (now.steps < max_steps)

    def restart(now: _Progress) -> _Progress:
        before, steps = now.residual, max_steps - now.steps
        # If b is outside the range, start again from its part inside. That of the
        # residual is the shortest y with Ay = Ar.
        noise = _ROUNDING * eps * before.operator_norm * jnp.linalg.norm(before.value)
        inside = _minres(mv, before.image, noise, jnp.where(now.outside, steps, 0))
        target = jnp.where(
            now.outside, b - before.value + inside.best().x, before.value
        )
        run = _minres(mv, target, rtol * size / 2, steps - inside.steps)

        x = jnp.where(now.outside, 0, now.x) + run.best().x
        outside = now.outside | run.is_outside()
        operator_norm = jnp.maximum(before.operator_norm, run.operator_norm)
        after = Residual.of(mv, b, x, operator_norm)
        converged = after.is_small(rtol) | (run.done & outside & after.is_least())
        old, new = (jnp.where(now.outside, r.image, r.value) for r in (before, after))
        halved = 2 * jnp.linalg.norm(new) < jnp.linalg.norm(old)
        stalled = run.done & ~halved & (outside == now.outside)
        steps = now.steps + inside.steps + run.steps
        return _Progress(x, after, outside, steps, converged, stalled)

    zeros, zero, no = jnp.zeros_like(b), jnp.zeros_like(size), jnp.array(False)
    first = Residual(b, zeros, size, zero, zero)
    start = _Progress(zeros, first, no, jnp.int32(0), size == 0, no)
    end = jax.lax.while_loop(unfinished, restart, start)

    # If r is a null vector, it spans all of the null space that x has met.
    r, left = end.residual.value, jnp.linalg.norm(end.residual.value)
    along = dot(r, end.x) * reciprocal(left**2)
    null = jnp.abs(along) * jnp.linalg.norm(end.residual.image) <= _NEGLIGIBLE * left
    null &= end.converged & ~end.residual.is_small(rtol)
    x = jnp.where(null, end.x - along * r, end.x)
    return Outcome(x, end.steps, end.converged, end.stalled)


def _minres(mv: Product, b: Vector, goal: Scalar, max_steps: Int[Array, ""]) -> _Run:
    """Paige and Saunders's recurrence, until it puts ‖r‖ at `goal` or at rounding."""
    size, eps = jnp.linalg.norm(b), jnp.finfo(b.dtype).eps

    def step(run: _Run) -> _Run:
        (before, v), above = run.basis, run.coupling
        image = mv(v) - above * before
        diagonal = dot(v, image)
        image -= diagonal * v
        below = jnp.linalg.norm(image)
        operator_norm = jnp.maximum(run.operator_norm, jnp.hypot(diagonal, below))

        # Rotations keep the tridiagonal Lanczos matrix in triangular form.
        (cos_before, sin_before), (cos, sin) = run.rotations
        far, near = sin_before * above, cos_before * above
        near, diagonal = cos * near + sin * diagonal, cos * diagonal - sin * near
        pivot = jnp.hypot(diagonal, below)
        slope = jnp.hypot(diagonal, cos * below)
        in_null_space = slope <= 10 * eps * operator_norm
        inverse = jnp.where(in_null_space, 0, reciprocal(pivot))

        direction = (v - far * run.directions[0] - near * run.directions[1]) * inverse
        x = run.now.x + diagonal * inverse * run.now.residual * direction
        residual = -below * inverse * run.now.residual
        rounding = eps * operator_norm * jnp.linalg.norm(x)
        slope += operator_norm * run.now.rounding / jnp.abs(run.now.residual)
        return _Run(
            _Iterate(x, residual, rounding),
            (v, image * reciprocal(below)),
            below,
            (run.directions[1], direction),
            ((cos, sin), (diagonal * inverse, below * inverse)),
            operator_norm,
            jax.lax.cond(slope < run.slope, lambda: run.now, lambda: run.flattest),
            jnp.minimum(slope, run.slope),
            run.steps + 1,
            in_null_space,
            ~(jnp.abs(residual) > jnp.maximum(goal, rounding)),
        )

    zeros, zero, one = jnp.zeros_like(b), jnp.zeros_like(size), jnp.ones_like(size)
    start = _Run(
        now=_Iterate(zeros, size, zero),
        basis=(zeros, b * reciprocal(size)),
        coupling=zero,
        directions=(zeros, zeros),
        rotations=((one, zero), (one, zero)),
        operator_norm=zero,
        flattest=_Iterate(zeros, size, zero),
        slope=jnp.inf * one,
        steps=jnp.int32(0),
        in_null_space=jnp.array(False),
        done=size == 0,
    )
    return jax.lax.while_loop(
        lambda run: ~run.done & (run.steps < max_steps), step, start
    )
