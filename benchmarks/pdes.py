"""The paper's five problems, against optax: `python -m benchmarks.pdes`.

With `--paper` it runs the paper's sizes for 200 s each, which is meant for a GPU. The
table and the plots are written to `results/`.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

import curvax as cx

from .race import EXAMPLES, SOLVERS, least_error, race
from .tables import RESULTS, Table


def cells(run):
    times, errors, _ = np.array(run["curve"]).T
    best = np.nanargmin(errors)
    return [
        f"{errors[-1]:.1e}",
        f"{least_error(run):.1e} at {times[best]:.0f} s",
        run["failure"] or f"{times[-1]:.0f}",
        f"{run['seconds_a_call']:.2g}",
        f"{run['peak_gib']:.1f}",
        f"{errors[0]:.2g}",
        ", ".join(f"{name}: {value:.1e}" for name, value in run["other"].items()),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paper", action="store_true", help="use the paper's sizes")
    parser.add_argument("--problems", nargs="+", choices=EXAMPLES, default=[*EXAMPLES])
    parser.add_argument(
        "--solvers", nargs="+", choices=SOLVERS, default=["HFNGD", "L-BFGS", "Adam"]
    )
    parser.add_argument("--seconds", type=float, help="300, or 200 with --paper")
    parser.add_argument("--goal", type=float, default=0, help="an error to stop at")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--resume", action="store_true", help="keep saved runs")
    options = parser.parse_args()
    size, budget = ("-paper", 200) if options.paper else ("", 300)
    limits = options.seed, options.seconds or budget, options.goal, options.resume

    header = ["problem", "solver", "last error", "least error", "seconds"]
    header += ["seconds a call", "peak GiB", "first error", "other errors", "device"]
    table = Table(f"pdes{size}", *header)
    count = len(options.problems)
    figure = Figure(figsize=(3.2 * count, 3.2), layout="constrained")
    panels = figure.subplots(1, count, squeeze=False, sharey=True)[0]
    for problem, panel in zip(options.problems, panels, strict=True):
        curves = {}
        for solver in options.solvers:
            try:
                run = race(problem + size, solver, *limits)
            except RuntimeError as error:  # Its process has printed the cause.
                table.add(problem, solver, error)
                continue
            table.add(problem, solver, *cells(run), run["device"])
            curves[solver] = np.array(run["curve"]).T[:2]
        if not curves:
            continue
        label = "relative L2 error" if panel is panels[0] else ""
        cx.plot_convergence(curves, panel, xlabel="seconds", ylabel=label)
        panel.set_title(problem)
        figure.savefig(RESULTS / f"pdes{size}.png", dpi=80)


if __name__ == "__main__":
    main()
