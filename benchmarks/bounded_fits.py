"""Bounded and robust fits against SciPy and NLSQ: `python -m benchmarks.bounded_fits`.

Pass `peaks`, `nonnegative` or `nist` to run one part. The first two count compilation.
A peer that loops over the fits is timed on the first `--sample` of them, and its time
after the first fit is scaled up to all. NIST's files are found as in `benchmarks.fits`.
"""

import argparse
import functools
import logging
import os
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import scipy.optimize

import curvax as cx

from . import nist
from .measuring import Worker, in_own_process, seconds_of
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


def time_nonnegative(name, send, m=20_000, n=2000):
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    a = rng.normal(size=(m, n))
    b = a @ rng.normal(size=n) + rng.normal(size=m)
    send("started")
    began = time.perf_counter()
    y = np.asarray(NONNEGATIVE[name](a, b))
    send((time.perf_counter() - began, np.sum((a @ y - b) ** 2) / 2))


def run_nonnegative():
    table = Table("nonnegative", "solver", "seconds", "loss")
    limit = None
    for name in NONNEGATIVE:
        with Worker(time_nonnegative, name) as worker:
            worker.receive()
            if outcome := worker.receive(limit):
                table.add(name, f"{outcome[0]:.1f}", f"{outcome[1]:.10g}")
                limit = limit or 2.5 * outcome[0]
            else:
                table.add(name, f"over {limit:.0f}", "")


def time_small_fit(path):
    """Compiled, from each start. SciPy gets the compiled residual and Jacobian."""
    residuals, starts, data, *_ = nist.load(path)
    data = jax.device_put(data)
    settings = {"args": data, "max_steps": 2000, "throw": False}
    ours = jax.jit(
        lambda y: optx.least_squares(residuals, cx.HFNGD(), y, **settings).value
    )
    value, jacobian = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))

    def theirs(method, y):
        return scipy.optimize.least_squares(
            lambda y: np.array(value(y, data)),
            y,
            lambda y: np.array(jacobian(y, data)),
            method=method,
        ).x

    calls = ours, functools.partial(theirs, "trf"), functools.partial(theirs, "lm")
    return [[seconds_of(functools.partial(f, y), 5)[1] for f in calls] for y in starts]


def run_nist():
    jax.config.update("jax_enable_x64", True)
    table = Table("small-fits", "problem", "start", "HFNGD, ms", "`trf`", "`lm`")
    for path in sorted(Path(os.environ["CURVAX_REFERENCE_DATA"], "nist").glob("*.dat")):
        for start, times in enumerate(time_small_fit(path), 1):
            table.add(path.stem, start, *(f"{1e3 * x:.2f}" for x in times))


if __name__ == "__main__":
    parts = {"peaks": lambda: run_peaks(chosen.sample)}
    parts |= {"nonnegative": run_nonnegative, "nist": run_nist}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    parser.add_argument("--sample", type=int, default=500)
    chosen = parser.parse_args()
    for part in chosen.parts or parts:
        parts[part]()
