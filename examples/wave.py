"""The wave equation u_tt = u_xx for a string with fixed ends, released from rest."""

import jax
import jax.numpy as jnp

from .networks import init_mlp, mlp
from .problem import Problem, grid, mean_square_scaled, relative_error

BOX = (0.0, 0.0), (1.0, 1.0)


def exact(t, x):
    return sum(jnp.sin(k * jnp.pi * x) * jnp.cos(k * jnp.pi * t) / k for k in (1, 2))


def u(params, t, x):
    return mlp(params, jnp.stack([t, x]))[0]


def residuals(params, args):
    interior, line = args
    u_t, u_x = jax.grad(u, 1), jax.grad(u, 2)
    u_tt, u_xx = jax.grad(u_t, 1), jax.grad(u_x, 2)

    def at(fn, t, x):
        return jax.vmap(fn, (None, 0, 0))(params, t, x)

    zero, one = jnp.zeros_like(line), jnp.ones_like(line)
    terms = [
        at(u_tt, *interior.T) - at(u_xx, *interior.T),
        at(u, zero, line) - exact(zero, line),
        at(u_t, zero, line),
        at(u, jnp.tile(line, 2), jnp.concatenate([zero, one])),
    ]
    return jnp.concatenate([mean_square_scaled(term) for term in terms])


def problem(key, width=40):
    def error(params):
        t, x = grid(*BOX, 98).T
        return relative_error(jax.vmap(u, (None, 0, 0))(params, t, x), exact(t, x))

    args = grid(*BOX, 45), jnp.linspace(0, 1, 100)
    return Problem(residuals, init_mlp(key, [2, *[width] * 3, 1]), args, error)
