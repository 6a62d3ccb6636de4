"""The problems by which the field judges optimisers: `python -m examples.hard NAME`.

Each has `problem(key, hidden=..., points=...)`, `sample(key, points=...)` and
`draw(params, path)`.
"""

from . import cavity, elliptic, evolution
from .tailored import TAILORED

PDES = {
    "burgers": evolution.BURGERS,
    "convection": evolution.CONVECTION,
    "wave": evolution.WAVE,
    "helmholtz": elliptic.HELMHOLTZ,
    "allen-cahn": evolution.ALLEN_CAHN,
    "kdv": evolution.KDV,
    "multiscale-poisson": elliptic.MULTISCALE_POISSON,
    "cavity": cavity.CAVITY,
    "easy-poisson": elliptic.EASY_POISSON,
}
PDES |= {f"{name}-tailored": pde for name, pde in TAILORED.items()}
