"""Seconds to a given error, against every peer: `python -m benchmarks.accuracy`.

A peer is stopped at ten times what `HFNGD()` took to the last goal.
"""

import argparse
import math
from statistics import median

from matplotlib.figure import Figure

import curvax as cx

from . import curvature_peers
from .race import RESULTS, least_error, race, row, time_to

GOALS = 1e-2, 1e-3, 1e-4
PROBLEMS = "kovasznay", "poisson"
PEERS = "L-BFGS", "Adam", *curvature_peers.SOLVERS


def spread(seconds):
    def text(x):
        return f"{x:.1f}" if math.isfinite(x) else "no"

    ends = f" ({text(min(seconds))} to {text(max(seconds))})"
    return text(median(seconds)) + (ends if len(set(seconds)) > 1 else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--resume", action="store_true", help="keep saved runs")
    options = parser.parse_args()

    header = ["problem", "solver", "first result", *(f"to {x:.0e}" for x in GOALS)]
    lines = [row([*header, "least error"]), row(["---"] * (len(header) + 1))]
    print(*lines, sep="\n")
    for problem in options.problems:
        limits, curves = dict.fromkeys(range(options.seeds), 300), {}
        for solver in "HFNGD", *options.peers:
            runs = [
                race(problem, solver, seed, limit, GOALS[-1], options.resume)
                for seed, limit in limits.items()
            ]
            if solver == "HFNGD":
                limits = {i: 10 * run["curve"][-1][0] for i, run in enumerate(runs)}
            cells = [
                spread([run["first_result"] for run in runs]),
                *(spread([time_to(run, goal) for run in runs]) for goal in GOALS),
                f"{median(map(least_error, runs)):.1e}",
            ]
            lines.append(row([problem, solver, *cells]))
            print(lines[-1], flush=True)
            (RESULTS / "accuracy.md").write_text("\n".join(lines) + "\n")
            curves[solver] = list(zip(*runs[0]["curve"], strict=True))[:2]
        figure = Figure(figsize=(7, 4), layout="constrained")
        ax = figure.subplots()
        cx.plot_convergence(curves, ax, xlabel="seconds", ylabel="relative L2 error")
        figure.savefig(RESULTS / f"accuracy-{problem}.png", dpi=90)


if __name__ == "__main__":
    main()
