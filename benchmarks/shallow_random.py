"""How often `SgGN()` fits random step functions and random teacher networks exactly.

python -m benchmarks.shallow_random [FIRST_SEED]
"""

import sys

import jax
import optimistix as optx

import curvax as cx
from examples.shallow_targets import random_steps, random_teacher
from examples.shallow_training import loss

COUNT, GOAL = 20, 1e-12

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    first = int(sys.argv[1]) if len(sys.argv) > 1 else 0
    for target in (random_steps, random_teacher):
        errors = []
        for seed in range(first, first + COUNT):
            start, samples = target(seed)
            solution = optx.least_squares(
                cx.shallow_residuals, cx.SgGN(), start, samples
            )
            errors.append(loss(solution.value, samples))
            steps, (neurons, dimension) = (
                solution.stats["num_steps"],
                start.weights.shape,
            )
            print(
                f"{target.__name__}({seed}): {neurons} neurons, dimension {dimension}, "
                f"error {errors[-1]:.1e} after {steps} iterations",
                flush=True,
            )
        print(f"{sum(e <= GOAL for e in errors)} of {COUNT} at or below {GOAL}\n")
