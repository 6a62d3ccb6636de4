"""Targets for shallow ReLU networks. Each function returns (start, samples).

Cai, Ding, Liu, Liu and Xia show their targets as pictures, so these are
reconstructions. Points are cell midpoints, and the loss is the mean square error.
"""

import functools

import jax
import numpy as np

import curvax as cx

JUMPS = [0.83, 1.72, 2.91, 3.64, 4.58, 5.47, 6.69, 7.55, 8.38, 9.26]
HEIGHTS = [0.05, 0.31, 0.92, 1.38, 1.12, 0.74, 0.47, 0.28, 0.15, 0.07, 0.02]


def midpoints(lower, upper, count):
    return lower + (np.arange(count) + 0.5) * (upper - lower) / count


def square(count):
    """`count` × `count` midpoints on [−1, 1]², as rows."""
    axis = midpoints(-1, 1, count)
    return np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)


def ten_jumps():
    x = midpoints(0, 10, 1000)
    values = np.take(HEIGHTS, np.searchsorted(JUMPS, x))
    return cx.ShallowReLU.uniform(0, 10, 30), cx.Samples(x, values)


def three_spikes():
    spikes = [(-(np.pi**2) / 10, 1e4), (2.5 - np.pi, 1e3), (85**0.5 / 10, 5e3)]
    x = midpoints(-1.5, 1.5, 300)
    values = sum(1 / (1 + sharpness * (x - at) ** 2) for at, sharpness in spikes)
    return cx.ShallowReLU.uniform(-1.5, 1.5, 15), cx.Samples(x, values)


def band():
    points = square(200)
    values = np.where(np.abs(points.sum(axis=1)) <= 0.505, 1.0, -1.0)
    return cx.ShallowReLU.uniform([-1, -1], [1, 1], 4), cx.Samples(points, values)


def five_planes(axis):
    """A network of five neurons, from five lines that cut the given axis."""
    angles = np.array([0.4, 1.1, 1.9, 2.5, 0.9])
    teacher = cx.ShallowReLU(
        np.stack([np.cos(angles), np.sin(angles)], axis=1),
        biases=[0.3, -0.2, 0.1, -0.4, 0.55],
        coefficients=[1, -0.8, 0.6, 1.2, -0.7],
        constant=0.2,
    )
    points = square(200)
    start = cx.ShallowReLU.uniform([-1, -1], [1, 1], 5, axis=axis)
    return start, cx.Samples(points, jax.vmap(teacher)(points))


def random_steps(seed):
    """3 to 12 jumps anywhere in [0, 1], normal heights, and three neurons a jump."""
    rng = np.random.default_rng(seed)
    jumps = np.sort(rng.uniform(size=rng.integers(3, 13)))
    x = midpoints(0, 1, 1000)
    values = rng.normal(size=len(jumps) + 1)[np.searchsorted(jumps, x)]
    return cx.ShallowReLU.uniform(0, 1, 3 * len(jumps)), cx.Samples(x, values)


def random_teacher(seed):
    """3 to 8 neurons in 2 to 5 dimensions, and a student with one more."""
    rng = np.random.default_rng(seed)
    dimension, neurons = 2 + seed % 4, int(rng.integers(3, 9))
    normals = rng.normal(size=(neurons, dimension))
    teacher = cx.ShallowReLU(
        normals / np.linalg.norm(normals, axis=1, keepdims=True),
        biases=rng.uniform(-0.8, 0.8, neurons),
        coefficients=rng.normal(size=neurons),
        constant=rng.normal(),
    )
    points = rng.uniform(-1, 1, (4000, dimension))
    corner = np.ones(dimension)
    start = cx.ShallowReLU.uniform(-corner, corner, neurons + 1)
    return start, cx.Samples(points, jax.vmap(teacher)(points))


TARGETS = {
    "ten_jumps": ten_jumps,
    "three_spikes": three_spikes,
    "band": band,
    "five_planes_horizontal": functools.partial(five_planes, axis=1),
    "five_planes_vertical": functools.partial(five_planes, axis=0),
}
