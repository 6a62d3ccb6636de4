import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import curvax as cx
from curvax._solvers.sggn import residuals as module


def random_problem(seed, neurons, dimension, points=50):
    rng = np.random.default_rng(seed)
    w = rng.normal(size=(neurons, dimension))
    w[:2] = 0
    b, c = rng.normal(size=(2, neurons))
    x = rng.normal(size=(points, dimension))
    x[-1] = x[0]
    values, weights = rng.normal(size=points), rng.uniform(size=points)
    expected = np.sqrt(weights) * (np.maximum(x @ w.T + b, 0) @ c + 0.3 - values)
    return cx.ShallowReLU(w, b, c, 0.3), cx.Samples(x, values, weights), expected


@pytest.mark.parametrize(("neurons", "dimension"), [(5, 1), (100, 1), (5, 3)])
@given(seed=st.integers(0, 2**31))
def test_residuals_match_the_formula(neurons, dimension, seed):
    network, samples, expected = random_problem(seed, neurons, dimension)
    found = jax.jit(cx.shallow_residuals)(network, samples)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_residuals_in_batches(monkeypatch):
    monkeypatch.setattr(module, "_ACTIVATIONS", 35)
    network, samples, expected = random_problem(0, 5, 3)
    np.testing.assert_allclose(cx.shallow_residuals(network, samples), expected)


def test_the_lookup_has_the_gradient_of_the_sum():
    network, samples, _ = random_problem(0, 100, 1)

    def summed(network):
        errors = jax.vmap(network)(samples.points) - samples.values
        return samples.weights @ errors**2

    found = jax.jit(jax.grad(lambda n: jnp.sum(cx.shallow_residuals(n, samples) ** 2)))
    pairs = map(jax.tree.leaves, (found(network), jax.jit(jax.grad(summed))(network)))
    for a, b in zip(*pairs, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-9)


def test_quadrature_weights_give_the_integral():
    nodes, weights = np.polynomial.legendre.leggauss(4)
    samples = cx.Samples((nodes + 1) / 2, np.zeros(4), weights / 2)
    residuals = cx.shallow_residuals(cx.ShallowReLU([[1]], [0], [1]), samples)
    assert residuals @ residuals == pytest.approx(1 / 3)


def test_uniform_planes():
    line = cx.ShallowReLU.uniform(0, 10, 4)
    np.testing.assert_allclose(line.planes, [[0, 1], [-2.5, 1], [-5, 1], [-7.5, 1]])
    assert line(3.0) == 0
    box = cx.ShallowReLU.uniform([0, 10], [3, 12], 3)
    np.testing.assert_allclose(box.planes, [[-1, 1, 0], [-11, 0, 1], [-2, 1, 0]])
    across = cx.ShallowReLU.uniform([0, 0], [1, 3], 2, axis=1, dtype=jnp.float32)
    np.testing.assert_allclose(across.planes, [[-1, 0, 1], [-2, 0, 1]])
    assert across.constant.dtype == jnp.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cx.Samples([0, np.nan], [0, 1]), "`points` holds non-finite"),
        (lambda: cx.Samples([0, 1], [0, np.inf]), "`values` holds non-finite"),
        (lambda: cx.Samples([0, 1], [0, 1], [1, np.nan]), "`weights` holds non-finite"),
        (lambda: cx.Samples([0, 1], [0, 1], [1, -1]), "negative"),
        (lambda: cx.Samples([0, 1], [0, 1], [0, 0]), "all zero"),
        (lambda: cx.Samples([0, 1], [0, 1], [1]), "`weights` has shape"),
        (lambda: cx.Samples(np.ones((2, 5)), np.ones(5)), "points are rows"),
        (lambda: cx.Samples([], []), "at least one point"),
        (lambda: cx.Samples([1j], [0]), "complex"),
        (lambda: cx.ShallowReLU.uniform([0, 1], [1, 1], 3), "box is empty"),
        (lambda: cx.ShallowReLU.uniform(1, 0, 3), "box is empty"),
        (lambda: cx.ShallowReLU.uniform(0, np.inf, 3), "not finite"),
        (lambda: cx.ShallowReLU.uniform([0, 0], [1], 3), "same dimension"),
        (lambda: cx.ShallowReLU.uniform(0, 1, 0), "`neurons` is 0"),
        (lambda: cx.ShallowReLU.uniform(0, 1, 2, axis=1), "`axis` is 1"),
        (lambda: cx.ShallowReLU(np.ones((2, 3)), np.ones(3)), "do not match"),
        (lambda: cx.ShallowReLU.uniform(0, 1, 2)(np.ones(3)), "dimension is 1"),
        (
            lambda: cx.shallow_residuals(
                cx.ShallowReLU.uniform(0, 1, 2), cx.Samples(np.eye(2), [0, 1])
            ),
            "points have dimension 2",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_bad_samples_are_named_under_jit():
    with pytest.raises(Exception, match="negative"):
        jax.block_until_ready(jax.jit(lambda w: cx.Samples(w, w, w))(-jnp.ones(2)))
