"""Error after a minute, against L-BFGS: `python -m benchmarks.training`."""

import argparse
from statistics import median

import curvax as cx

from .race import PROBLEMS, RESULTS, race, row, time_to

DEFAULT = "kovasznay", "kovasznay-nested", "poisson", "reaction", "wave"


def spread(values):
    return f"{median(values):.1e} ({min(values):.1e} to {max(values):.1e})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=DEFAULT)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--resume", action="store_true", help="keep saved runs")
    options = parser.parse_args()

    print("| problem | HFNGD | L-BFGS | ratio | first step, s | to 1e-4, s | GiB |")
    print("| --- " * 7 + "|")
    for problem in options.problems:
        runs = {"HFNGD-long": [], "L-BFGS": []}
        for seed in range(options.seeds):
            for solver, results in runs.items():
                results.append(
                    race(problem, solver, seed, options.seconds, resume=options.resume)
                )
        ours, peer = ([run["curve"][-1][1] for run in x] for x in runs.values())
        first = (median(run["curve"][1][0] for run in x) for x in runs.values())
        cells = [
            problem,
            spread(ours),
            spread(peer),
            f"{median(peer) / median(ours):,.0f}",
            " / ".join(f"{seconds:.1f}" for seconds in first),
            f"{median(time_to(run, 1e-4) for run in runs['HFNGD-long']):.1f}",
            f"{max(run['peak_gib'] for run in runs['HFNGD-long']):.2f}",
        ]
        print(row(cells), flush=True)

        curves = {
            solver: list(zip(*results[0]["curve"], strict=True))[:2]
            for solver, results in runs.items()
        }
        ax = cx.plot_convergence(curves, xlabel="seconds", ylabel="relative L2 error")
        ax.figure.savefig(RESULTS / f"{problem}.png")


if __name__ == "__main__":
    main()
