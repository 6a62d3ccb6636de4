"""The minimum residual method, for symmetric matrices of any sign and rank."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._trees import reciprocal

Vector = Float[Array, " n"]
Scalar = Float[Array, ""]


class _Iterate(NamedTuple):
    x: Vector
    residual: Scalar  # ±‖r‖, where r = b − Ax.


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
    done: Bool[Array, ""]


def minimum_residual(
    mv: Callable[[Vector], Vector], b: Vector, rtol: float, max_steps: int
) -> tuple[Vector, Int[Array, ""], Bool[Array, ""]]:
    """An x of least ‖b − Ax‖, the number of steps, and whether they were enough.

    It stops at `rtol`·‖b‖ or at rounding. A step costs one product.
    """
    size, eps = jnp.linalg.norm(b), jnp.finfo(b.dtype).eps

    def step(run: _Run) -> _Run:
        (before, v), above = run.basis, run.coupling
        image = mv(v) - above * before
        diagonal = v @ image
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
        return _Run(
            _Iterate(x, residual),
            (v, image * reciprocal(below)),
            below,
            (run.directions[1], direction),
            ((cos, sin), (diagonal * inverse, below * inverse)),
            operator_norm,
            jax.lax.cond(slope < run.slope, lambda: run.now, lambda: run.flattest),
            jnp.minimum(slope, run.slope),
            run.steps + 1,
            ~(jnp.abs(residual) > jnp.maximum(rtol * size, rounding)),
        )

    zeros, zero, one = jnp.zeros_like(b), jnp.zeros_like(size), jnp.ones_like(size)
    start = _Run(
        now=_Iterate(zeros, size),
        basis=(zeros, b * reciprocal(size)),
        coupling=zero,
        directions=(zeros, zeros),
        rotations=((one, zero), (one, zero)),
        operator_norm=zero,
        flattest=_Iterate(zeros, size),
        slope=jnp.inf * one,
        steps=jnp.int32(0),
        done=size == 0,
    )
    end = jax.lax.while_loop(
        lambda run: ~run.done & (run.steps < max_steps), step, start
    )
    # If b is outside the range, x ends up growing along the null space for no gain.
    grew = jnp.linalg.norm(end.now.x) > 10 * jnp.linalg.norm(end.flattest.x)
    in_vain = 100 * jnp.abs(end.now.residual) > jnp.abs(end.flattest.residual)
    return jnp.where(grew & in_vain, end.flattest.x, end.now.x), end.steps, end.done
