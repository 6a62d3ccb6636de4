"""Every linear solver against dense answers, on thousands of small systems."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import curvax as cx
from tests.linalg.systems import (
    assert_full_precision,
    matrices,
    norms,
    over_cases,
    precisions,
    rounded,
    symmetric_matrices,
    times,
)

solvers = pytest.mark.parametrize(
    "solver",
    [cx.PCG(1e-10), cx.HessianSolver(), cx.SketchedPCG()],
    ids=lambda solver: type(solver).__name__,
)


def positive(matrix):
    return lx.MatrixLinearOperator(matrix, lx.positive_semidefinite_tag)


def solve_all(solver, operator_of, a, b, dtype):
    """The solutions, and whether each is a success."""

    def solve(a, b):
        solution = lx.linear_solve(operator_of(a), b, solver, throw=False)
        return solution.value, solution.result == lx.RESULTS.successful

    return over_cases(solve, dtype, a, b)


def dense_answers(a, b, dtype):
    """A⁺b, the condition number on the range, and whether the rank is full."""
    cut = 100 * np.finfo(float).eps
    values = np.linalg.svd(a, compute_uv=False)
    kept = values > cut * values[:, :1]
    condition = np.maximum(values[:, 0] / np.where(kept, values, np.inf).min(1), 1)
    return times(np.linalg.pinv(a, cut), b), condition, kept.all(1)


def vectors(a, dtype, consistent):
    """Right-hand sides of small integers, or the images of such."""
    rng = np.random.default_rng(0)
    b = rng.integers(-9, 10, a.shape[::2] if consistent else a.shape[:2]).astype(float)
    return rounded(times(a, b), dtype) if consistent else b


def assert_all(holds):
    assert np.all(holds), f"cases {np.flatnonzero(~holds)} of {len(holds)}"


@precisions
@pytest.mark.parametrize("n", [2, 9])
def test_pcg(n, dtype):
    eps, a = np.finfo(dtype).eps, symmetric_matrices(200, n, dtype, definite=True)
    b, rtol = vectors(a, dtype, consistent=True), eps ** (2 / 3)
    x, success = solve_all(cx.PCG(float(rtol)), positive, a, b, dtype)
    exact, condition, _ = dense_answers(a, b, dtype)
    assert_all(success)
    rounding = 4 * eps * np.linalg.norm(a, axis=(1, 2)) * norms(x)
    assert_all(norms(b - times(a, x)) <= rtol * norms(b) + rounding)
    assert_all(norms(x - exact) <= 2 * rtol * condition * norms(exact))

    # A b outside the range has no solution, and nothing may pass for one.
    b = vectors(a, dtype, consistent=False)
    x, success = solve_all(cx.PCG(float(rtol)), positive, a, b, dtype)
    assert_all(~success | (norms(b - times(a, x)) <= 2 * eps**0.5 * norms(b)))


@precisions
@pytest.mark.parametrize(("n", "count"), [(2, 200), (9, 200), (257, 2)])
@pytest.mark.slow(but="^(?!257)")
def test_hessian_solver(n, count, dtype):
    eps, a = np.finfo(dtype).eps, symmetric_matrices(count, n, dtype, definite=False)
    b = np.concatenate([vectors(a, dtype, consistent) for consistent in (True, False)])
    a = np.concatenate([a, a])
    solver = cx.HessianSolver(max_steps=1000)
    x, success = solve_all(solver, lx.MatrixLinearOperator, a, b, dtype)
    exact, condition, full_rank = dense_answers(a, b, dtype)
    size, residual = np.linalg.norm(a, 2, axis=(1, 2)), b - times(a, x)
    allowed = 20 * size * (eps**0.5 * norms(b) + n * eps * size * norms(x))

    # MINRES may need a step for each unit of an indefinite matrix's condition number.
    resolved = condition < (eps**-0.5 if n <= 256 else 300)
    accuracy = 100 * eps if n <= 256 else eps**0.5
    reach = norms(exact) + norms(b) / np.where(size > 0, size, 1)
    # Past that, it may weight the residuals of a singular system by their units.
    unweighted = success & (resolved | full_rank | (n <= 256))
    assert_all(~unweighted | (norms(times(a, residual)) <= allowed))
    assert_all(success | ~resolved)
    assert_all(~resolved | (norms(x - exact) <= accuracy * condition * reach))


@precisions
@pytest.mark.parametrize("shape", [(2, 2), (3, 7), (40, 6)], ids=str)
@pytest.mark.slow(but="float64")
def test_sketched_pcg(shape, dtype):
    eps, a = np.finfo(dtype).eps, matrices(200, *shape, dtype)
    b = np.concatenate([vectors(a, dtype, consistent) for consistent in (True, False)])
    a = np.concatenate([a, a])
    x, success = solve_all(cx.SketchedPCG(), lx.MatrixLinearOperator, a, b, dtype)
    exact, condition, full_rank = dense_answers(a, b, dtype)
    assert_all(~success | (norms(times(a, x - exact)) <= eps**0.5 * norms(b)))

    resolved = full_rank & (condition < eps ** (-1 / 3))
    reach = norms(exact) + norms(b) / np.linalg.norm(a + eps**4, axis=(1, 2))
    assert_all(success | ~resolved)
    allowed = (1e-10 + 10 * eps * condition**2) * reach
    assert_all(~resolved | (norms(x - exact) <= allowed))


@solvers
@pytest.mark.slow(but="^PCG$")
def test_lineax_can_invert_and_differentiate_with_it(solver):
    a, b = np.array([[2.0, 1], [1, 3]]), np.array([1.0, 2])

    def total(factor):
        inverse = lx.invert(positive(factor * a), solver, options={"y0": None})
        return jnp.sum(inverse.mv(b))

    expected = np.linalg.solve(a, b).sum()
    assert_allclose(jax.value_and_grad(total)(2.0), (expected / 2, -expected / 4))


@solvers
@pytest.mark.parametrize("n", [8, 300])
def test_its_products_are_in_full_precision(solver, n):
    def solve(values):
        operator = lx.DiagonalLinearOperator(values)
        operator = lx.TaggedLinearOperator(operator, lx.positive_semidefinite_tag)
        settings = {"options": {"y0": values}, "throw": False}
        return lx.linear_solve(operator, values, solver, **settings).value

    assert_full_precision(solve, jnp.ones(n, "float32"))
