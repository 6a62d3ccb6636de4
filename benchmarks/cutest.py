"""CUTEst's nonlinear equations, against SciPy and Levenberg-Marquardt.

Run `python -m benchmarks.cutest`, with names of problems to run only those. It takes
every such problem in sif2jax with up to 1,000 unknowns. Each solver gets 2,000 steps,
or 50,000/n for n > 25 unknowns. A problem whose Python loops unroll to more than 1,500
operations takes many minutes to compile, so it is only run by name. Finished problems
are kept in `results/cutest.json`, and not run again.

A solver has *solved* a problem if it ends within the bounds, with a loss no more than
1e-6·max(1, L) above the least loss L that any solver finds. A success is *wrong* if
SciPy, started from it, lowers its loss by 1% and by more than that margin.
"""

import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import scipy.optimize
from matplotlib.figure import Figure

import curvax as cx

from .tables import RESULTS, Table

MOST_UNKNOWNS, MOST_OPERATIONS, MARGIN = 1000, 1500, 1e-6


def step_cap(start):
    return min(2000, 50_000 // start.size)


def by_optimistix(solver, residuals, start, bounds):
    """Levenberg-Marquardt ignores the bounds, and counts only if it ends inside."""
    options = bounds and dict(zip(("lower", "upper"), bounds, strict=True))
    arguments = residuals, solver, start, None, options
    settings = {"max_steps": step_cap(start), "throw": False}
    fit = optx.least_squares.lower(*arguments, **settings).compile()

    def run():
        found = fit(*arguments, **settings)
        return np.asarray(found.value), bool(found.result == optx.RESULTS.successful)

    return run


def by_scipy(residuals, start, bounds):
    """`trf` with JAX's exact Jacobian. It takes no fixed unknowns, so they are cut."""
    lower, upper = np.broadcast_arrays(*(bounds or (-np.inf, np.inf)), start)[:2]
    free = np.flatnonzero(lower < upper)

    def of_free(x):
        return residuals(jnp.asarray(start).at[free].set(x), None)

    value, jacobian = (
        jax.jit(f).lower(start[free]).compile() for f in (of_free, jax.jacfwd(of_free))
    )

    def run(start=start, **tolerances):
        y = np.array(start)
        try:
            found = scipy.optimize.least_squares(
                lambda x: np.array(value(x)),
                y[free],
                lambda x: np.array(jacobian(x)),
                (lower[free], upper[free]),
                **{"max_nfev": step_cap(start)} | tolerances,
            )
        except ValueError, np.linalg.LinAlgError:  # It met a NaN.
            return y, False
        y[free] = found.x
        return y, bool(found.success)

    return run


def measure(problem):
    def residuals(y, _):
        return problem.constraint(y)[0]

    bounds = problem.bounds and tuple(np.asarray(x, float) for x in problem.bounds)
    box = bounds or (-np.inf, np.inf)
    start = np.clip(np.asarray(problem.y0, float), *box)
    evaluate = jax.jit(residuals)

    def loss(y):
        value = float(np.sum(np.square(evaluate(y, None))) / 2)
        return value if np.all(np.clip(y, *box) == y) and value >= 0 else np.inf

    marquardt = optx.LevenbergMarquardt(1e-8, 1e-8)
    runs = {
        "HFNGD": by_optimistix(cx.HFNGD(), residuals, start, bounds),
        "SciPy's trf": (trf := by_scipy(residuals, start, bounds)),
        "Levenberg-Marquardt": by_optimistix(marquardt, residuals, start, bounds),
    }
    outcomes = {}
    for name, run in runs.items():
        began = time.perf_counter()
        y, success = run()
        seconds, wrong = time.perf_counter() - began, False
        if success and MARGIN < loss(y) < np.inf:
            polished = loss(trf(y, ftol=1e-14, xtol=1e-14, gtol=None)[0])
            wrong = polished < min(0.99 * loss(y), loss(y) - MARGIN)
        outcomes[name] = {"loss": loss(y), "seconds": seconds}
        outcomes[name] |= {"success": success, "wrong": bool(wrong)}
    return outcomes


def report(problems):
    """The table, and Dolan and Moré's performance profile of the compiled times."""
    solvers = [*problems[0]]
    loss, seconds, success, wrong = (
        np.array([[problem[name][column] for name in solvers] for problem in problems])
        for column in ("loss", "seconds", "success", "wrong")
    )
    least = loss.min(axis=1, keepdims=True)
    solved = np.isfinite(loss) & (loss <= least + MARGIN * np.maximum(least, 1))
    header = f"solved, of {len(problems)}", "and reported so", "wrong successes"
    table = Table("cutest", "solver", *header)
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes, seconds = figure.subplots(), np.where(solved, seconds, np.inf)
    for index, name in enumerate(solvers):
        own = solved[:, index]
        table.add(name, own.sum(), success[own, index].sum(), wrong[:, index].sum())
        ratios = [*np.sort(seconds[own, index] / seconds[own].min(axis=1)), 1e9]
        counts = [*range(1, own.sum() + 1), own.sum()]
        axes.step(ratios, np.divide(counts, len(problems)), where="post", label=name)
    axes.set(xscale="log", xlim=(1, 1000), ylim=(0, 1), ylabel="share solved")
    axes.set_xlabel("within this factor of the fastest solver's time")
    axes.legend()
    figure.savefig(RESULTS / "cutest.png", dpi=90)


def main(*names):
    jax.config.update("jax_enable_x64", True)
    import sif2jax  # Its data take the precision that is set when it is imported.

    RESULTS.mkdir(exist_ok=True)
    path = RESULTS / "cutest.json"
    done = json.loads(path.read_text()) if path.exists() else {}
    for problem in sif2jax.nonlinear_equations_problems:
        name = problem.name
        if name in done or (
            name not in names if names else problem.y0.size > MOST_UNKNOWNS
        ):
            continue
        operations = len(jax.make_jaxpr(problem.constraint)(problem.y0).eqns)
        if not names and operations > MOST_OPERATIONS:
            print(f"{name} is left out: it has {operations} operations.", flush=True)
            continue
        done[name] = measure(problem)
        print(name, json.dumps(done[name]), flush=True)
        path.write_text(json.dumps(done))
        jax.clear_caches()
    report([*done.values()])


if __name__ == "__main__":
    main(*sys.argv[1:])
