import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import curvax as cx


def positive(matrix):
    return lx.MatrixLinearOperator(jnp.asarray(matrix), lx.positive_semidefinite_tag)


def diagonal(values):
    operator = lx.DiagonalLinearOperator(jnp.asarray(values))
    return lx.TaggedLinearOperator(operator, lx.positive_semidefinite_tag)


def solve(operator, b, solver=None, **kwargs):
    return lx.linear_solve(operator, jnp.asarray(b), solver or cx.PCG(), **kwargs)


@given(seed=st.integers(0, 10**6), decades=st.floats(0, 6))
def test_success_means_that_the_true_residual_is_small(seed, decades):
    rng = np.random.default_rng(seed)
    q = np.linalg.qr(rng.normal(size=(20, 20)))[0]
    matrix, b = (q * np.logspace(0, decades, 20)) @ q.T, rng.normal(size=20)
    x = solve(positive(matrix), b, cx.PCG(rtol=1e-8)).value
    assert np.linalg.norm(matrix @ x - b) <= 1.01e-8 * np.linalg.norm(b)


def test_exact_convergence_in_float32():
    b = jax.random.normal(jax.random.key(0), (43_000,), "float32")
    solution = solve(diagonal(jnp.ones_like(b)), b, cx.PCG(rtol=0.0))
    assert_allclose(solution.value, b, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [1.0, 1e-15])
def test_a_tiny_operator(dtype, size):
    solution = solve(diagonal(np.array([1e-15, 2e-15], dtype)), np.full(2, size, dtype))
    assert solution.value.dtype == dtype
    assert_allclose(solution.value, [size * 1e15, size * 5e14], rtol=1e-6)


def test_zero_nan_singular_and_indefinite_systems():
    def outcome(values, b):
        return solve(diagonal(np.array(values, float)), np.array(b, float), throw=False)

    zero = outcome([1, 2], [0, 0])
    assert zero.result == lx.RESULTS.successful
    assert zero.stats["num_products"] == 0 and np.all(zero.value == 0)
    assert outcome([1, 2], [1, np.nan]).result == lx.RESULTS.nonfinite_input
    assert outcome([1, 2], [1, np.inf]).result == lx.RESULTS.nonfinite_input
    assert outcome([1, np.nan], [1, 1]).result != lx.RESULTS.successful
    singular = outcome([1, 0], [1, 0])
    assert singular.result == lx.RESULTS.successful
    assert_allclose(singular.value, [1, 0])
    assert outcome([1, 0], [1, 1]).result != lx.RESULTS.successful
    assert outcome([1, -1], [1, 1]).result == lx.RESULTS.breakdown


@pytest.mark.parametrize("size", [1e-16, 1e-25])
def test_tiny_cotangents_do_not_underflow(size):
    values = 1e8 * jnp.arange(1, 9, dtype="float32")
    solver = cx.PCG(rtol=1e-6, atol=1e-6)
    _, pull = jax.vjp(lambda b: solve(diagonal(values), b, solver).value, values)
    expected = size / np.asarray(values, float)
    assert_allclose(pull(jnp.full_like(values, size))[0], expected, rtol=1e-5)


def test_the_step_cap_fails_or_returns_the_iterate_so_far():
    values, b = np.arange(1.0, 9), np.ones(8)
    capped = solve(diagonal(values), b, cx.PCG(max_steps=2), throw=False)
    assert capped.result == lx.RESULTS.max_steps_reached
    cut = solve(diagonal(values), b, cx.PCG(max_steps=2, truncate=True))
    krylov = np.stack([b, values * b], axis=1)
    best = np.linalg.solve(krylov.T @ (values[:, None] * krylov), krylov.T @ b)
    assert_allclose(cut.value, krylov @ best)
    assert not cut.stats["converged"]
    assert (cut.stats["num_steps"], cut.stats["num_products"]) == (2, 3)


def test_a_good_first_guess_needs_no_step():
    values = jnp.arange(1.0, 9)
    solution = solve(diagonal(values), np.ones(8), options={"y0": 1 / values})
    assert solution.stats["num_steps"] == 0
    assert_allclose(solution.value, 1 / values)


@pytest.mark.parametrize("solver", [cx.PCG(1e-10), lx.CG(1e-10, 1e-10)])
def test_a_woodbury_preconditioner_saves_steps_and_survives_grad(solver):
    values = np.concatenate([np.logspace(6, 0, 20), np.zeros(30)])
    top = cx.TruncatedEigenLinearOperator(values[:18], np.eye(50, 18))
    options = {"preconditioner": cx.WoodburyLinearOperator(top, 0.1).inverse()}

    def total(b):
        solution = solve(diagonal(values + 0.1), b, solver, options=options)
        return jnp.sum(solution.value), solution.stats["num_steps"]

    gradient, steps = jax.grad(total, has_aux=True)(jnp.ones(50))
    assert steps <= 6
    assert_allclose(gradient, 1 / (values + 0.1), rtol=1e-8)


@pytest.mark.parametrize("name", ["bcsstk03", "gr_30_30"])
def test_reference_matrices(name, reference_data):
    matrix = (
        scipy.io.mmread(
            reference_data / "matrices" / f"{name}.mtx", spmatrix=False
        ).toarray()
        * 1.0
    )
    x = np.ones(len(matrix))
    solution = solve(positive(matrix), matrix @ x, cx.PCG(1e-14))
    assert_allclose(solution.value, x, rtol=1e-6)


def test_bad_input_names_the_cause():
    with pytest.raises(ValueError, match="positive semidefinite"):
        solve(lx.MatrixLinearOperator(jnp.eye(2)), np.ones(2))
    with pytest.raises(ValueError, match="preconditioner"):
        options = {"preconditioner": diagonal(np.ones(3))}
        solve(diagonal(np.ones(2)), np.ones(2), options=options)
    with pytest.raises(ValueError, match="max_steps"):
        cx.PCG(max_steps=0)


@pytest.mark.parametrize("solver", [cx.PCG(atol=1e-8), lx.Normal(cx.PCG(atol=1e-8))])
def test_atol_does_not_swallow_a_small_derivative(solver):
    values = jnp.linspace(1.0, 3, 30)

    @jax.jit
    def derivatives(direction):
        def solution(b):
            return solve(diagonal(values), b, solver).value

        forward = jax.jvp(solution, (values,), (direction,))[1]
        return forward, jax.vjp(solution, values)[1](direction)[0]

    for size in 1e-7, 1e-9, 1e-10, 1e-200:
        for found in derivatives(np.full(30, size)):
            assert_allclose(found, size / values, rtol=1e-4)


def test_atol_counts_in_full_at_the_cap():
    values, b = np.linspace(1, 3, 30), np.ones(30)
    solution = solve(diagonal(values), b, cx.PCG(rtol=0, atol=1e-2, max_steps=8))
    assert 1e-6 < np.linalg.norm(values * solution.value - b) < 1e-2
