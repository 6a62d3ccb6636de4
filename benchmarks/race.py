"""Train one problem with one solver, in a process of its own, against the clock."""

import functools
import json
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import optax

import curvax as cx
from examples import kovasznay, poisson, reaction, wave
from examples.networks import nested_laplacian

RESULTS = Path("results")

PROBLEMS = {
    "kovasznay": kovasznay.problem,
    "kovasznay-nested": functools.partial(
        kovasznay.problem, derivatives=nested_laplacian
    ),
    "poisson": poisson.problem,
    "reaction": reaction.problem,
    "wave": wave.problem,
}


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


def lbfgs(residuals, params, args, steps_at_once=10):
    """optax's L-BFGS with memory 50, and its own line search."""
    optimiser = optax.lbfgs(memory_size=50)

    @functools.partial(jax.jit, donate_argnums=1)
    def advance(y, state, args):
        def loss(y):
            return optax.tree.norm(residuals(y, args), squared=True) / 2

        def step(_, carry):
            y, state = carry
            value, grad = optax.value_and_grad_from_state(loss)(y, state=state)
            update, state = optimiser.update(
                grad, state, y, value=value, grad=grad, value_fn=loss
            )
            return optax.apply_updates(y, update), state

        return jax.lax.fori_loop(0, steps_at_once, step, (y, state))

    # Weak types in the first state would cost the peer a second compilation.
    strong = functools.partial(jax.tree.map, lambda x: x.astype(x.dtype))
    y, state = params, jax.jit(lambda y: strong(optimiser.init(y)))(params)
    while True:
        y, state = advance(y, state, args)
        yield y, 0


# The paper's cap for Kovasznay flow is 1. With `residual_rtol=0` no run stops early.
SOLVERS = {
    "HFNGD": functools.partial(hfngd, cx.HFNGD(residual_rtol=0)),
    "L-BFGS": lbfgs,
    "paper": functools.partial(hfngd, cx.HFNGD.paper(1.0, residual_rtol=0)),
    "UGNNG": functools.partial(hfngd, cx.HFNGD.ugnng(1.0, residual_rtol=0)),
    "DGNNG": functools.partial(hfngd, cx.HFNGD.dgnng(1.0, residual_rtol=0)),
}


def _run(problem, solver, seed, seconds, goal):
    jax.config.update("jax_enable_x64", True)
    residuals, params, args, error = PROBLEMS[problem](jax.random.key(seed))
    error = jax.jit(error)
    curve, elapsed = [(0.0, float(error(params)), 0)], 0.0
    resumed = time.perf_counter()
    for y, cg_steps in SOLVERS[solver](residuals, params, args):
        jax.block_until_ready(y)
        elapsed += time.perf_counter() - resumed
        if elapsed > seconds:
            break
        curve.append((elapsed, float(error(y)), cg_steps))
        if curve[-1][1] <= goal:
            break
        resumed = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"curve": curve, "peak_gib": peak}


def race(problem, solver, seed, seconds, goal=0.0, resume=False):
    """Rows of (seconds, error, CG steps so far), and the process's peak memory.

    The clock counts tracing and compilation, but not the measuring of the error.
    Each result is saved as it arrives, and `resume` reads a saved one back.
    """
    path = RESULTS / f"{problem}-{solver}-{seed}-{seconds:.0f}s.json"
    if not (resume and path.exists()):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            result = pool.submit(_run, problem, solver, seed, seconds, goal).result()
        RESULTS.mkdir(exist_ok=True)
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def time_to(result, goal):
    return next((t for t, error, _ in result["curve"] if error <= goal), float("inf"))
