"""Laplace's equation on the unit cube in ten dimensions."""

import jax
import jax.numpy as jnp

from .networks import forward_laplacian, init_mlp, mlp
from .problem import Problem, mean_square_scaled, relative_error

DIMENSION = 10


def exact(points):
    return jnp.sum(points[:, 0::2] * points[:, 1::2], axis=1)


def solution(params, points):
    return jax.vmap(mlp, (None, 0))(params, points)[:, 0]


def sample(key):
    """4,000 points inside the cube and 500 on its faces."""
    inside_key, face_key = jax.random.split(key)
    points = jax.random.uniform(inside_key, (4500, DIMENSION))
    face = jax.random.randint(face_key, (500, 1), 0, 2 * DIMENSION)
    pinned = face // 2 == jnp.arange(DIMENSION)[None]
    return points[500:], jnp.where(pinned, (face % 2).astype(float), points[:500])


def residuals(params, args):
    interior, boundary = args
    *_, laplacian = jax.vmap(forward_laplacian, (None, 0))(params, interior)
    mismatch = solution(params, boundary) - exact(boundary)
    return mean_square_scaled(laplacian), mean_square_scaled(mismatch)


def problem(key, hidden=(64,)):
    network_key, train_key, test_key = jax.random.split(key, 3)
    test = jax.random.uniform(test_key, (10_000, DIMENSION))

    def error(params):
        return relative_error(solution(params, test), exact(test))

    params = init_mlp(network_key, [DIMENSION, *hidden, 1])
    return Problem(residuals, params, sample(train_key), error)
