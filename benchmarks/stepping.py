"""The cost of a step in each way to train: `python -m benchmarks.stepping`.

It is the mean over the first steps on Kovasznay flow, without compilation. The ways
take turns, and each is given its fastest round.
"""

import argparse
import functools
import timeit

import jax
import optimistix as optx

import curvax as cx
from examples import kovasznay

from .tables import Table


def ways(steps):
    residuals, params, args, _ = kovasznay.problem(jax.random.key(0))
    resample = functools.partial(jax.jit(kovasznay.redraw), args)
    # Random points take other steps than the grid, so every way starts on a draw.
    problem = residuals, cx.HFNGD(), params, resample(jax.random.key(1))
    train = functools.partial(cx.train, *problem, max_steps=steps, progress=False)
    return {
        "`least_squares`": functools.partial(
            optx.least_squares, *problem, max_steps=steps, throw=False
        ),
        "`train`": train,
        "`train` with `resample`": functools.partial(train, resample=resample),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3, help="the first one compiles")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    calls = ways(options.steps)

    def seconds(call):
        return timeit.timeit(lambda: jax.block_until_ready(call().value), number=1)

    rounds = [[*map(seconds, calls.values())] for _ in range(options.rounds)]
    table = Table("stepping", "way", "a step, ms", "over the first")
    least = [*map(min, zip(*rounds, strict=True))]
    for name, time in zip(calls, least, strict=True):
        table.add(name, f"{1000 * time / options.steps:.0f}", f"{time / least[0]:.2f}")


if __name__ == "__main__":
    main()
