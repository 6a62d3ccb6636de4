"""Damped least squares by CGLS: conjugate gradients on the normal equations."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from .._trees import binary_scale, norm, reciprocal
from .._workarounds import dot

Scalar = Float[Array, ""]
Unknowns = Float[Array, " n"]
Residuals = Float[Array, " m"]


class LeastSquaresStep(eqx.Module):
    """What `GaussNewtonLinearOperator.least_squares` returns.

    **Attributes:**

    - `value`: x.
    - `gain`: the share of ‖b‖² that x removes, 1 − ‖Jx − b‖²/‖b‖².
    - `gradient`: Jᵀb/‖b‖.
    - `num_steps`, `converged`: the steps taken, and whether they met the tolerance.
    """

    value: PyTree[Array]
    gain: Scalar
    gradient: PyTree[Array]
    num_steps: Int[Array, ""]
    converged: Bool[Array, ""]


class _Run(NamedTuple):
    x: Unknowns
    residual: Residuals  # b − Jx.
    direction: Unknowns
    energy: Scalar  # sᵀM⁻¹s for the last s = Jᵀ(b − Jx) − μx.
    first: Unknowns  # The first s, and its size in the norm that ends the run.
    first_size: Scalar
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    sound: Bool[Array, ""]


def cgls(
    push: Callable[[Unknowns], Residuals],
    pull: Callable[[Residuals], Unknowns],
    damping: Scalar,
    precondition: Callable[[Unknowns], Unknowns],
    b: Residuals,
    unknowns: int,
    rtol: ArrayLike,
    max_steps: ArrayLike,
    euclidean: bool,
    start: Unknowns | None = None,
) -> LeastSquaresStep:
    """The x of least ‖Jx − b‖² + μ‖x‖², by Hestenes and Stiefel's method.

    It updates b − Jx, and not the residual of the normal equations, so that rounding
    does not square the condition number. A step costs one product with each of J, Jᵀ
    and M⁻¹. From a `start`, the gain and the gradient that it reports mean nothing.
    """

    def step(run: _Run) -> _Run:
        starts = run.steps == 0
        s = pull(run.residual) - damping * run.x
        first = jnp.where(starts, s, run.first)
        unit = binary_scale(first)  # Or the squares of a tiny gradient would underflow.
        s /= unit
        z = precondition(s)
        energy = dot(s, z)
        size = dot(s, s) if euclidean else energy
        first_size = jnp.where(starts, size, run.first_size)
        converged = (size == 0) | (
            ~starts & (size > 0) & (size <= rtol**2 * first_size)
        )
        run = run._replace(first=first, first_size=first_size, converged=converged)

        def advance() -> _Run:
            direction = z + jnp.where(starts, 0, energy / run.energy) * run.direction
            image = push(direction)
            curvature = dot(image, image) + damping * dot(direction, direction)
            sound = (energy > 0) & jnp.isfinite(energy / curvature)
            length = unit * energy / curvature
            return run._replace(
                x=jnp.where(sound, run.x + length * direction, run.x),
                residual=run.residual - length * image,
                direction=direction,
                energy=energy,
                steps=run.steps + 1,
                sound=sound,
            )

        return jax.lax.cond(converged, lambda: run, advance)

    size, zero = norm(b), jnp.zeros(unknowns, b.dtype)
    one, no = jnp.ones_like(size), jnp.array(False)
    x, left = (zero, b) if start is None else (start, b - push(start))
    x, left = x * reciprocal(size), left * reciprocal(size)
    run = jax.lax.while_loop(
        lambda run: run.sound & ~run.converged & (run.steps < max_steps),
        step,
        _Run(x, left, zero, one, zero, one, jnp.int32(0), no, ~no),
    )
    # The iterates satisfy xᵀ(JᵀJ + μI)x = xᵀJᵀb, which gives a small gain accurately.
    gain = dot(run.first + damping * run.x, run.x)
    return LeastSquaresStep(size * run.x, gain, run.first, run.steps, run.converged)
