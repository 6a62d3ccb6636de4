"""Fit a Gaussian process to 20,000 points: `python -m examples.gaussian_process`.

The kernel matrix is never stored, and its marginal likelihood is raised by gradient.
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx

import curvax as cx


def observations(key, count):
    first, second = jax.random.split(key)
    points = jax.random.uniform(first, (count, 2))
    signal = jnp.sin(6 * points[:, 0]) * jnp.cos(4 * points[:, 1])
    return points, signal + 0.1 * jax.random.normal(second, (count,))


def kernel_product(points, length, height, noise, v):
    @jax.checkpoint  # Or the gradient would store the matrix.
    def row(point):
        squares = sum((x - point[i]) ** 2 for i, x in enumerate(points.T))
        return jnp.exp(squares / (-2 * length**2)) @ v

    return height**2 * jax.lax.map(row, points, batch_size=50) + noise**2 * v


def kernel(points, *settings):
    product = jax.tree_util.Partial(kernel_product, points, *settings)
    vector, tag = jax.eval_shape(lambda: points[:, 0]), lx.positive_semidefinite_tag
    return lx.FunctionLinearOperator(product, vector, tag, closure_convert=False)


def negative_log_likelihood(logs, data, key):
    """For each point, less a constant. `logs` are of the length, height and noise."""
    (points, values), (length, height, noise) = data, jnp.exp(logs)
    first, second = jax.random.split(key)
    fixed = jax.lax.stop_gradient((length, height, noise))
    low_rank = cx.nystrom(kernel(points, *fixed[:2], 0.0), 128, key=first)
    near = cx.WoodburyLinearOperator(low_rank, fixed[2] ** 2)

    matrix = kernel(points, length, height, noise)
    options = {"preconditioner": near.inverse()}
    weights = lx.linear_solve(matrix, values, cx.PCG(1e-4), options=options).value
    logdet = cx.estimate_logdet(
        matrix, key=second, num_probes=16, num_steps=2, preconditioner=near
    )
    return (values @ weights + logdet.value) / (2 * len(values))


def fit(data, steps, key):
    """Steps along the signs of the gradient, which halve whenever a sign changes."""
    logs, move = jnp.log(jnp.array([0.2, 0.5, 0.3])), jnp.full(3, 0.4)
    value_and_grad = eqx.filter_jit(jax.value_and_grad(negative_log_likelihood))
    for step_key in jax.random.split(key, steps):
        loss, gradient = value_and_grad(logs, data, step_key)
        print(
            "loss {:.4f}: length {:.3f}, height {:.3f}, noise {:.4f}".format(
                loss, *jnp.exp(logs)
            )
        )
        move = jnp.where(move * gradient < 0, -move / 2, move)
        logs -= move
    return jnp.exp(logs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=20_000)
    parser.add_argument("--steps", type=int, default=12)
    chosen = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    keys = jax.random.split(jax.random.key(0))
    fit(observations(keys[0], chosen.points), chosen.steps, keys[1])
