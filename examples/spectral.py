"""Periodic equations on [−1, 1) × [0, 1], by Fourier modes and the ETDRK4 scheme."""

import numpy as np

TIMES, PLACES = np.linspace(0, 1, 101), np.linspace(-1, 1, 512, endpoint=False)
# A kink's spectrum decays slowly, so the initial value is transformed on a grid this
# fine. On the grid of the solve, aliasing would be the largest error.
_FINE = 2**20


def etdrk4(linear, nonlinear, initial, modes, steps):
    """Solve û_t = linear(ik)·û + nonlinear(ik, u), from u = initial(x).

    Returns `TIMES`, `PLACES` and u on their grid. `modes` is a multiple of the number
    of places, and `steps` of the number of intervals between the times.
    """
    ik, dt = 1j * np.pi * np.arange(modes // 2 + 1), 1 / steps
    z = dt * linear(ik)

    def smooth(fn):
        """dt·fn(z) as a mean over a circle, which avoids cancellation near zero."""
        circle = np.exp(2j * np.pi * (np.arange(32) + 0.5) / 32)
        return dt * fn(z[:, None] + circle).mean(axis=1)

    whole, half = np.exp(z), np.exp(z / 2)
    stage = smooth(lambda z: (np.exp(z / 2) - 1) / z)
    first = smooth(lambda z: (np.exp(z) * (z**2 - 3 * z + 4) - z - 4) / z**3)
    middle = smooth(lambda z: 2 * (np.exp(z) * (z - 2) + z + 2) / z**3)
    last = smooth(lambda z: (np.exp(z) * (4 - z) - z**2 - 3 * z - 4) / z**3)

    def source(spectrum):
        return nonlinear(ik, np.fft.irfft(spectrum))

    fine = initial(np.linspace(-1, 1, _FINE, endpoint=False))
    spectrum, frames = np.fft.rfft(fine)[: len(ik)] * modes / _FINE, [initial(PLACES)]
    for step in range(1, steps + 1):
        k1 = source(spectrum)
        k2 = source(midway := half * spectrum + stage * k1)
        k3 = source(half * spectrum + stage * k2)
        k4 = source(half * midway + stage * (2 * k3 - k1))
        spectrum = whole * spectrum + first * k1 + middle * (k2 + k3) + last * k4
        if step % (steps // (len(TIMES) - 1)) == 0:
            frames.append(np.fft.irfft(spectrum)[:: modes // len(PLACES)])
    return TIMES, PLACES, np.stack(frames)
