"""A DeepONet for the vorticity of Kovasznay flow: `python -m examples.vorticity`.

u·∇ω − νΔω = 0, with the flow's velocity u and ω given on the boundary. The network
maps a Reynolds number between 50 and 250 to ω, and is trained without labelled data.
"""

import jax
import jax.numpy as jnp

from .command import main
from .kovasznay import BOX, decay, exact_velocity
from .networks import forward_laplacian, init_mlp, mlp
from .pictures import solution_and_error
from .problem import (
    Problem,
    grid,
    jittered,
    mean_square_scaled,
    midpoints,
    perimeter,
    relative_error,
    scattered,
)

REYNOLDS = 50.0, 250.0
PAPER = {"branch": (100,) * 6, "trunk": (100,) * 6, "flows": 256, "side": 51}


def on_grid(fn, reynolds, points):
    """`fn(point, reynolds)` for every pair, as flows × points."""
    return jax.vmap(lambda re: jax.vmap(fn, (0, None))(points, re))(reynolds)


def exact(point, reynolds):
    rate = decay(reynolds)
    wave = jnp.exp(rate * point[0]) * jnp.sin(2 * jnp.pi * point[1])
    return rate * reynolds / (2 * jnp.pi) * wave


def coefficients(params, reynolds):
    """The branch net reads the viscosity, scaled to [−1, 1]."""
    low, high = 1 / REYNOLDS[1], 1 / REYNOLDS[0]
    scaled = (2 / reynolds - high - low) / (high - low)
    return jax.vmap(mlp, (None, 0))(params["branch"], scaled[:, None])


def solution(params, reynolds, points):
    basis = jax.vmap(mlp, (None, 0))(params["trunk"], points)
    return coefficients(params, reynolds) @ basis.T


def residuals(params, args):
    reynolds, interior, velocity, boundary, given = args
    weights = coefficients(params, reynolds)
    trunk = jax.vmap(forward_laplacian, (None, 0))
    _, gradient, laplacian = trunk(params["trunk"], interior)
    transport = sum(velocity[..., i] * (weights @ gradient[:, i].T) for i in (0, 1))
    equation = transport - weights @ laplacian.T / reynolds[:, None]
    mismatch = solution(params, reynolds, boundary) - given
    return mean_square_scaled(equation.ravel()), mean_square_scaled(mismatch.ravel())


def error_at(params, reynolds):
    test = grid(*BOX, 98)
    return relative_error(
        solution(params, reynolds, test), on_grid(exact, reynolds, test)
    )


def data(reynolds, interior):
    velocity, boundary = (
        on_grid(exact_velocity, reynolds, interior),
        perimeter(*BOX, 100),
    )
    return reynolds, interior, velocity, boundary, on_grid(exact, reynolds, boundary)


def problem(key, branch=(16, 16, 16), trunk=(40, 40, 40, 16), flows=32, side=41):
    branch_key, trunk_key = jax.random.split(key)
    params = {
        "branch": init_mlp(branch_key, [1, *branch]),
        "trunk": init_mlp(trunk_key, [2, *trunk]),
    }
    args = data(jnp.geomspace(*REYNOLDS, flows), grid(*BOX, side))
    unseen = midpoints(*REYNOLDS, 20)
    return Problem(residuals, params, args, lambda params: error_at(params, unseen))


def redraw(args, key):
    (reynolds, interior, *_), (flow_key, point_key) = args, jax.random.split(key)
    reynolds = jnp.exp(jittered(flow_key, jnp.log(reynolds)))
    return data(reynolds, scattered(point_key, *BOX, len(interior)))


def draw(params, path):
    reynolds, points = jnp.array([137.0]), grid(*BOX, 150)
    fields = solution(params, reynolds, points), on_grid(exact, reynolds, points)
    axes = {"x": points[:150, 0], "y": points[::150, 1]}
    fields = (field.reshape(150, 150).T for field in fields)
    solution_and_error(path, "ω at Re = 137", axes, *fields)


def error_at_500(params):
    """The error at the paper's Reynolds number, outside the training range."""
    return error_at(params, jnp.array([500.0]))


if __name__ == "__main__":
    trained = main("vorticity", problem, PAPER, draw, redraw)
    print(f"Relative L2 error at Re = 500: {error_at_500(trained):.1e}")
