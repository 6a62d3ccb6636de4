"""Run every race, and write its tables and plots to `results/`: `python -m benchmarks`.

Each script has a process of its own, and the machine to itself.
"""

import subprocess
import sys

RACES = (
    "accuracy",
    "precision",
    "stepping",
    "linear_solves",
    "sketch",
    "residuals",
    "crossover",
    "eigensolvers speed",
    "interfaces",
    "shallow",
    "fits",
    "starts",
)

if __name__ == "__main__":
    failed = []
    for race in RACES:
        print(f"\n## {race}\n", flush=True)
        if subprocess.call([sys.executable, "-m", *f"benchmarks.{race}".split()]):
            failed.append(race)
    if failed:
        sys.exit(f"These failed, for the reasons above: {', '.join(failed)}.")
