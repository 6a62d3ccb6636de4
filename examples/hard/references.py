"""Solutions of Burgers' equation and of KdV, as t, x and a t × x array in float64."""

import functools

import numpy as np

from ..spectral import PLACES, TIMES, etdrk4

VISCOSITY, DISPERSION = 0.01 / np.pi, 0.022**2


@functools.cache
def cole_hopf(nodes=150):
    """Burgers' equation by the Cole-Hopf transform and Gauss-Hermite quadrature."""
    z, weights = np.polynomial.hermite.hermgauss(nodes)

    def at(t):
        angle = np.pi * (PLACES[:, None] - np.sqrt(4 * VISCOSITY * t) * z)
        heat = weights * np.exp(-np.cos(angle) / (2 * np.pi * VISCOSITY))
        return -np.average(np.sin(angle), axis=1, weights=heat)

    return TIMES, PLACES, np.stack([at(t) for t in TIMES])


@functools.cache
def spectral_kdv(modes=512, steps=5000):
    return etdrk4(
        lambda ik: -DISPERSION * ik**3,
        lambda ik, u: -ik / 2 * np.fft.rfft(u * u),
        lambda x: np.cos(np.pi * x),
        modes,
        steps,
    )
