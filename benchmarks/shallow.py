"""SgGN against BFGS, KFRA, Adam, Levenberg-Marquardt and HFNGD, from the same starts.

python -m benchmarks.shallow [ten_jumps band ...]

Every solver starts from the target's planes with their least-squares coefficients, and
has the iterations that the slides give it. The best outside peer and SgGN are then
timed to that peer's final error. The peer's clock stops once it is within 1% of it.
"""

import sys
import time

import jax
import numpy as np

import curvax as cx
from examples.shallow_targets import TARGETS

from .shallow_peers import ADAM_STEPS, from_optimistix, outside_peers
from .tables import Table

ITERATIONS = {
    "ten_jumps": 825,
    "three_spikes": 825,
    "band": 142,
    "five_planes_horizontal": 207,
    "five_planes_vertical": 105,
}
LEAST_GOAL = 1e-25


def with_fitted_coefficients(network, samples):
    hidden = np.maximum(samples.points @ network.weights.T + network.biases[None], 0)
    basis = np.column_stack([np.ones(len(hidden)), hidden])
    linear = np.linalg.lstsq(basis, samples.values)[0]
    return cx.ShallowReLU(network.weights, network.biases, linear[1:], linear[0])


def steps_to(losses, goal):
    return int(np.argmax(losses <= goal)) if np.nanmin(losses) <= goal else None


def seconds(solver, *arguments):
    """The time of a first call, compilation counted, and the median of later ones."""
    jax.clear_caches()
    times = []
    while len(times) < 2 or (len(times) < 16 and sum(times[1:]) < 1):
        start = time.perf_counter()
        jax.block_until_ready(solver.solve(*arguments))
        times.append(time.perf_counter() - start)
    return times[0], np.median(times[1:])


def compare(name):
    """Each solver's error, and its time to the best outside peer's."""
    start, samples = TARGETS[name]()
    start = with_fitted_coefficients(start, samples)
    peers = outside_peers()
    ours = {"SgGN": cx.SgGN(), "SgGN.slides": cx.SgGN.slides(), "HFNGD": cx.HFNGD()}
    runs = {}
    for label, settings in (
        {label: [from_optimistix(solver)] for label, solver in ours.items()} | peers
    ).items():
        budget = ADAM_STEPS if label == "Adam" else ITERATIONS[name]
        tried = [(solver, solver.losses(start, samples, budget)) for solver in settings]
        runs[label] = min(tried, key=lambda run: np.nanmin(run[1]))

    goal = max(min(np.nanmin(runs[label][1]) for label in peers), LEAST_GOAL)
    for label, (solver, losses) in runs.items():
        least, times = np.nanmin(losses), ()
        steps = steps_to(losses, goal if label == "SgGN" else 1.01 * goal)
        if steps is not None and label in ["SgGN", *peers]:
            cold, warm = seconds(solver, start, samples, steps)
            times = f"{goal:.2e}", f"{cold:.2f}", f"{1e3 * warm:.1f}"
        reached = steps_to(losses, max(1.01 * least, LEAST_GOAL))
        yield label, f"{least:.1e}", reached, *times


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    header = "error", "iterations", "timed to", "first call, s", "compiled, ms"
    table = Table("shallow", "target", "solver", *header)
    for name in sys.argv[1:] or TARGETS:
        for row in compare(name):
            table.add(name, *row)
