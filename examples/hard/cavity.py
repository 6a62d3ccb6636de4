"""Steady flow in a square whose lid moves at 1, for the velocity (u, v) and for p."""

import jax.numpy as jnp
import numpy as np

from .posing import PDE, Term, d, laplacian, on_grid, on_the_boundary

REYNOLDS = 1000
# The least u on x = ½, and the greatest and least v on y = ½: Botella and Peyret, 1998.
EXTREMES = np.array([-0.38857, 0.37694, -0.52708])


def navier_stokes(u, v, p, x, y):
    def momentum(w, axis):
        transport = u(x, y) * d(w, 0)(x, y) + v(x, y) * d(w, 1)(x, y)
        return transport + d(p, axis)(x, y) - laplacian(w, x, y) / REYNOLDS

    return jnp.stack([momentum(u, 0), momentum(v, 1), d(u, 0)(x, y) + d(v, 1)(x, y)])


def velocity(u, v, p, x, y):
    return jnp.stack([u(x, y), v(x, y)])


def centre_lines(u, v):
    line, centre = jnp.linspace(0, 1, 2001), jnp.array([0.5])
    return line, on_grid(u, centre, line)[0], on_grid(v, line, centre)[:, 0]


class ExtremeVelocities:
    """Judges a flow by the largest relative deviation from `EXTREMES`."""

    measure = "Largest relative deviation of an extreme velocity"

    def error(self, box):
        def deviation(u, v, p):
            _, across, up = centre_lines(u, v)
            found = jnp.stack([across.min(), up.max(), up.min()])
            return jnp.max(jnp.abs(found / EXTREMES - 1))

        return deviation

    def draw(self, path, box, u, v, p):
        from matplotlib.figure import Figure

        x = np.linspace(0, 1, 150)
        flow = [np.asarray(on_grid(w, x, x)).T for w in (u, v)]
        figure = Figure(figsize=(8, 3.4), layout="constrained")
        left, right = figure.subplots(1, 2)
        figure.colorbar(left.pcolormesh(x, x, np.hypot(*flow)))
        left.streamplot(x, x, *flow, color="white", linewidth=0.6)
        left.set(title="Speed and streamlines", xlabel="x", ylabel="y")
        line, across, up = centre_lines(u, v)
        right.plot(line, across, label="u(½, ·)")
        right.plot(line, up, label="v(·, ½)")
        right.hlines(EXTREMES, 0, 1, "grey", "dotted", label="published extremes")
        right.legend()
        figure.savefig(path)


CAVITY = PDE(
    box={"x": (0, 1), "y": (0, 1)},
    terms=[
        Term(navier_stokes, lambda x, y: jnp.zeros(3)),
        on_the_boundary(lambda x, y: jnp.array([y == 1, False]), velocity),
    ],
    judge=ExtremeVelocities(),
    hidden=(30,) * 4,
    points=6000,
    outputs=3,
)
