"""The time of an iteration of `SgGN()` in one dimension, and the peak memory.

python -m benchmarks.shallow_large [POINTS NEURONS]
"""

import resource
import sys
import time

import equinox as eqx
import jax
import numpy as np

import curvax as cx
from examples.shallow_training import with_aux

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    points, neurons = map(int, sys.argv[1:] or (10**6, 1000))
    x = np.random.default_rng(0).uniform(size=points)
    samples = cx.Samples(x, np.sin(40 * x**2) + np.floor(7 * x))
    network, solver = cx.ShallowReLU.uniform(0, 1, neurons), cx.SgGN()
    shapes = jax.eval_shape(with_aux, network, samples)
    step, tags = eqx.filter_jit(solver.step), frozenset()

    start = time.perf_counter()
    state = eqx.filter_jit(solver.init)(with_aux, network, samples, {}, *shapes, tags)
    jax.block_until_ready(state)
    print(f"the sort, with compilation: {time.perf_counter() - start:.2f} s")
    for index in range(1, 13):
        start = time.perf_counter()
        network, state, _ = step(with_aux, network, samples, {}, state, tags)
        print(
            f"iteration {index}: loss {state.loss:.2e}, "
            f"{time.perf_counter() - start:.2f} s{' with compilation' * (index == 1)}"
        )
    kibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"peak memory of the process: {kibibytes / 2**20:.2f} GiB")
