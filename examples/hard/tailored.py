"""The same problems with a network, points and weights that suit each.

The solver stays `HFNGD()`.
"""

import jax.numpy as jnp
from jax.scipy.special import erf

from ..allen_cahn_reference import DIFFUSION
from . import cavity, elliptic, evolution
from .posing import Network


def with_sines(pde, width, points, gains):
    """One layer of sines, whose first frequencies `gains` raise to the solution's."""

    def features(a, b):
        return gains[0] * a, gains[1] * b, jnp.full_like(a, 30)

    network = Network(jnp.sin, features)
    return pde._replace(network=network, hidden=(width,), points=points, weight=100)


def periodic(pde, features, points):
    """With periodic features, only the equation and the first condition stay."""
    network = Network(features=features)
    return pde._replace(network=network, terms=pde.terms[:2], points=points, weight=10)


def on_a_circle(t, x):
    return t, jnp.cos(jnp.pi * x), jnp.sin(jnp.pi * x)


def even_with_a_kink(t, x):
    """The last is the distance to the ends, where Allen-Cahn has a kink, diffused."""
    distance = 2 / jnp.pi * jnp.cos(jnp.pi * x / 2)
    width = jnp.sqrt(2 * DIFFUSION * (t + 1) + 1e-30)
    z = distance / width
    diffused = distance * erf(z) + width * jnp.exp(-z * z) / jnp.pi**0.5
    return t, jnp.cos(jnp.pi * x), 3 * diffused - 1


def towards_the_middle(unit):
    """A third of the points come within a fortieth of the width of it."""
    x = 2 * unit[:, 1] - 1
    return unit.at[:, 1].set(0.5 + x * (0.04 + 0.96 * x * x) / 2)


def towards_the_sides(unit):
    return (unit + jnp.sin(jnp.pi * unit / 2) ** 2) / 2


def fading_at_the_lid_corners(u, v, p, x, y):
    """The pressure is infinite there, and no network satisfies the equations."""
    squares = jnp.stack([x, 1 - x]) ** 2 + (1 - y) ** 2
    return jnp.prod(squares / (squares + 0.01)) * cavity.navier_stokes(u, v, p, x, y)


_equations, _walls = cavity.CAVITY.terms
TAILORED = {
    "burgers": evolution.BURGERS._replace(
        points=5000, weight=30, spread=towards_the_middle
    ),
    "convection": with_sines(evolution.CONVECTION, 128, 2000, (140, 40)),
    "wave": with_sines(evolution.WAVE, 256, 2000, (100, 100)),
    "helmholtz": with_sines(elliptic.HELMHOLTZ, 128, 2000, (100, 100)),
    "allen-cahn": periodic(evolution.ALLEN_CAHN, even_with_a_kink, 6000),
    "kdv": periodic(evolution.KDV, on_a_circle, 6000),
    "multiscale-poisson": with_sines(
        elliptic.MULTISCALE_POISSON, 400, 4000, (280, 280)
    ),
    "cavity": cavity.CAVITY._replace(
        terms=[_equations._replace(operator=fading_at_the_lid_corners), _walls],
        points=4000,
        spread=towards_the_sides,
    ),
}
