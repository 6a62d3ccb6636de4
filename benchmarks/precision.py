"""Where a bare call ends on smooth problems: `python -m benchmarks.precision`.

Each is `optimistix.least_squares(residuals, HFNGD(), params, args)`, which raises if it
fails. The table is written to `results/precision.md`.
"""

import argparse

from .measuring import in_own_process
from .race import PROBLEMS, one_call
from .tables import Table, spread

SMOOTH = ["hard-easy-poisson", "reaction", "wave", "kovasznay"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=SMOOTH)
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    options = parser.parse_args()

    table = Table("precision", "problem", "error", "seconds", "steps")
    for problem in options.problems:
        runs = [
            in_own_process(one_call, problem, seed, not options.float32)
            for seed in range(options.seeds)
        ]
        seconds, errors, steps = zip(*runs, strict=True)
        table.add(problem, spread(errors, ".1e"), spread(seconds), spread(steps, ".0f"))


if __name__ == "__main__":
    main()
