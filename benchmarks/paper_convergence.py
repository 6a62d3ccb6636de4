"""The paper's Figure 2: `python -m benchmarks.paper_convergence`."""

import argparse
from statistics import median

import numpy as np
from matplotlib.figure import Figure

import curvax as cx

from .race import race, time_to
from .tables import Table

GOAL = 1e-4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=150)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--output", default="docs/figures/paper-convergence.png")
    parser.add_argument("--resume", action="store_true", help="keep saved runs")
    options = parser.parse_args()

    header = "setting", f"to {GOAL:.0e}, s", "last error", "steps", "CG steps a step"
    table = Table("paper-convergence", *header)
    errors, cg_steps = {}, {}
    for solver in "HFNGD", "paper", "UGNNG", "DGNNG":
        runs = [
            race("kovasznay", solver, seed, options.seconds, GOAL / 100, options.resume)
            for seed in range(options.seeds)
        ]
        curves = [np.array(run["curve"]) for run in runs]
        reached = median(time_to(run, GOAL) for run in runs)
        cells = [
            solver,
            f"{reached:.1f}" if np.isfinite(reached) else f"over {options.seconds:.0f}",
            f"{median(curve[-1, 1] for curve in curves):.1e}",
            f"{median(len(curve) - 1 for curve in curves):.0f}",
            f"{median(curve[-1, 2] / (len(curve) - 1) for curve in curves):.0f}",
        ]
        table.add(*cells)
        seconds, error, total = curves[0].T
        label = "default" if solver == "HFNGD" else solver
        errors[label] = seconds, error
        cg_steps[label] = np.arange(1, len(total)), np.diff(total)

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    cx.plot_convergence(errors, left, xlabel="seconds", ylabel="relative L2 error")
    cx.plot_convergence(cg_steps, right, ylabel="CG steps", log=False)
    right.set_yscale("symlog", linthresh=10)
    figure.savefig(options.output)


if __name__ == "__main__":
    main()
