"""Curve fits against optimistix's Levenberg-Marquardt: `python -m benchmarks.fits`.

Pass `nist` or `batch` to run one half, and names of NIST's problems to run only those.
NIST's files are read from `nist/` in the folder that CURVAX_REFERENCE_DATA names.

At equal accuracy, each solver gets the loosest tolerance that gives it six digits on as
many fits as any tolerance does. The time to compile includes tracing.
"""

import os
import sys
import time
import timeit
from pathlib import Path

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx

import curvax as cx

from . import nist
from .tables import Table

TOLERANCES = 10.0 ** -np.arange(3, 13)
SOLVERS = {
    "HFNGD": lambda tolerance: cx.HFNGD(tolerance),
    "LM, QR": lambda tolerance: optx.LevenbergMarquardt(tolerance, tolerance),
    "LM, Cholesky": lambda tolerance: optx.LevenbergMarquardt(
        tolerance, tolerance, linear_solver=lx.Normal(lx.Cholesky())
    ),
}


def fitter(name, residuals):
    def fit(start, data, tolerance):
        solution = optx.least_squares(
            residuals,
            SOLVERS[name](tolerance),
            start,
            data,
            max_steps=2000,
            throw=False,
        )
        return solution.value, solution.result == optx.RESULTS.successful

    return fit


def compiled(fn, *args):
    """`fn`, and the seconds that it took to trace and compile."""
    begin = time.perf_counter()
    fn = jax.jit(fn).lower(*args).compile()
    return fn, time.perf_counter() - begin


def seconds(fn, *args, repeat):
    args = jax.device_put(args)
    times = timeit.repeat(
        lambda: jax.block_until_ready(fn(*args)), number=1, repeat=repeat
    )
    return np.median(times)


def solved(outcome, expected, atol=0):
    """How many fits are successes that are right to six digits."""
    value, success = map(np.asarray, outcome)
    return np.sum(success & np.isclose(value, expected, 1e-6, atol).all(axis=-1))


def run_nist(names):
    folder = os.environ.get("CURVAX_REFERENCE_DATA")
    paths = [Path(folder or "", "nist", f"{name}.dat") for name in names or nist.MODELS]
    problems = [nist.load(path) for path in paths if path.exists()]
    if not problems:
        sys.exit("Set CURVAX_REFERENCE_DATA to a folder with NIST's files in nist/.")

    ours, peer = "HFNGD", "LM, QR"
    runs, compiling = {ours: [], peer: []}, {ours: [], peer: []}
    for residuals, starts, data, certified, _ in problems:
        for name in runs:
            fn, took = compiled(fitter(name, residuals), starts[0], data, TOLERANCES[0])
            compiling[name].append(took)
            runs[name] += [(fn, start, data, certified) for start in starts]

    header = (
        "solver",
        "tolerance",
        f"solved, of {len(runs[ours])}",
        "ms",
        "compiling, s",
    )
    table = Table("nist", *header)
    outcomes = {}
    for name, fits in runs.items():
        hits = np.array(
            [
                [solved(fn(y, data, t), best) for fn, y, data, best in fits]
                for t in TOLERANCES
            ]
        )
        loosest = np.argmax(hits.sum(axis=1))
        tolerance = TOLERANCES[loosest]
        times = np.array([seconds(*fit[:3], tolerance, repeat=21) for fit in fits])
        outcomes[name] = times, hits[loosest] == 1
        total = f"{1e3 * times.sum():.1f}", f"{sum(compiling[name]):.1f}"
        table.add(name, f"{tolerance:.0e}", hits[loosest].sum(), *total)

    both = outcomes[ours][1] & outcomes[peer][1]
    times = outcomes[ours][0][both], outcomes[peer][0][both]
    for what, (mine, theirs) in {
        "Time on the runs that both solve": times,
        "Time to compile": (np.array(compiling[ours]), np.array(compiling[peer])),
    }.items():
        low, median, high = np.percentile(mine / theirs, [0, 50, 100])
        print(
            f"{what}, ours over theirs: {mine.sum() / theirs.sum():.2f} in all, "
            f"median {median:.2f}, from {low:.2f} to {high:.2f}"
        )


def run_batch(count=10_000):
    """Fit a·exp(−bt) + c to 32 noisy points, many times over from one start."""
    rng, t = np.random.default_rng(0), np.linspace(0, 4, 32)
    a, b, c = rng.uniform([1, 0.5, -1], [3, 2, 1], (count, 3)).T[..., None]
    data = jnp.asarray(a * np.exp(-b * t) + c + rng.normal(0, 0.02, (count, len(t))))
    start = jnp.array([1.0, 1, 0])

    def residuals(p, data):
        return p[0] * jnp.exp(-p[1] * t) + p[2] - data

    # The answers come from plain Gauss-Newton steps in NumPy, started at the truth.
    for _ in range(30):
        decay = np.exp(-b * t)
        jacobian = np.stack([decay, -a * t * decay, np.ones_like(decay)], axis=1)
        gradient = jacobian @ (a * decay + c - np.asarray(data))[..., None]
        step = np.linalg.solve(jacobian @ jacobian.mT, gradient)
        a, b, c = a - step[:, 0], b - step[:, 1], c - step[:, 2]
    expected = np.hstack([a, b, c])

    header = "solver", "tolerance", f"solved, of {count:,}", "ms", "compiling, s"
    table = Table("many-fits", *header)
    for name in SOLVERS:
        batched = jax.vmap(fitter(name, residuals), (None, 0, None))
        fn, took = compiled(batched, start, data, TOLERANCES[0])
        hits = []
        while len(hits) < len(TOLERANCES) and count not in hits:
            # An offset near zero has no six digits, so it is held to 1e-6.
            outcome = fn(start, data, TOLERANCES[len(hits)])
            hits.append(solved(outcome, expected, [0, 0, 1e-6]))
        tolerance = TOLERANCES[np.argmax(hits)]
        median = seconds(fn, start, data, tolerance, repeat=5)
        table.add(
            name, f"{tolerance:.0e}", max(hits), f"{1e3 * median:.0f}", f"{took:.2f}"
        )


def main(part=None, *names):
    jax.config.update("jax_enable_x64", True)
    # The first solve of a process pays for loading the compiler.
    for name in SOLVERS:
        fitter(name, lambda y, _: y - 1)(jnp.zeros(2), None, 1e-6)
    if part != "nist":
        run_batch()
    if part != "batch":
        run_nist(names)


if __name__ == "__main__":
    main(*sys.argv[1:])
