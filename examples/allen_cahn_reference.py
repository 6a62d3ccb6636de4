"""The Allen-Cahn equation, solved by Fourier modes and the ETDRK4 scheme."""

import functools

import numpy as np

from .spectral import etdrk4

DIFFUSION, REACTION = 1e-4, 5.0


@functools.cache
def reference(modes=4096, steps=1000):
    """u at 101 times in [0, 1] and 512 points in [−1, 1), as t, x and a t × x array."""
    return etdrk4(
        lambda ik: DIFFUSION * ik**2,
        lambda ik, u: np.fft.rfft(REACTION * u * (1 - u * u)),
        lambda x: x**2 * np.cos(np.pi * x),
        modes,
        steps,
    )
