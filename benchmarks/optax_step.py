"""The cost of a step through `as_optax`: `python -m benchmarks.optax_step`.

It and `least_squares` take the first steps on Burgers, and their losses show
whether they went the same way. The table is written to `results/optax-step.md`.
"""

import argparse
import time
import timeit

import jax
import optax
import optimistix as optx

import curvax as cx
from examples.hard import PDES

from .tables import Table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    jax.config.update("jax_enable_x64", True)
    residuals, start, args, _ = PDES["burgers"].problem(jax.random.key(0))
    solver = cx.HFNGD()
    optimiser = cx.as_optax(solver)

    @jax.jit
    def step(params, state, args):
        updates, state = optimiser.update(
            None, state, params, residual_fn=lambda params: residuals(params, args)
        )
        return optax.apply_updates(params, updates), state

    def in_a_loop():
        params, state = start, optimiser.init(start)
        for _ in range(options.steps):
            params, state = step(params, state, args)
        return float(state.stats["loss"])

    @jax.jit
    def scanned(params, args):
        first = params, optimiser.init(params)
        (_, state), _ = jax.lax.scan(
            lambda carry, _: (step(*carry, args), None), first, length=options.steps
        )
        return state.stats["loss"]

    def in_a_solve():
        settings = {"max_steps": options.steps, "throw": False}
        solution = optx.least_squares(residuals, solver, start, args, **settings)
        return float(solution.stats["loss"])

    ways = {
        "`least_squares`": in_a_solve,
        "`as_optax`, in `scan`": lambda: float(scanned(start, args)),
        "`as_optax`, a call a step": in_a_loop,
    }
    losses = [way() for way in ways.values()]
    # In turns, so that a change in the machine's speed falls on both.
    rounds = [
        [timeit.timeit(way, timer=clock, number=1) for way in ways.values()]
        for _ in range(options.repeat)
    ]
    least = [min(times) / options.steps for times in zip(*rounds, strict=True)]
    table = Table("optax-step", "through", "seconds a step", "ratio", "last loss")
    for name, seconds, loss in zip(ways, least, losses, strict=True):
        table.add(name, f"{seconds:.3g}", f"{seconds / least[0]:.2f}", f"{loss:.6e}")


if __name__ == "__main__":
    main()
