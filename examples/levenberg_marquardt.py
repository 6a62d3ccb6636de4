"""The sketch in optimistix's solver: `python -m examples.levenberg_marquardt`."""

import jax
import optimistix as optx

import curvax as cx

from . import poisson


def train(residuals, params, args, steps):
    # A step needs no accurate solve, so CG is cut short.
    inner = cx.SketchedPCG(rtol=1e-3, max_steps=20, truncate=True)
    solver = optx.LevenbergMarquardt(1e-9, 1e-9, linear_solver=inner)
    solution = optx.least_squares(
        residuals, solver, params, args, max_steps=steps, throw=False
    )
    return solution.value


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    *problem, error = poisson.problem(jax.random.key(0))
    print(f"Relative L2 error: {error(train(*problem, steps=100)):.1e}")
