"""Ten common curve models, with noisy data and starts far from the truth."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Curve(NamedTuple):
    model: Callable  # (xp, unknowns, x) -> values, where xp is NumPy or jax.numpy
    truth: tuple
    x: np.ndarray

    def noise(self):
        """1% of the truth's root mean square."""
        return 0.01 * float(np.mean(self.model(np, self.truth, self.x) ** 2)) ** 0.5

    def data(self, seed=0):
        draws = np.random.default_rng(seed).normal(size=self.x.shape)
        return self.model(np, self.truth, self.x) + self.noise() * draws

    def starts(self, count, seed=0):
        """Each unknown is log-uniform within a factor of 30 of its true value."""
        powers = np.random.default_rng(seed).uniform(-1, 1, (count, len(self.truth)))
        return 30**powers * np.array(self.truth)


CURVES = {
    "decay": Curve(
        lambda xp, p, x: p[0] * xp.exp(-p[1] * x) + p[2],
        (2.5, 1.3, 0.5),
        np.linspace(0, 4, 50),
    ),
    "two decays": Curve(
        lambda xp, p, x: p[0] * xp.exp(-p[1] * x) + p[2] * xp.exp(-p[3] * x),
        (3, 2, 1.5, 0.25),
        np.linspace(0, 10, 80),
    ),
    "stretched decay": Curve(
        lambda xp, p, x: p[0] * xp.exp(-((x / p[1]) ** p[2])),
        (100, 20, 0.7),
        np.linspace(0.5, 100, 50),
    ),
    "Gaussian peak": Curve(
        lambda xp, p, x: p[0] * xp.exp(-(((x - p[1]) / p[2]) ** 2) / 2) + p[3],
        (5, 4, 0.8, 1),
        np.linspace(0, 10, 100),
    ),
    "Lorentzian peak": Curve(
        lambda xp, p, x: p[0] / (1 + ((x - p[1]) / p[2]) ** 2),
        (40, 550, 20),
        np.linspace(400, 700, 100),
    ),
    "logistic": Curve(
        lambda xp, p, x: p[0] / (1 + xp.exp(-p[1] * (x - p[2]))),
        (10, 1.2, 5),
        np.linspace(0, 10, 50),
    ),
    "Hill": Curve(
        lambda xp, p, x: p[0] / (1 + (p[1] / x) ** p[2]),
        (100, 3, 1.5),
        np.geomspace(0.1, 100, 30),
    ),
    "saturation": Curve(
        lambda xp, p, x: p[0] * (1 - xp.exp(-p[1] * x)),
        (200, 0.5),
        np.linspace(0.5, 10, 20),
    ),
    "Michaelis-Menten": Curve(
        lambda xp, p, x: p[0] * x / (p[1] + x), (0.02, 150), np.linspace(10, 1000, 25)
    ),
    "power law": Curve(
        lambda xp, p, x: p[0] * x ** p[1] + p[2], (3, 0.6, 2), np.linspace(1, 50, 40)
    ),
}
