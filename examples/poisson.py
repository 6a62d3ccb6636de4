"""Laplace's equation in ten dimensions: `python -m examples.poisson`."""

import jax
import jax.numpy as jnp

from .command import main
from .networks import forward_laplacian, init_mlp, mlp
from .pictures import solution_and_error
from .problem import Problem, mean_square_scaled, relative_error

DIMENSION = 10
PAPER = {"hidden": (512,) * 5}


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


def redraw(args, key):
    return sample(key)


def draw(params, path):
    x = jnp.linspace(0, 1, 100)
    plane = jnp.stack(jnp.meshgrid(x, x, indexing="ij"), axis=-1).reshape(-1, 2)
    points = jnp.full((len(plane), DIMENSION), 0.5).at[:, :2].set(plane)
    fields = (u.reshape(100, 100) for u in (solution(params, points), exact(points)))
    solution_and_error(path, "u, with the other x at ½", {"x₁": x, "x₂": x}, *fields)


if __name__ == "__main__":
    main("poisson", problem, PAPER, draw, redraw)
