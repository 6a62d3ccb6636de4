"""The same problems with a network, points and weights that suit each.

The solver stays `HFNGD()`. The solutions of the first four are short sums of sines,
which a network of sines finds far easier than most.
"""

import jax.numpy as jnp

from . import cavity, elliptic, evolution
from .posing import Network

# The first layer's frequencies are spread by the usual factor for such a network.
SINES = Network(jnp.sin, lambda a, b: (100 * a, 100 * b, jnp.full_like(a, 30)))
PERIODIC = Network(features=lambda t, x: (t, jnp.cos(jnp.pi * x), jnp.sin(jnp.pi * x)))


def with_sines(pde):
    return pde._replace(network=SINES, hidden=(128,), points=2000, weight=100)


def periodic(pde, **changes):
    """The network is periodic, so only the equation and the first condition stay."""
    return pde._replace(network=PERIODIC, terms=pde.terms[:2], **changes)


def towards_the_middle(unit):
    """A third of the points come within a twentieth of the width of it."""
    x = 2 * unit[:, 1] - 1
    return unit.at[:, 1].set(0.5 + x * (0.04 + 0.96 * x * x) / 2)


TAILORED = {
    "burgers": evolution.BURGERS._replace(
        points=5000, weight=30, spread=towards_the_middle
    ),
    "convection": with_sines(evolution.CONVECTION),
    "wave": with_sines(evolution.WAVE),
    "helmholtz": with_sines(elliptic.HELMHOLTZ),
    "allen-cahn": periodic(evolution.ALLEN_CAHN, weight=10),
    "kdv": periodic(evolution.KDV, weight=10),
    "multiscale-poisson": with_sines(elliptic.MULTISCALE_POISSON),
    "cavity": cavity.CAVITY,
}
