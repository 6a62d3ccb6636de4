"""The one inverse of low rank plus damping, against dense linear algebra."""

import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import curvax as cx

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("refine", [False, True])
@pytest.mark.parametrize("shape", [(7, 20), (20, 7), (300, 310)], ids=str)
def test_one_factorisation_serves_every_damping(shape, refine):
    rows, scale = RNG.normal(size=shape), RNG.uniform(0.1, 2, shape[1])
    v, w = RNG.normal(size=shape[1]), RNG.normal(size=shape[0])

    @jax.jit
    def solves(dampings):
        low_rank = cx.GramLinearOperator(rows)
        factored = cx.WoodburyLinearOperator(low_rank, 1e-3, scale=scale)
        factored = factored.factor(refine=refine)

        def at(damping):
            inverse = factored.with_damping(damping).inverse()
            return inverse.mv(v), inverse.least_squares(w)

        return jax.lax.map(at, dampings)

    y, dampings = rows * scale, np.array([1e-3, 1.0, 1e4])
    for damping, x, fit in zip(dampings, *solves(dampings), strict=True):
        matrix = y.T @ y + damping * np.eye(shape[1])
        assert_allclose(x, np.linalg.solve(matrix, v), atol=1e-8 * np.abs(x).max())
        assert_allclose(fit, np.linalg.solve(matrix, w @ y), atol=1e-8)


@eqx.filter_jit
def inverse_of(rows, damping):
    return cx.WoodburyLinearOperator(cx.GramLinearOperator(rows), damping).inverse()


@pytest.mark.parametrize("damping", [1e-8, 1e-18, 1e-26])
def test_refinement_does_not_square_the_condition_number(damping):
    left, _, right = np.linalg.svd(RNG.normal(size=(60, 200)), full_matrices=False)
    sigma, w = np.logspace(0, -15, 60), RNG.normal(size=60)
    inverse = inverse_of(left * sigma @ right, np.array(damping))
    expected = (sigma / (sigma**2 + damping) * (w @ left)) @ right
    atol = 1e-15 / damping**0.5 * np.abs(expected).max() + 1e-9
    assert inverse.damping == damping
    assert_allclose(inverse.least_squares(w), expected, atol=10 * atol)
    assert abs(inverse.fill - np.mean(sigma**2 / (sigma**2 + damping))) < 0.25


def test_an_unrefined_kernel_raises_a_damping_that_it_cannot_resolve():
    rows = np.tile(RNG.normal(size=(3, 9)), (2, 1))
    operator = cx.WoodburyLinearOperator(cx.GramLinearOperator(rows), 1e-30)
    inverse = operator.factor(refine=False).inverse()
    assert 1e-17 < inverse.damping / np.sum(rows**2) < 1e-13
    assert_allclose(rows @ inverse.least_squares(np.ones(6)), 1)


@pytest.mark.parametrize("complement", [0.1, 2.1, 3.0, 50.0])
def test_any_value_on_the_complement(complement):
    vectors, values = np.linalg.qr(RNG.normal(size=(8, 3)))[0], np.array([9.0, 4, 2])
    pairs = cx.TruncatedEigenLinearOperator(values, vectors)
    inverse = cx.WoodburyLinearOperator(pairs, 0.1, complement=complement).inverse()
    dense = vectors * (values + 0.1 - complement) @ vectors.T + complement * np.eye(8)
    assert_allclose(inverse.as_matrix(), np.linalg.inv(dense), atol=1e-13)


def test_a_damping_far_below_the_one_that_was_factored_is_resolved():
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=(20, 50)), full_matrices=False)
    rows = left * np.logspace(0, -14, 20) @ right
    operator = cx.WoodburyLinearOperator(cx.GramLinearOperator(rows), 1.0).factor()
    inverse = operator.with_damping(1e-26).inverse()
    assert inverse.damping == 1e-26
    x = inverse.mv(b := rng.normal(size=50))
    left_over = rows.T @ (rows @ x) + inverse.damping * x - b
    assert np.linalg.norm(left_over) < 1e-14 * np.linalg.norm(x)
