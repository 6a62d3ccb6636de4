"""NIST's Statistical Reference Datasets, against their certified parameters."""

import re

import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from jax.numpy import cos, exp, pi, sin
from numpy.testing import assert_allclose

import curvax as cx


def rational(b, x):
    return jnp.polyval(b[3::-1], x) / (1 + x * jnp.polyval(b[:3:-1], x))


def gauss(b, x):
    peaks = (b[i] * exp(-((x - b[i + 1]) ** 2) / b[i + 2] ** 2) for i in (2, 5))
    return b[0] * exp(-b[1] * x) + sum(peaks)


def exponentials(b, x):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def enso(b, x):
    waves = [(12, b[1], b[2]), b[3:6], b[6:9]]
    return b[0] + sum(
        c * cos(2 * pi * x / period) + s * sin(2 * pi * x / period)
        for period, c, s in waves
    )


MODELS = {
    "Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss1": gauss,
    "Gauss2": gauss,
    "Hahn1": rational,
    "Lanczos1": exponentials,
    "Lanczos3": exponentials,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Nelson": lambda b, x, z: b[0] - b[1] * x * exp(-b[2] * z),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / pi,
    "Thurber": rational,
}


@pytest.mark.parametrize("name", MODELS)
def test_six_certified_digits_from_both_starts(name, reference_data):
    text = (reference_data / "nist" / f"{name}.dat").read_text()
    rows = re.findall(r"^\s*b\d+ =(.*)$", text, re.MULTILINE)
    *starts, certified, _ = np.loadtxt(rows).T
    y, *x = np.loadtxt(text.rsplit("Data:", 1)[1].splitlines()[1:]).T
    y = np.log(y) if name == "Nelson" else y

    def residuals(b, _):
        return MODELS[name](b, *x) - y

    for start in starts:
        solution = optx.least_squares(residuals, cx.HFNGD(), start, max_steps=2000)
        assert_allclose(solution.value, certified, rtol=1e-6)
