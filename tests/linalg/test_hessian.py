"""The Hessian solver, against matrices built from a chosen spectrum."""

import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import curvax as cx

sizes = pytest.mark.parametrize("size", [12, 300], ids=["dense", "iterative"])


def with_spectrum(values):
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(len(values), len(values))))[0]
    return basis * values @ basis.T, rng.normal(size=len(values))


def solve(matrix, b, solver=None):
    operator = lx.MatrixLinearOperator(jnp.asarray(matrix))
    return lx.linear_solve(operator, b, solver or cx.HessianSolver(), throw=False)


@sizes
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-7), ("f4", 2e-2)])
def test_an_indefinite_matrix_in_any_units(size, dtype, tolerance):
    matrix, x = with_spectrum(np.r_[-0.01, np.logspace(-2, 0, size - 1)])
    for units in np.ones(size), np.logspace(-9, 9, size):
        scaled, b = units[:, None] * matrix * units, units * (matrix @ x)
        solution = solve(scaled.astype(dtype), b.astype(dtype))
        assert solution.result == lx.RESULTS.successful
        assert solution.value.dtype == dtype
        assert_allclose(units * np.asarray(solution.value), x, atol=tolerance)


@sizes
def test_small_eigenvalues_are_not_taken_for_zeros(size):
    matrix, b = with_spectrum(np.r_[1e-9, np.linspace(0.1, 1, size - 1)])
    assert_allclose(solve(matrix, b).value, np.linalg.solve(matrix, b), rtol=1e-3)


@sizes
def test_a_singular_matrix_gives_a_bounded_generalised_inverse(size):
    matrix, x = with_spectrum(np.r_[np.zeros(5), np.linspace(0.1, 1, size - 5)])
    b = matrix @ x
    assert_allclose(matrix @ solve(matrix, b).value, b, atol=1e-8)
    # Reverse mode solves for cotangents outside the range. It must agree with forward.
    for outside in 1, 1e-4:
        cotangent = b + outside * x
        solution = solve(matrix, cotangent)
        assert solution.result == lx.RESULTS.successful
        assert np.abs(solution.value).max() < 1e4
        forward = cotangent @ solve(matrix, b).value
        assert_allclose(solution.value @ b, forward, rtol=1e-6)


@sizes
def test_the_identity_and_zeros(size):
    b = np.arange(1.0, size + 1)
    assert_allclose(solve(np.eye(size), b).value, b)
    for matrix, rhs in (np.eye(size), 0 * b), (np.zeros((size, size)), b):
        solution = solve(matrix, rhs)
        assert solution.result == lx.RESULTS.successful
        assert not np.any(solution.value)


@sizes
def test_bad_systems_are_failures(size):
    matrix, b = with_spectrum(np.linspace(0.1, 1, size))
    assert solve(np.triu(matrix), b).result == lx.RESULTS.breakdown
    assert solve(matrix, np.nan * b).result != lx.RESULTS.successful
    assert solve(np.nan * matrix, b).result != lx.RESULTS.successful


def test_the_step_cap_is_a_failure():
    system = with_spectrum(np.linspace(0.1, 1, 300))
    capped = solve(*system, cx.HessianSolver(max_steps=3))
    assert capped.result == lx.RESULTS.max_steps_reached
