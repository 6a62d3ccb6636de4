"""Train one problem with one solver, in a process of its own, against the clock."""

import functools
import json
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

import curvax as cx
from examples import (
    allen_cahn,
    klein_gordon,
    kovasznay,
    poisson,
    reaction,
    vorticity,
    wave,
)
from examples.networks import nested_laplacian

from . import curvature_peers, optax_peers

RESULTS = Path("results")

EXAMPLES = {
    "kovasznay": kovasznay,
    "klein-gordon": klein_gordon,
    "poisson": poisson,
    "allen-cahn": allen_cahn,
    "vorticity": vorticity,
}
PROBLEMS = {
    **{name: example.problem for name, example in EXAMPLES.items()},
    **{
        f"{name}-paper": functools.partial(example.problem, **example.PAPER)
        for name, example in EXAMPLES.items()
    },
    "kovasznay-nested": functools.partial(
        kovasznay.problem, derivatives=nested_laplacian
    ),
    "reaction": reaction.problem,
    "wave": wave.problem,
}
OTHER_ERRORS = {"vorticity": {"Re = 500": vorticity.error_at_500}}


def hfngd(solver, residuals, params, args):
    """Yield the best iterate and the CG steps so far, step by step."""

    def fn(y, args):
        return residuals(y, args), None

    tags = frozenset()
    start = jax.jit(lambda y, args: solver.init(fn, y, args, {}, None, None, tags))
    y, state = params, start(params, args)
    while not solver.terminate(fn, y, args, {}, state, tags)[0]:
        y, state, aux = solver.step(fn, y, args, {}, state, tags)
        best, _, stats = solver.postprocess(fn, y, aux, args, {}, state, tags, None)
        yield best, int(stats["num_cg_steps"])


# The paper's cap for Kovasznay flow is 1. With `residual_rtol=0` no run stops early.
SOLVERS = {
    "HFNGD": functools.partial(hfngd, cx.HFNGD()),
    "HFNGD-long": functools.partial(hfngd, cx.HFNGD(residual_rtol=0)),
    "paper": functools.partial(hfngd, cx.HFNGD.paper(1.0, residual_rtol=0)),
    "UGNNG": functools.partial(hfngd, cx.HFNGD.ugnng(1.0, residual_rtol=0)),
    "DGNNG": functools.partial(hfngd, cx.HFNGD.dgnng(1.0, residual_rtol=0)),
    **optax_peers.SOLVERS,
    **curvature_peers.SOLVERS,
}


def peak_gib():
    """The most memory that this process has held on its accelerator, or its host."""
    host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("peak_bytes_in_use", host) / 2**30


def _run(problem, solver, seed, seconds, goal):
    jax.config.update("jax_enable_x64", True)
    residuals, params, args, error = PROBLEMS[problem](jax.random.key(seed))
    error, last = jax.jit(error), params
    curve, times = [(0.0, float(error(params)), 0)], [0.0]
    resumed = time.perf_counter()
    for y, cg_steps in SOLVERS[solver](residuals, params, args):
        jax.block_until_ready(y)
        elapsed = times[-1] + time.perf_counter() - resumed
        times.append(elapsed)
        if elapsed > seconds:
            break
        # Measuring after each of a peer's quick steps would take longer than they do.
        if elapsed > curve[-1][0] + 0.01 * min(elapsed, 30):
            curve.append((elapsed, float(error(y)), cg_steps))
            last = y
        if curve[-1][1] <= goal:
            break
        resumed = time.perf_counter()
    others = OTHER_ERRORS.get(problem.removesuffix("-paper"), {})
    at_once = optax_peers.STEPS_AT_ONCE if solver in optax_peers.SOLVERS else 1
    return {
        "curve": curve,
        "first_result": times[1],
        "seconds_a_step": float(np.median(np.diff(times[1:]))) / at_once,
        "peak_gib": peak_gib(),
        "other": {name: float(fn(last)) for name, fn in others.items()},
        "device": jax.local_devices()[0].device_kind,
    }


def in_own_process(fn, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def race(problem, solver, seed, seconds, goal=0.0, resume=False):
    """Rows of (seconds, error, CG steps so far), and the process's peak memory.

    The clock counts tracing and compilation, but not the measuring of the error.
    Each result is saved as it arrives, and `resume` reads a saved one back.
    """
    path = RESULTS / f"{problem}-{solver}-{seed}-{seconds:.0f}s-{goal:g}.json"
    if not (resume and path.exists()):
        result = in_own_process(_run, problem, solver, seed, seconds, goal)
        RESULTS.mkdir(exist_ok=True)
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def time_to(result, goal):
    return next((t for t, error, _ in result["curve"] if error <= goal), float("inf"))


def least_error(result):
    return float(np.nanmin([error for _, error, _ in result["curve"]]))


def row(cells):
    """A row of a Markdown table."""
    return "| " + " | ".join(cells) + " |"
