"""The Allen-Cahn equation, solved by Fourier modes and the ETDRK4 scheme."""

import functools

import numpy as np

DIFFUSION, REACTION = 1e-4, 5.0


@functools.cache
def reference(modes=4096, steps=1000):
    """u at 101 times in [0, 1] and 512 points in [−1, 1), as t, x and a t × x array."""
    x, dt = np.linspace(-1, 1, modes, endpoint=False), 1 / steps
    z = -dt * DIFFUSION * (np.pi * np.arange(modes // 2 + 1)) ** 2

    def smooth(fn):
        """dt·fn(z) as a mean over a circle, which avoids cancellation near zero."""
        circle = np.exp(2j * np.pi * (np.arange(32) + 0.5) / 32)
        return dt * fn(z[:, None] + circle).mean(axis=1).real

    whole, half = np.exp(z), np.exp(z / 2)
    stage = smooth(lambda z: (np.exp(z / 2) - 1) / z)
    first = smooth(lambda z: (np.exp(z) * (z**2 - 3 * z + 4) - z - 4) / z**3)
    middle = smooth(lambda z: 2 * (np.exp(z) * (z - 2) + z + 2) / z**3)
    last = smooth(lambda z: (np.exp(z) * (4 - z) - z**2 - 3 * z - 4) / z**3)

    def source(spectrum):
        u = np.fft.irfft(spectrum)
        return np.fft.rfft(REACTION * u * (1 - u * u))

    spectrum, frames = np.fft.rfft(x**2 * np.cos(np.pi * x)), []
    for step in range(steps + 1):
        if step % (steps // 100) == 0:
            frames.append(np.fft.irfft(spectrum)[:: modes // 512])
        k1 = source(spectrum)
        k2 = source(midway := half * spectrum + stage * k1)
        k3 = source(half * spectrum + stage * k2)
        k4 = source(half * midway + stage * (2 * k3 - k1))
        spectrum = whole * spectrum + first * k1 + middle * (k2 + k3) + last * k4
    return np.linspace(0, 1, 101), x[:: modes // 512], np.stack(frames)
