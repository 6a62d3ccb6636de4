"""Train one problem with one solver, in a process of its own, against the clock."""

import functools
import importlib
import json
import time

import jax
import numpy as np
import optimistix as optx

import curvax as cx
from examples import (
    allen_cahn,
    hard,
    klein_gordon,
    kovasznay,
    poisson,
    reaction,
    vorticity,
    wave,
)
from examples.networks import nested_laplacian

from . import curvature_peers, optax_peers
from .measuring import Clock, Worker, peak_gib
from .tables import RESULTS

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
    **{f"hard-{name}": pde.problem for name, pde in hard.PDES.items()},
}
SAMPLERS = {f"hard-{name}": pde.sample for name, pde in hard.PDES.items()}
OTHER_ERRORS = {"vorticity": {"Re = 500": vorticity.error_at_500}}


def _trained(solver, residuals, params, args, watch, **training):
    def callback(run):
        return watch(run.value, run.history["num_cg_steps"][-1])

    cx.train(
        residuals,
        solver,
        params,
        args,
        max_steps=None,
        callback=callback,
        progress=False,
        **training,
    )


def _iterated(iterates, residuals, params, args, watch):
    any(watch(y, 0) for y in iterates(residuals, params, args))


# The paper's cap for Kovasznay flow is 1. With `residual_rtol=0` no run stops early.
OURS = {
    "HFNGD": cx.HFNGD(),
    "HFNGD-fresh": cx.HFNGD(),  # On fresh points, for a problem in `SAMPLERS`.
    "HFNGD-long": cx.HFNGD(residual_rtol=0),
    "paper": cx.HFNGD.paper(1.0, residual_rtol=0),
    "UGNNG": cx.HFNGD.ugnng(1.0, residual_rtol=0),
    "DGNNG": cx.HFNGD.dgnng(1.0, residual_rtol=0),
}
PEERS = optax_peers.SOLVERS | curvature_peers.SOLVERS
SOLVERS = {
    **{name: functools.partial(_trained, x) for name, x in OURS.items()},
    **{name: functools.partial(_iterated, x) for name, x in PEERS.items()},
}


def _run(problem, solver, seed, goal, send):
    """Send the result so far, whenever the error has been measured."""
    jax.config.update("jax_enable_x64", True)
    if package := curvature_peers.PACKAGES.get(solver.split("-")[0]):
        importlib.import_module(package)  # Before the clock starts, as curvax is.
    residuals, params, args, error = PROBLEMS[problem](jax.random.key(seed))
    errors = {"": error} | OTHER_ERRORS.get(problem.removesuffix("-paper"), {})
    errors = {name: jax.jit(fn) for name, fn in errors.items()}
    curve, clock, times = [], Clock(), []

    def measure(y, elapsed, cg_steps):
        found = {name: float(fn(y)) for name, fn in errors.items()}
        curve.append((elapsed, found.pop(""), cg_steps))
        result = {
            "curve": curve,
            "compiling": clock.compiling,
            "seconds_a_call": float(np.median(np.diff(times))) if times[1:] else np.nan,
            "peak_gib": peak_gib(),
            "other": found,
            "device": jax.local_devices()[0].device_kind,
        }
        send(result)

    def watch(y, cg_steps):
        jax.block_until_ready(y)
        times.append(elapsed := clock.stop())
        # Measuring after each of a peer's quick steps would take longer than they do.
        if elapsed > curve[-1][0] + 0.01 * min(elapsed, 30) or solver in OURS:
            measure(y, elapsed, cg_steps)
        clock.start()
        return curve[-1][1] <= goal

    fresh = {"resample": jax.jit(SAMPLERS[problem])} if solver == "HFNGD-fresh" else {}
    measure(params, 0.0, 0)
    clock.start()
    SOLVERS[solver](residuals, params, args, watch, **fresh)


def race(problem, solver, seed, seconds, goal=0.0, resume=False):
    """A curve of (seconds, error, CG steps so far), and what the run cost.

    The clock counts tracing and compilation, but not the measuring of the error.
    Each result is saved as it arrives, and `resume` reads a saved one back.
    """
    path = RESULTS / f"{problem}-{solver}-{seed}-{seconds:.0f}s-{goal:g}.json"
    if not (resume and path.exists()):
        with Worker(_run, problem, solver, seed, goal) as worker:
            if not (result := worker.receive()):
                raise RuntimeError("The problem itself does not fit in memory.")
            while later := worker.receive(seconds - result["curve"][-1][0] + 1):
                if later["curve"][-1][0] > seconds:
                    break
                result = later
        RESULTS.mkdir(exist_ok=True)
        path.write_text(json.dumps(result | {"failure": worker.failure}))
    return json.loads(path.read_text())


def one_call(problem, seed, x64=True, **settings):
    """The seconds that `optimistix.least_squares` takes, its error and its steps."""
    jax.config.update("jax_enable_x64", x64)
    residuals, params, args, error = PROBLEMS[problem](jax.random.key(seed))
    jax.block_until_ready((params, args))
    began = time.perf_counter()
    fit = optx.least_squares(residuals, cx.HFNGD(), params, args, **settings)
    jax.block_until_ready(fit.value)
    seconds = time.perf_counter() - began
    return seconds, float(error(fit.value)), int(fit.stats["num_steps"])


def time_to(result, goal):
    return next((t for t, error, _ in result["curve"] if error <= goal), float("inf"))


def least_error(result):
    return float(np.nanmin([error for _, error, _ in result["curve"]]))
