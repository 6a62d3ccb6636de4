"""The Hessian solver, against matrices built from a chosen spectrum."""

import jax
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


def derivatives(system):
    """At zero: the solution's in forward mode, and its sum's in reverse."""

    def solution(t):
        return solve(*system(t)).value

    return jax.jit(jax.jacfwd(solution))(0.0), jax.jacrev(lambda t: solution(t).sum())(
        0.0
    )


@sizes
@pytest.mark.slow(but="^dense$")
def test_the_derivative_of_a_singular_solve_is_the_pseudoinverses(size):
    rng = np.random.default_rng(0)
    factor, change = rng.normal(size=(2, size, 7)) * np.linspace(1, 3, size)[:, None]
    weights, h = rng.normal(size=7), 1e-5

    def system(t):
        moved = factor + t * change
        return moved @ moved.T, moved @ (weights + t)

    def exact(t):
        matrix, b = system(t)
        return np.linalg.pinv(matrix, 1e-10, hermitian=True) @ b

    assert_allclose(solve(*system(0.0)).value, exact(0), atol=1e-10)
    slope, (forward, reverse) = (exact(h) - exact(-h)) / (2 * h), derivatives(system)
    assert_allclose(forward, slope, atol=1e-6 * np.abs(slope).max())
    assert_allclose(reverse, slope.sum(), atol=1e-5 * np.abs(slope).sum())


@sizes
@pytest.mark.slow
def test_the_derivative_of_a_regular_solve_in_any_units(size):
    matrix, b = with_spectrum(np.linspace(0.1, 1, size))
    change, units = np.add.outer(b, b) / size, np.logspace(-9, 9, size)

    def solution(t):
        return solve(np.outer(units, units) * (matrix + t * change), units * b).value

    slope = -np.linalg.solve(matrix, change @ np.linalg.solve(matrix, b))
    assert_allclose(units * jax.jacfwd(solution)(0.0), slope, atol=1e-7)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-5), ("f4", 3e-2)])
def test_minres_does_not_run_away_along_the_null_space(dtype, tolerance):
    rng = np.random.default_rng(1)
    for number in range(8):
        factor = rng.normal(size=(257, rng.integers(3, 100)))
        signs = rng.choice([1, (-1) ** number], factor.shape[1])
        matrix, b = factor * signs @ factor.T, rng.normal(size=257)
        solution = solve(matrix.astype(dtype), b.astype(dtype))
        exact = np.linalg.pinv(matrix, 1e-10, hermitian=True) @ b
        assert solution.result == lx.RESULTS.successful
        assert np.linalg.norm(
            solution.value - exact.astype(dtype)
        ) < tolerance * np.linalg.norm(exact)


def test_a_tiny_diagonal_entry_is_not_taken_for_a_unit():
    matrix = np.array([[1e-40, 1, 0], [1, 2, 1], [0, 1, 1]])
    assert_allclose(solve(matrix, matrix.sum(axis=1)).value, 1)
