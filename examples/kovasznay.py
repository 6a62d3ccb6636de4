"""Train a network on Kovasznay flow: `python -m examples.kovasznay`."""

import jax
import jax.numpy as jnp

from .command import main
from .networks import forward_laplacian, init_mlp, mlp
from .problem import (
    Problem,
    grid,
    mean_square_scaled,
    perimeter,
    relative_error,
    scattered,
)

REYNOLDS = 40.0
BOX = (-0.5, -0.5), (1.0, 1.5)
PAPER = {"width": 100}


def decay(reynolds):
    return reynolds / 2 - (reynolds**2 / 4 + 4 * jnp.pi**2) ** 0.5


def exact_velocity(point, reynolds=REYNOLDS):
    amplitude, angle = jnp.exp(decay(reynolds) * point[0]), 2 * jnp.pi * point[1]
    u = 1 - amplitude * jnp.cos(angle)
    v = decay(reynolds) / (2 * jnp.pi) * amplitude * jnp.sin(angle)
    return jnp.stack([u, v])


def velocity(params, points):
    return jax.vmap(mlp, (None, 0))(params, points)[:, :2]


def problem(key, width=50, derivatives=forward_laplacian):
    """Steady Navier-Stokes for (u, v, p), with the velocity given on the boundary."""

    def navier_stokes(params, point):
        value, gradient, laplacian = derivatives(params, point)
        convection = value[0] * gradient[0, :2] + value[1] * gradient[1, :2]
        momentum = convection + gradient[:, 2] - laplacian[:2] * (1 / REYNOLDS)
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


def redraw(args, key):
    interior, *boundary = args
    return scattered(key, *BOX, len(interior)), *boundary


def draw(params, path):
    """Save a picture of the flow and of its error."""
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    points = grid(*BOX, 150)
    flow = velocity(params, points)
    error = jnp.linalg.norm(flow - jax.vmap(exact_velocity)(points), axis=1)
    x, y, u, v, speed, error = (
        jax.device_get(column).reshape(150, 150)
        for column in (*points.T, *flow.T, jnp.linalg.norm(flow, axis=1), error)
    )
    figure = Figure(figsize=(8, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    figure.colorbar(left.pcolormesh(x, y, speed))
    left.streamplot(x[0], y[:, 0], u, v, color="white", linewidth=0.6)
    figure.colorbar(right.pcolormesh(x, y, error, norm=LogNorm(), cmap="magma"))
    left.set(title="Speed and streamlines", xlabel="x", ylabel="y", aspect="equal")
    right.set(title="Error of the velocity", xlabel="x", aspect="equal")
    figure.savefig(path)


if __name__ == "__main__":
    main("kovasznay", problem, PAPER, draw, redraw)
