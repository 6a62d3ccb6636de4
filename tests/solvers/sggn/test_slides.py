import equinox as eqx
import numpy as np
import optimistix as optx
import pytest
import scipy.optimize

import curvax as cx
from examples.shallow_training import loss, train


def reference_step(planes, x, values):
    """The slides' pseudocode, in NumPy."""
    y = np.column_stack([np.ones(len(x)), x])
    moving = y[:, :1] if x.shape[1] == 1 else y

    def basis(planes):
        return np.column_stack([y[:, 0], np.maximum(y @ planes.T, 0)])

    c = np.linalg.solve(basis(planes).T @ basis(planes), basis(planes).T @ values)
    layer = np.hstack([h[:, None] * moving for h in (planes @ y.T > 0)])
    s = -np.linalg.solve(layer.T @ layer, layer.T @ (basis(planes) @ c - values))
    p = np.zeros_like(planes)
    p[:, : moving.shape[1]] = s.reshape(len(planes), -1) / c[1:, None]

    def along(gamma):
        return np.mean((basis(planes + gamma * p) @ c - values) ** 2)

    grid = np.linspace(0, 8, 2001)
    best = grid[np.argmin([along(gamma) for gamma in grid])]
    gamma = scipy.optimize.golden(along, brack=(best - 0.004, best, best + 0.004))
    planes = planes + gamma * p
    lengths = np.linalg.norm(planes[:, 1:], axis=1)
    return planes / lengths[:, None], c[1:] * lengths, c[0]


@pytest.mark.parametrize("dimension", [1, 2])
@pytest.mark.slow(but="^1$")
def test_steps_match_the_pseudocode(dimension):
    x = np.random.default_rng(0).uniform(1, 4, (300, dimension))
    values = np.sin(x.sum(axis=1)) + x[:, 0] ** 2
    start = cx.ShallowReLU.uniform([1.2] * dimension, [4] * dimension, 3)
    planes = np.asarray(start.planes)
    for _ in range(2):
        planes, coefficients, constant = reference_step(planes, x, values)
    network, _ = train(cx.SgGN.slides(), start, cx.Samples(x, values), 2)
    np.testing.assert_allclose(network.planes, planes, atol=1e-5)
    np.testing.assert_allclose(network.coefficients, coefficients, atol=1e-5)
    np.testing.assert_allclose(network.constant, constant, atol=1e-5)


def test_truncation_copes_with_dead_and_coincident_neurons_in_float32():
    x = np.linspace(0, 1, 200, dtype=np.float32)
    samples = cx.Samples(x, 2 * np.maximum(x - 0.4, 0))
    start = cx.ShallowReLU(np.ones((3, 1), np.float32), np.float32([-0.5, -0.5, -7]))
    solver = cx.SgGN.slides(atol=1e-4)
    network = optx.least_squares(cx.shallow_residuals, solver, start, samples).value
    assert network.biases.dtype == np.float32
    assert loss(network, samples) <= 1e-8
    np.testing.assert_allclose(network.biases, [-0.4, -0.4, -7], atol=1e-3)


def test_a_problem_too_large_is_refused_at_once():
    def solve():
        samples = cx.Samples(np.zeros(10**6), np.zeros(10**6))
        start = cx.ShallowReLU.uniform(0, 1, 1000)
        return optx.least_squares(
            cx.shallow_residuals, cx.SgGN.slides(), start, samples
        )

    with pytest.raises(ValueError, match=r"needs .* GiB"):
        eqx.filter_eval_shape(solve)
