"""Right answers and wrong successes from far starts: `python -m benchmarks.starts`.

An answer is right if it is reported as a success and its loss is within 0.1% of that
of the fit from the truth. A success is wrong if SciPy, started from it, lowers the loss
by 1%, or if it lies on a plateau, where an unknown has no effect. Every solver has its
default settings and cap. Levenberg-Marquardt, which has no default tolerance, gets
√eps, and that times the noise. SciPy always iterates in float64, so it runs once.
"""

import argparse
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from scipy.optimize import least_squares

import curvax as cx

from .curves import CURVES
from .tables import Table


def residuals_of(curve, seed=0):
    data = curve.data(seed)
    return lambda p: curve.model(np, p, curve.x) - data


def by_scipy(residuals, start):
    """The value, the loss and whether `trf` reports success."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            fit = least_squares(residuals, np.asarray(start, float))
        except ValueError:  # The residual or the Jacobian is not finite.
            return start, np.inf, False
    return fit.x, fit.cost, fit.success


def by_optimistix(solver, curve, starts, dtype, seed=0):
    """The values, and whether each is reported as a success."""
    x, data = curve.x.astype(dtype), curve.data(seed).astype(dtype)

    def fit(start):
        solution = optx.least_squares(
            lambda p, _: curve.model(jnp, p, x) - data, solver, start, throw=False
        )
        return solution.value, solution.result == optx.RESULTS.successful

    with jax.enable_x64(np.dtype(dtype) == np.float64):
        return jax.device_get(jax.jit(jax.vmap(fit))(starts.astype(dtype)))


def on_plateau(residuals, value):
    """Whether a change of 1% in some unknown moves the residual by next to nothing."""
    moves = [residuals(value * (1 + 0.01 * e)) for e in np.eye(len(value))]
    changes = np.linalg.norm(moves - residuals(value), axis=1)
    return np.any(changes < 1e-8 * np.linalg.norm(residuals(value)))


def judge(curve, values, succeeded, seed=0):
    """Which answers are right, and which are wrong successes."""
    residuals, values = residuals_of(curve, seed), np.asarray(values, float)
    with np.errstate(all="ignore"):
        losses = np.array([np.sum(residuals(value) ** 2) / 2 for value in values])
        right = succeeded & (losses < 1.001 * by_scipy(residuals, curve.truth)[1])
        wrong = np.zeros_like(right)
        for i in np.flatnonzero(succeeded & ~right):
            lowered = by_scipy(residuals, values[i])[1] < 0.99 * losses[i]
            wrong[i] = lowered or on_plateau(residuals, values[i])
    return right, wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    columns = "HFNGD", "HFNGD, float32", "SciPy", "LM", "LM, float32"
    table = Table("starts", "model: right (wrong successes)", *columns)
    for name, curve in CURVES.items():
        seed = options.seed
        starts, residuals = (
            curve.starts(options.starts, seed),
            residuals_of(curve, seed),
        )
        values, _, flags = zip(*(by_scipy(residuals, y) for y in starts), strict=True)
        ours, theirs = [], [(values, np.array(flags))]
        for dtype in "float64", "float32":
            rtol = float(np.finfo(dtype).eps) ** 0.5
            peer = optx.LevenbergMarquardt(rtol, rtol * curve.noise())
            ours.append(by_optimistix(cx.HFNGD(), curve, starts, dtype, seed))
            theirs.append(by_optimistix(peer, curve, starts, dtype, seed))
        verdicts = (judge(curve, *outcome, seed) for outcome in ours + theirs)
        table.add(
            name, *(f"{right.sum()} ({wrong.sum()})" for right, wrong in verdicts)
        )


if __name__ == "__main__":
    main()
