"""A step at ten times the points or parameters: `python -m benchmarks.scaling`.

The problem is Kovasznay flow, at a fixed rank.
"""

import statistics

import jax
import numpy as np

import curvax as cx
from examples import kovasznay
from examples.problem import grid, perimeter

from .measuring import in_own_process, peak_gib
from .tables import Table

RANK, STEPS = 250, 12
# The network's width, and the points on a side of the grid and of the boundary.
SIZES = {"base": (50, 51, 100), "points": (50, 162, 1000), "parameters": (162, 51, 100)}


def measure(width, side, edge):
    jax.config.update("jax_enable_x64", True)
    residuals, params, _, _ = kovasznay.problem(jax.random.key(0), width)
    boundary = perimeter(*kovasznay.BOX, edge)
    given = jax.vmap(kovasznay.exact_velocity)(boundary)
    args = grid(*kovasznay.BOX, side), boundary, given
    solver = cx.HFNGD(policy=cx.SketchPolicy(RANK))
    run = cx.train(residuals, solver, params, args, max_steps=STEPS + 1, progress=False)
    peak = peak_gib()

    def fn(y, args):
        return residuals(y, args), None

    state = solver.init(fn, params, args, {}, None, None, frozenset())
    step = jax.jit(
        lambda y, args, state: solver.step(fn, y, args, {}, state, frozenset())
    )
    held = (
        step.lower(params, args, state).compile().memory_analysis().temp_size_in_bytes
    )
    return (
        side**2 + 4 * edge,
        sum(leaf.size for leaf in jax.tree.leaves(params)),
        statistics.median(np.diff(run.history["seconds"])),
        held / 2**20,
        1024 * peak,
    )


def main():
    header = "points", "parameters", "seconds a step", "step, MiB", "process, MiB"
    table = Table("scaling", *header)
    base = None
    for size in SIZES.values():
        found = in_own_process(measure, *size)
        base = base or found
        pairs = zip(found, base, (",", ",", ".2f", ",.0f", ",.0f"), strict=True)
        table.add(*(f"{x:{form}} ({x / b:.1f}×)" for x, b, form in pairs))


if __name__ == "__main__":
    main()
