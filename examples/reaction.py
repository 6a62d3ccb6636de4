"""−Δu + u³ = f with an Equinox model: `python -m examples.reaction`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx

import curvax as cx

from .problem import Problem, grid, mean_square_scaled, perimeter, relative_error

BOX = (-1.0, -1.0), (1.0, 1.0)


def exact(point):
    x, y = point
    return jnp.sin(jnp.pi * x) * jnp.cos(2 * y) + jnp.exp(-4 * (x**2 + y**2))


def equation(u, point):
    return u(point) ** 3 - jnp.trace(jax.hessian(u)(point))


def sample(key):
    interior = jax.random.uniform(key, (2000, 2), minval=-1, maxval=1)
    source = jax.vmap(lambda point: equation(exact, point))(interior)
    boundary = perimeter(*BOX, 80)
    return interior, source, boundary, jax.vmap(exact)(boundary)


def problem(key):
    model_key, point_key = jax.random.split(key)
    model = eqx.nn.MLP(2, "scalar", 40, 3, jnp.tanh, key=model_key)
    # The activation function is a leaf of the model but not an array.
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def residuals(params, args):
        interior, source, boundary, given = args
        u = eqx.combine(params, static)
        inside = jax.vmap(lambda point: equation(u, point))(interior) - source
        return {
            "equation": mean_square_scaled(inside),
            "boundary": mean_square_scaled(jax.vmap(u)(boundary) - given),
        }

    def error(params):
        u, test = eqx.combine(params, static), grid(*BOX, 98)
        return relative_error(jax.vmap(u)(test), jax.vmap(exact)(test))

    return Problem(residuals, params, sample(point_key), error)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    residuals, params, args, error = problem(jax.random.key(0))
    solver = cx.Resampled(cx.HFNGD(verbose=True), sample)
    solution = optx.least_squares(residuals, solver, params, args, max_steps=2000)
    print(f"relative L2 error: {error(solution.value):.1e}")
