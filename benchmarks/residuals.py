"""A step on residuals as users write them: `python -m benchmarks.residuals [part]`.

The problem is Kovasznay flow on the small network, with the default solver. The parts
are `terms`, which adds a term on the same evaluation, and `chunks`, which takes up to a
million points through `lax.map`.
"""

import argparse
import functools
import statistics
import time
import timeit

import jax
import numpy as np

import curvax as cx
from examples import kovasznay
from examples.problem import grid

from .measuring import in_own_process, peak_gib
from .tables import Table

ROUNDS, CHUNK, SIDES = 15, 1000, (100, 300, 1000)
TERMS = {
    "none": lambda equations: (),
    "a mean": lambda equations: equations[:, 2].mean(),
    "a gather of 100": lambda equations: equations[np.arange(0, 2600, 26), 2],
}


def first_step(residuals, params, args):
    """The first step as a call, and the seconds that it took to trace and compile."""

    def fn(y, args):
        return residuals(y, args), None

    solver = cx.HFNGD()
    state = solver.init(fn, params, args, {}, None, None, frozenset())
    step = jax.jit(lambda y, args, s: solver.step(fn, y, args, {}, s, frozenset())[1])
    began = time.perf_counter()
    step = step.lower(params, args, state).compile()
    seconds = time.perf_counter() - began
    return lambda: jax.block_until_ready(step(params, args, state)), seconds


def kind_of(state):
    return cx.SKETCH[state.stats["sketch"]]


def terms():
    jax.config.update("jax_enable_x64", True)
    residuals, params, args, _ = kovasznay.problem(jax.random.key(0))

    def extended(term, params, args):
        equations, boundary = residuals(params, args)
        return equations, boundary, term(equations)

    steps = [
        first_step(functools.partial(extended, term), params, args)
        for term in TERMS.values()
    ]
    kinds = [kind_of(step()) for step, _ in steps]
    # In turns, so that a slow spell of the machine falls on all alike.
    turns = [[timeit.timeit(x, number=1) for x, _ in steps] for _ in range(ROUNDS)]
    times = [*map(statistics.median, zip(*turns, strict=True))]
    table = Table("terms", "further term", "sketch", "compile, s", "step, ms", "ratio")
    for name, kind, (_, compiling), x in zip(TERMS, kinds, steps, times, strict=True):
        table.add(
            name, kind, f"{compiling:.1f}", f"{1e3 * x:.0f}", f"{x / times[0]:.2f}"
        )


def chunked_step(side):
    jax.config.update("jax_enable_x64", True)
    residuals, params, (_, *rest), _ = kovasznay.problem(jax.random.key(0))

    def in_chunks(params, args):
        chunks, *rest = args
        equations = jax.lax.map(lambda x: residuals(params, (x, *rest))[0], chunks)
        return equations / len(chunks) ** 0.5, residuals(params, (chunks[0], *rest))[1]

    chunks = grid(*kovasznay.BOX, side).reshape(-1, CHUNK, 2)
    step, compiling = first_step(in_chunks, params, (chunks, *rest))
    began = time.perf_counter()
    kind = kind_of(step())
    return kind, compiling, time.perf_counter() - began, peak_gib()


def chunks():
    header = "sketch", "compile, s", "step, s", "µs a point", "process, GiB"
    table = Table("chunks", "points", *header)
    for side in SIDES:
        kind, compiling, seconds, peak = in_own_process(chunked_step, side)
        numbers = compiling, seconds, 1e6 * seconds / side**2, peak
        table.add(f"{side**2:,}", kind, *(f"{x:.3g}" for x in numbers))


def main():
    parts = {"terms": terms, "chunks": chunks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default, both")
    chosen = parser.parse_args().part
    for part in [parts[chosen]] if chosen else parts.values():
        part()


if __name__ == "__main__":
    main()
