"""The time to a goal on the hard problems: `python -m benchmarks.hard`.

The table is written to `results/hard.md`. A dash is a goal that was not reached.
"""

import argparse

from examples.hard import PDES

from .race import SOLVERS, race, time_to
from .tables import Table, spread

GOALS = dict.fromkeys(PDES, 1e-4) | {"allen-cahn": 1e-3, "kdv": 1e-3, "cavity": 1e-2}
# The best published errors, or what a run on two cores can hope for.
RECORDS = {
    "burgers": 1e-8,
    "convection": 1e-10,
    "wave": 1e-9,
    "helmholtz": 1e-10,
    "allen-cahn": 9e-7,
    "kdv": 1e-6,
    "multiscale-poisson": 1e-9,
    "cavity": 1e-2,
}
GOALS |= {f"{name}-tailored": goal for name, goal in RECORDS.items()}


def cells(runs, goal):
    seconds, errors, _ = zip(*(run["curve"][-1] for run in runs), strict=True)
    return [
        f"{goal:g}",
        spread([time_to(run, goal) for run in runs]),
        spread(errors, ".1e"),
        spread(seconds),
        ", ".join({run["failure"] for run in runs} - {None}),
    ]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PDES, default=[*PDES])
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=["HFNGD"])
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--seconds", type=float, default=120, help="for each run")
    parser.add_argument("--goal", type=float, help="by default, each problem's own")
    parser.add_argument("--stop", action="store_true", help="end a run at its goal")
    parser.add_argument("--resume", action="store_true", help="keep saved runs")
    options = parser.parse_args(arguments)

    header = "problem", "solver", "goal", "to the goal, s", "final error"
    table = Table("hard", *header, "stopped at, s", "failure")
    for problem in options.problems:
        goal = GOALS[problem] if options.goal is None else options.goal
        limits = options.seconds, goal if options.stop else 0.0, options.resume
        for solver in options.solvers:
            seeds = range(options.seeds)
            runs = [race(f"hard-{problem}", solver, seed, *limits) for seed in seeds]
            table.add(problem, solver, *cells(runs, goal))


if __name__ == "__main__":
    main()
