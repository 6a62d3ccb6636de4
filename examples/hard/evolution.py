"""Five equations for u(t, x), with t in [0, 1]."""

from jax.numpy import cos, pi, sin

from ..allen_cahn_reference import DIFFUSION, REACTION, reference
from .posing import (
    PDE,
    ClosedForm,
    Reference,
    Term,
    d,
    initially,
    periodic,
    zero,
    zero_at_the_ends,
)
from .references import DISPERSION, VISCOSITY, cole_hopf, spectral_kdv

T, X = 0, 1


def burgers(u, t, x):
    return d(u, T)(t, x) + u(t, x) * d(u, X)(t, x) - VISCOSITY * d(u, X, X)(t, x)


BURGERS = PDE(
    box={"t": (0, 1), "x": (-1, 1)},
    terms=[Term(burgers), initially(lambda t, x: -sin(pi * x)), zero_at_the_ends()],
    judge=Reference(cole_hopf),
    hidden=(20,) * 4,
    points=10_000,
)


def convection(u, t, x):
    return d(u, T)(t, x) + 40 * d(u, X)(t, x)


CONVECTION = PDE(
    box={"t": (0, 1), "x": (0, 2 * pi)},
    terms=[Term(convection), initially(lambda t, x: sin(x)), *periodic(2 * pi, 1)],
    judge=ClosedForm(lambda t, x: sin(x - 40 * t)),
    hidden=(40,) * 3,
    points=4000,
)


def two_frequencies(t, x):
    return sin(pi * x) * cos(2 * pi * t) + sin(5 * pi * x) * cos(10 * pi * t) / 2


WAVE = PDE(
    box={"t": (0, 1), "x": (0, 1)},
    terms=[
        Term(lambda u, t, x: d(u, T, T)(t, x) - 4 * d(u, X, X)(t, x)),
        initially(two_frequencies),
        initially(zero, lambda u, t, x: d(u, T)(t, x)),
        zero_at_the_ends(),
    ],
    judge=ClosedForm(two_frequencies),
    hidden=(40,) * 3,
    points=4000,
)


def allen_cahn(u, t, x):
    reaction = REACTION * (u(t, x) ** 3 - u(t, x))
    return d(u, T)(t, x) - DIFFUSION * d(u, X, X)(t, x) + reaction


ALLEN_CAHN = PDE(
    box={"t": (0, 1), "x": (-1, 1)},
    terms=[
        Term(allen_cahn),
        initially(lambda t, x: x**2 * cos(pi * x)),
        *periodic(2, order=2),
    ],
    judge=Reference(reference),
    hidden=(30,) * 3,
    points=8000,
)


def kdv(u, t, x):
    return d(u, T)(t, x) + u(t, x) * d(u, X)(t, x) + DISPERSION * d(u, X, X, X)(t, x)


KDV = PDE(
    box={"t": (0, 1), "x": (-1, 1)},
    terms=[Term(kdv), initially(lambda t, x: cos(pi * x)), *periodic(2, order=3)],
    judge=Reference(spectral_kdv),
    hidden=(30,) * 4,
    points=6000,
)
