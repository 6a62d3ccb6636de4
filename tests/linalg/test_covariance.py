"""Covariances, against dense inverses and the scatter of repeated fits."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import curve_fit

import curvax as cx

paths = pytest.mark.parametrize("memory", [None, 1], ids=["QR", "matrix-free"])


def linear(y, args):
    return args[0] @ y - args[1]


def problem(seed, m=30, n=5):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(m, n)) * 10.0 ** rng.uniform(-6, 6, n), rng.normal(size=m)


def by_formula(a, r):
    norms = np.linalg.norm(a, axis=0)
    inverse = np.linalg.inv((a / norms).T @ (a / norms)) / np.outer(norms, norms)
    return r @ r / (len(a) - len(a.T)) * inverse


@paths
@pytest.mark.slow(but="QR")
@given(st.integers(0, 1000))
def test_weights_missing_points_and_a_fixed_unknown(memory, seed):
    (a, b), rng = problem(seed), np.random.default_rng(seed)
    weights = rng.uniform(0.1, 9, 30) * (np.arange(30) % 7 > 0)
    b[weights == 0], kept, root = np.nan, weights > 0, np.sqrt(weights)
    y, options = np.zeros(5), {"lower": 0, "upper": [0, 1, 1, 1, np.inf]}
    operator = cx.covariance(linear, y, (a, b), options, weights=weights, memory=memory)
    expected = by_formula((root * a.T).T[kept, 1:], (root * b)[kept])
    assert_allclose(operator.as_matrix(), np.pad(expected, (1, 0)), rtol=1e-6)


@pytest.mark.parametrize("known", [False, True])
def test_a_curve_has_scipys_errors(known):
    t, rng = np.linspace(0, 4, 40), np.random.default_rng(0)
    sigma = 0.02 + t / 20
    data = 3 * np.exp(-t) + rng.normal(0, sigma)
    (a, b), expected = curve_fit(
        lambda t, a, b: a * np.exp(-b * t), t, data, [1, 1], sigma, known
    )
    found = cx.standard_errors(
        lambda p, _: (p["a"] * jnp.exp(-p["b"] * t) - data) / sigma,
        {"a": a, "b": b},
        noise=1 if known else None,
    )
    assert_allclose([found["a"], found["b"]], np.sqrt(np.diag(expected)), rtol=1e-5)


@paths
@pytest.mark.parametrize("n", [5, 15])
@pytest.mark.slow(but="^5-QR")
def test_what_the_data_do_not_determine_has_an_infinite_error(memory, n):
    a, b = problem(0, n=n)
    a[:, 0], a[:, 1] = 0, 3 * a[:, 2]
    found = cx.standard_errors(linear, np.zeros(n), (a, b), memory=memory)
    assert_array_equal(found[:3], np.inf)
    expected = np.diag(by_formula(a[:, 2:], b))[1:] * (32 - n) / (30 - n)
    assert_allclose(found[3:], np.sqrt(expected), rtol=1e-6)
    # A perfect fit does not make it small.
    found = cx.standard_errors(linear, np.zeros(n), (a, 0 * b), memory=memory)
    assert_array_equal(found, [np.inf] * 3 + [0] * (n - 3))


def test_the_noise_cannot_be_estimated_from_as_many_points_as_unknowns():
    arguments = linear, np.ones(2), (2 * np.eye(2), np.full(2, 2.0))
    assert_array_equal(cx.standard_errors(*arguments), np.inf)
    assert_allclose(cx.standard_errors(*arguments, noise=3), 1.5)


@pytest.mark.parametrize("kind, spoilt", [(cx.HuberLoss, 0.1), (cx.CauchyLoss, 0)])
@pytest.mark.slow(but="Huber")
def test_robust_errors_match_the_scatter_of_many_fits(kind, spoilt):
    rng, loss = np.random.default_rng(0), kind(1.0)
    a = np.vander(np.linspace(-1, 1, 150), 3)
    data = rng.normal(0, np.where(rng.random((3000, 150)) < spoilt, 20, 1))
    fits = np.zeros((3000, 3))
    for _ in range(40):  # Iteratively reweighted least squares.
        size = np.abs(fits @ a.T - data)
        w = 1 / (np.maximum(size, 1) if kind is cx.HuberLoss else 1 + size**2)
        left = a.T * w[:, None]
        fits = np.linalg.solve(left @ a, left @ data[..., None])[..., 0]

    def errors(y, b):
        noise = None if spoilt else 1
        return cx.standard_errors(linear, y, (a, b), loss=loss, noise=noise)

    found = np.median(jax.vmap(errors)(fits[:200], data[:200]), axis=0)
    assert_allclose(found, fits.std(axis=0), rtol=0.06)


@paths
@pytest.mark.slow
def test_the_derivative_of_the_errors(memory):
    (a, b), way = problem(1), np.random.default_rng(0).normal(size=(30, 5))

    def ours(h):
        args = a * (1 + h * way), b + h
        return cx.standard_errors(linear, np.zeros(5), args, memory=memory)

    def dense(h):
        return np.sqrt(np.diag(by_formula(a * (1 + h * way), b + h)))

    expected = (dense(1e-6) - dense(-1e-6)) / 2e-6
    assert_allclose(jax.jacrev(ours)(0.0), expected, rtol=1e-6)


def test_tiny_units_in_float32_and_an_auxiliary_output():
    t, unit = np.arange(1, 9, dtype="float32"), np.float32(1e-22)
    found = cx.standard_errors(lambda y, _: (y / unit * t - 1, t), unit, has_aux=True)
    assert_allclose(found, 1e-22 * (20 / 204) ** 0.5, rtol=1e-5)


@pytest.mark.slow
def test_a_null_vector_that_is_spread_over_many_unknowns_shows_in_float32():
    data = np.random.default_rng(0).normal(size=(10_000, 4)).astype("float32")
    y = data.mean(), data.mean(axis=1) - data.mean()
    found = cx.standard_errors(lambda y, d: y[0] + y[1][:, None] - d, y, data, probes=4)
    assert np.isinf(np.append(*found)).all()


def test_a_complex_unknown_has_an_error_for_each_part():
    z = np.array([1, -1, 2j, -2j])
    found = cx.standard_errors(lambda y, _: jnp.stack([y] * 4) - z, 0j)
    assert_allclose(found, (1 + 1j) * (10 / 6 / 4) ** 0.5)


@pytest.mark.slow
def test_the_errors_of_many_unknowns_are_sampled(optimised):
    n = 100_000

    def residual(y, _):
        return y, y - jnp.roll(y, 1)

    found = cx.standard_errors(residual, np.zeros(n), noise=1, probes=64) / 5**-0.25
    assert abs(np.mean(found**2) - 1) < 0.01 and np.std(found) < 128**-0.5


@pytest.mark.parametrize(
    "kwargs, cause",
    [
        ({"weights": np.ones(3)}, "`weights` is"),
        ({"weights": -np.ones(30)}, "weight is negative"),
        ({"noise": -1}, "`noise` is negative"),
        ({"loss": "huber"}, "robust loss"),
        ({"probes": 0}, "`probes`"),
    ],
)
def test_bad_input_names_the_cause(kwargs, cause):
    with pytest.raises((ValueError, TypeError, eqx.EquinoxRuntimeError), match=cause):
        cx.standard_errors(linear, np.zeros(5), problem(0), **kwargs)
