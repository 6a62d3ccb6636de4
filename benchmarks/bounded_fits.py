"""Bounded and robust fits against SciPy and NLSQ: `python -m benchmarks.bounded_fits`.

Pass `peaks` or `nonnegative` to run one half. Every time includes compilation. A peer
that loops over the fits is timed on the first `--sample` of them, and its time after
the first fit is scaled up to all.
"""

import argparse
import logging
import time

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import scipy.optimize

import curvax as cx

from .measuring import in_own_process
from .tables import Table

X, NOISE = np.linspace(0, 10, 200), 0.1
START, LOWER, UPPER = (
    np.array([2.0, 5, 1, 0.5, 0]),
    np.array([0.0, 0, 0.1, 0, -1]),
    np.array([20.0, 10, 5, 5, 1]),
)


def peak(xp, x, height, centre, width, level, slope):
    return height * xp.exp(-(((x - centre) / width) ** 2) / 2) + level + slope * x


def spectra(count):
    """One point in twenty is an outlier. A level near zero often ends on its bound."""
    rng = np.random.default_rng(0)
    truth = rng.uniform([1, 4, 0.4, 0, -0.05], [5, 6, 1.2, 0.3, 0.05], (count, 5))
    sizes = np.where(rng.random((count, len(X))) < 0.05, 20 * NOISE, NOISE)
    return peak(np, X, *truth.T[..., None]) + rng.normal(0, sizes)


def our_peaks(data):
    loss, options = cx.SoftL1Loss(NOISE), {"lower": LOWER, "upper": UPPER}

    def residuals(p, data):
        return peak(jnp, X, *p) - data

    def fit(data):
        solver = cx.HFNGD(loss=loss)
        found = optx.least_squares(residuals, solver, START, data, options, throw=False)
        errors = cx.standard_errors(residuals, found.value, data, options, loss=loss)
        return jnp.where(
            found.result == optx.RESULTS.successful, found.value, jnp.nan
        ), errors

    values, _ = jax.block_until_ready(jax.lax.map(fit, data))
    return np.asarray(values)


def _looped(curve_fit, xp):
    def model(x, height, centre, width, level, slope):
        return peak(xp, x, height, centre, width, level, slope)

    settings = {"bounds": (LOWER, UPPER), "loss": "soft_l1", "f_scale": NOISE}

    def fit(data):
        values, _ = curve_fit(model, X, data, START, **settings)
        return values

    return fit


def time_peaks(name, count, sample):
    jax.config.update("jax_enable_x64", True)
    data = spectra(count)
    if name == "NLSQ":
        import nlsq

        logging.disable()  # It would print several lines for every fit.
    began = time.perf_counter()
    if name == "HFNGD":
        return our_peaks(data), time.perf_counter() - began
    if name == "NLSQ":
        fit = _looped(nlsq.CurveFit().curve_fit, jnp)
    else:
        fit = _looped(scipy.optimize.curve_fit, np)
    values, first = [fit(data[0])], time.perf_counter() - began
    values += map(fit, data[1:sample])
    rest = time.perf_counter() - began - first
    return np.array(values), first + rest * (count - 1) / (sample - 1)


def run_peaks(sample, count=10_000):
    """A fit *agrees* if its loss is within 1e-6 of the least that any solver finds."""
    names, data = ("HFNGD", "SciPy", "NLSQ"), spectra(count)[:sample]
    runs = [in_own_process(time_peaks, name, count, sample) for name in names]
    residuals = [peak(np, X, *p[:sample].T[..., None]) - data for p, _ in runs]
    losses = np.sum(np.hypot(1, np.array(residuals) / NOISE) - 1, axis=-1)
    agree = np.sum(losses <= (1 + 1e-6) * np.nanmin(losses, axis=0), axis=1)
    table = Table("peaks", "solver", "seconds", f"agree, of {sample:,}", "failures")
    for name, (values, seconds), hits in zip(names, runs, agree, strict=True):
        table.add(name, f"{seconds:.1f}", hits, np.isnan(values[:, 0]).sum())


NONNEGATIVE = {
    "HFNGD": lambda a, b: (
        optx.least_squares(
            lambda y, args: args[0] @ y - args[1],
            cx.HFNGD(),
            jnp.zeros(a.shape[1]),
            (a, b),
            {"lower": 0},
        ).value
    ),
    "nnls": lambda a, b: scipy.optimize.nnls(a, b)[0],
    "lsq_linear, LSMR": lambda a, b: (
        scipy.optimize.lsq_linear(a, b, (0, np.inf), lsq_solver="lsmr").x
    ),
    "lsq_linear": lambda a, b: scipy.optimize.lsq_linear(a, b, (0, np.inf)).x,
}


def time_nonnegative(name, m=20_000, n=2000):
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    a = rng.normal(size=(m, n))
    b = a @ rng.normal(size=n) + rng.normal(size=m)
    began = time.perf_counter()
    y = np.asarray(NONNEGATIVE[name](a, b))
    return time.perf_counter() - began, np.sum((a @ y - b) ** 2) / 2


def run_nonnegative():
    table = Table("nonnegative", "solver", "seconds", "loss")
    for name in NONNEGATIVE:
        seconds, loss = in_own_process(time_nonnegative, name)
        table.add(name, f"{seconds:.1f}", f"{loss:.10g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["peaks", "nonnegative"])
    parser.add_argument("--sample", type=int, default=500)
    chosen = parser.parse_args()
    if chosen.part != "nonnegative":
        run_peaks(chosen.sample)
    if chosen.part != "peaks":
        run_nonnegative()
