"""Damped Gauss-Newton by hand, from the operators: `python -m examples.own_loop`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx

import curvax as cx

from . import poisson


@eqx.filter_jit
def step(residuals, params, args, damping, key):
    """The next iterate, and whether it lowers the loss."""
    operator = cx.GaussNewtonLinearOperator(residuals, params, args, damping)
    woodbury = cx.WoodburyLinearOperator(operator.sketch(512, key=key), damping)
    # A preconditioner need not be accurate, so one pass over the sketch will do.
    preconditioner = woodbury.factor(refine=False).inverse()
    direction = operator.least_squares(operator.residual, preconditioner).value
    trial = jax.tree.map(jnp.subtract, params, direction)
    size = optx.two_norm(residuals(trial, args))
    return trial, size < optx.two_norm(operator.residual)


def train(residuals, params, args, steps):
    damping = jnp.array(1.0)
    for key in jax.random.split(jax.random.key(0), steps):
        trial, better = step(residuals, params, args, damping, key)
        params, damping = (trial, damping / 3) if better else (params, damping * 4)
    return params


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    *problem, error = poisson.problem(jax.random.key(0))
    print(f"Relative L2 error: {error(train(*problem, steps=100)):.1e}")
