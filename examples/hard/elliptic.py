"""Three equations for u(x, y), which is zero on the boundary."""

from jax.numpy import pi, sin

from .posing import PDE, ClosedForm, Term, laplacian, on_the_boundary

SCALES = 4, 8, 12, 16


def mode(m, n, x, y):
    """An eigenfunction of −Δ, with the eigenvalue (m² + n²)π²."""
    return sin(m * pi * x) * sin(n * pi * y)


def poisson(u, x, y):
    return -laplacian(u, x, y)


HELMHOLTZ = PDE(
    box={"x": (-1, 1), "y": (-1, 1)},
    terms=[
        Term(
            lambda u, x, y: laplacian(u, x, y) + u(x, y),
            lambda x, y: (1 - 17 * pi**2) * mode(1, 4, x, y),
        ),
        on_the_boundary(),
    ],
    judge=ClosedForm(lambda x, y: mode(1, 4, x, y)),
    hidden=(40,) * 3,
    points=4000,
)


def multiscale_source(x, y):
    return sum(2 * (w * pi) ** 2 * mode(w, w, x, y) for w in SCALES) / 4


MULTISCALE_POISSON = PDE(
    box={"x": (0, 1), "y": (0, 1)},
    terms=[Term(poisson, multiscale_source), on_the_boundary()],
    judge=ClosedForm(lambda x, y: sum(mode(w, w, x, y) for w in SCALES) / 4),
    hidden=(40,) * 3,
    points=8000,
)

EASY_POISSON = PDE(
    box={"x": (0, 1), "y": (0, 1)},
    terms=[
        Term(poisson, lambda x, y: 2 * pi**2 * mode(1, 1, x, y)),
        on_the_boundary(count=150),
    ],
    judge=ClosedForm(lambda x, y: mode(1, 1, x, y)),
    hidden=(20,) * 3,
    points=3000,
)
