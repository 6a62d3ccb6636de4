"""Seconds to a given error, against every peer: `python -m benchmarks.accuracy`.

A peer is stopped at ten times what `HFNGD()` took to reach `GOAL` from that seed, or
when it reaches `GOAL` itself.
"""

import argparse
import functools
from statistics import median

import numpy as np
from matplotlib.figure import Figure

import curvax as cx

from .measuring import in_own_process
from .race import PEERS, PROBLEMS, least_error, one_call, race, time_to
from .tables import RESULTS, Table, spread

GOAL, LAST_GOAL = 1e-4, 1e-8
RACED, OURS_ALONE = (1e-2, 1e-3, GOAL), (1e-6, LAST_GOAL)
SECONDS = 120
# The others need packages of their own, and are for the hard problems.
DEFAULT_PEERS = [
    name
    for name in PEERS
    if not name.startswith(("SGD", "SOAP", "Muon", "DSGNAR", "ANaGRAM"))
]


def times_to(runs, goals):
    return [spread([time_to(run, goal) for run in runs]) for goal in goals]


def cells(runs):
    least = median(map(least_error, runs))
    failures = sorted({run["failure"] for run in runs} - {None})
    return (
        spread([run["compiling"] or np.inf for run in runs]),
        *times_to(runs, RACED),
        ", ".join(failures) or ("" if least <= GOAL else f"{least:.1e}"),
    )


def draw(runs, path):
    """The curve of each solver's median seed."""
    figure = Figure(figsize=(5 * len(runs), 3.8), layout="constrained")
    panels = figure.subplots(1, len(runs), squeeze=False, sharey=True)[0]
    for (problem, solvers), panel in zip(runs.items(), panels, strict=True):
        curves = {}
        for solver, seeds in solvers.items():
            order = sorted(seeds, key=lambda x: (time_to(x, GOAL), least_error(x)))
            curves[solver] = np.array(order[len(order) // 2]["curve"]).T[:2]
        label = "relative L2 error" if panel is panels[0] else ""
        cx.plot_convergence(curves, panel, xlabel="seconds", ylabel=label)
        panel.set_ylim(bottom=GOAL / 2)  # The peers are stopped at the goal.
        panel.set_title(problem.title())
        panel.get_legend().remove()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--problems", nargs="+", choices=PROBLEMS, default=["kovasznay", "poisson"]
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=DEFAULT_PEERS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--resume", action="store_true", help="keep saved runs")
    options = parser.parse_args(arguments)
    seeds, resume = range(options.seeds), options.resume

    goals = (f"to {goal:.0e}" for goal in RACED)
    header = "problem", "solver", "compiling", *goals, "error when stopped"
    table, runs = Table("accuracy", *header), {}
    for problem in options.problems:
        ours = [race(problem, "HFNGD", i, SECONDS, LAST_GOAL, resume) for i in seeds]
        runs[problem] = {"HFNGD": ours}
        table.add(problem, "HFNGD", *cells(ours))
        limits = [10 * min(time_to(run, GOAL), SECONDS) for run in ours]
        for peer in options.peers:
            theirs = [race(problem, peer, i, limits[i], GOAL, resume) for i in seeds]
            runs[problem][peer] = theirs
            table.add(problem, peer, *cells(theirs))
        draw(runs, RESULTS / "accuracy.png")

    goals = (f"to {goal:.0e}" for goal in OURS_ALONE)
    header = "problem", *goals, "last error", "steps", "one call, s", "its error"
    table = Table("ours-alone", *header)
    for problem, solvers in runs.items():
        ours = solvers["HFNGD"]
        steps = [sum(x < time_to(run, GOAL) for x, *_ in run["curve"]) for run in ours]
        cut_off = functools.partial(one_call, problem, throw=False)
        calls = [
            in_own_process(functools.partial(cut_off, i, max_steps=steps[i]))
            for i in seeds
        ]
        seconds, errors, _ = zip(*calls, strict=True)
        last = spread([run["curve"][-1][1] for run in ours], ".1e")
        call = spread(steps, ".0f"), spread(seconds), spread(errors, ".1e")
        table.add(problem, *times_to(ours, OURS_ALONE), last, *call)


if __name__ == "__main__":
    main()
