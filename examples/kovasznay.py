"""Train a network on Kovasznay flow: `python -m examples.kovasznay`."""

import math

import jax
import jax.numpy as jnp

from .networks import forward_laplacian, init_mlp, mlp
from .problem import Problem, grid, mean_square_scaled, perimeter, relative_error

VISCOSITY = 1 / 40
DECAY = 1 / (2 * VISCOSITY) - math.sqrt(1 / (4 * VISCOSITY**2) + 4 * math.pi**2)
BOX = (-0.5, -0.5), (1.0, 1.5)


def exact_velocity(point):
    amplitude, angle = jnp.exp(DECAY * point[0]), 2 * jnp.pi * point[1]
    u = 1 - amplitude * jnp.cos(angle)
    v = DECAY / (2 * jnp.pi) * amplitude * jnp.sin(angle)
    return jnp.stack([u, v])


def velocity(params, points):
    return jax.vmap(mlp, (None, 0))(params, points)[:, :2]


def problem(key, width=50, derivatives=forward_laplacian):
    """Steady Navier-Stokes for (u, v, p), with the velocity given on the boundary."""

    def navier_stokes(params, point):
        value, gradient, laplacian = derivatives(params, point)
        convection = value[0] * gradient[0, :2] + value[1] * gradient[1, :2]
        momentum = convection + gradient[:, 2] - VISCOSITY * laplacian[:2]
        return jnp.append(momentum, gradient[0, 0] + gradient[1, 1])

    def residuals(params, args):
        interior, boundary, given = args
        equations = jax.vmap(navier_stokes, (None, 0))(params, interior)
        mismatch = velocity(params, boundary) - given
        return mean_square_scaled(equations), mean_square_scaled(mismatch)

    def error(params):
        test = grid(*BOX, 98)
        return relative_error(velocity(params, test), jax.vmap(exact_velocity)(test))

    boundary = perimeter(*BOX, 100)
    args = grid(*BOX, 51), boundary, jax.vmap(exact_velocity)(boundary)
    return Problem(residuals, init_mlp(key, [2, *[width] * 4, 3]), args, error)
