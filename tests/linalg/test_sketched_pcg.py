import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest
from numpy.testing import assert_allclose

import curvax as cx

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("shape", [(200, 30), (30, 30), (30, 200)])
@pytest.mark.slow(but="[01]")
def test_it_applies_the_pseudoinverse(shape):
    matrix, b = RNG.normal(size=shape), RNG.normal(size=shape[0])
    x = lx.linear_solve(lx.MatrixLinearOperator(matrix), b, cx.SketchedPCG()).value
    expected = np.linalg.pinv(matrix) @ b
    assert_allclose(x, expected, atol=1e-8 * np.abs(expected).max())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.slow(but="^float32$")
def test_units_of_the_unknowns_do_not_matter(dtype):
    matrix, b = RNG.normal(size=(100, 10)), RNG.normal(size=100)
    units = np.logspace(-9, 9, 10)
    operator = lx.MatrixLinearOperator(jnp.asarray(matrix * units, dtype))
    x = lx.linear_solve(operator, jnp.asarray(b, dtype), cx.SketchedPCG()).value
    assert x.dtype == dtype
    assert_allclose(np.asarray(x) * units, np.linalg.lstsq(matrix, b)[0], atol=1e-4)


@pytest.mark.slow
def test_damping_rows_stay_out_of_the_sketch(optimised):
    """20,000 unknowns, of which the damping hides all but 30, and a sketch of 100."""
    jacobian = 0.7 ** np.arange(200)[:, None] * RNG.normal(size=(200, 20_000)) / 140
    b = RNG.normal(size=200), np.zeros(20_000)
    expected = (
        np.linalg.solve(jacobian @ jacobian.T + 1e-6 * np.eye(200), b[0]) @ jacobian
    )

    def steps(order):
        operator = lx.FunctionLinearOperator(
            lambda v: (jacobian @ v, 1e-3 * v[::order]),
            jax.ShapeDtypeStruct((20_000,), "float64"),
        )
        solution = lx.linear_solve(operator, b, cx.SketchedPCG(max_rank=100))
        assert_allclose(solution.value, expected, atol=1e-3 * np.abs(expected).max())
        return solution.stats["num_steps"]

    # Reversed, the block gives the same system, but is not recognised.
    assert 2 * steps(1) < steps(-1)


@pytest.mark.slow
def test_inside_levenberg_marquardt():
    t = np.linspace(0, 800, 40)

    def residuals(p, _):
        return p["a"] * (1 - jnp.exp(-p["b"] * t)) - 240 * (1 - np.exp(-5e-4 * t))

    solver = optx.LevenbergMarquardt(1e-10, 1e-10, linear_solver=cx.SketchedPCG())
    fit = optx.least_squares(residuals, solver, {"a": 500.0, "b": 1e-4}).value
    assert_allclose([fit["a"], fit["b"]], [240, 5e-4], rtol=1e-7)


@pytest.mark.parametrize("noise", [0, 1])
def test_ill_conditioning_gives_the_right_answer_or_a_failure(noise):
    left, _, right = np.linalg.svd(RNG.normal(size=(200, 50)), full_matrices=False)
    for decades in 4, 6, 8, 10:
        matrix = left * np.logspace(0, -decades, 50) @ right
        b = matrix.sum(axis=1) + noise * RNG.normal(size=200)
        operator = lx.MatrixLinearOperator(jnp.asarray(matrix))
        solution = lx.linear_solve(operator, b, cx.SketchedPCG(), throw=False)
        if decades <= 6 or solution.result == lx.RESULTS.successful:
            expected = np.linalg.lstsq(matrix, b)[0]
            assert solution.result == lx.RESULTS.successful
            assert_allclose(solution.value, expected, atol=1e-4 * abs(expected).max())


def solve(matrix, b, **settings):
    operator = lx.MatrixLinearOperator(jnp.asarray(matrix))
    solution = lx.linear_solve(operator, b, cx.SketchedPCG(**settings), throw=False)
    return solution.value, solution.result == lx.RESULTS.successful


def test_every_regular_matrix_of_entries_from_one_to_six():
    matrices = 1.0 + np.indices((6,) * 4).reshape(4, -1).T.reshape(-1, 2, 2)
    matrices = matrices[np.abs(np.linalg.det(matrices)) > 0.5]
    x, success = jax.lax.map(lambda a: solve(a, a.sum(axis=1)), matrices)
    assert len(matrices) == 1210 and np.all(success)
    assert_allclose(x, 1, rtol=1e-10)


@pytest.mark.slow
def test_a_success_on_a_nearly_singular_wide_matrix_has_a_small_residual():
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=(100, 2000)), full_matrices=False)
    for least in 1e-6, 1e-8, 1e-10, 0:
        matrix, b = left * np.r_[np.ones(99), least] @ right, rng.normal(size=100)
        x, success = solve(matrix, b, max_steps=None if least == 1e-10 else 300)
        assert success or least < 1e-6
        assert not success or np.linalg.norm(matrix @ x - b) < 1e-7 * np.linalg.norm(b)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-9), ("f4", 1e-4)])
@pytest.mark.slow(but="f4")
def test_rows_that_collide_in_the_sketch(dtype, tolerance):
    """Only 100 rows count, so two in one bucket cost the sketch a rank."""
    mixed = np.linalg.qr(np.random.default_rng(0).normal(size=(100, 100)))[0]
    graded = np.eye(2000, 100) @ (np.geomspace(1, 0.01, 100)[:, None] * mixed)
    run = jax.jit(lambda a, b, key: solve(a.astype(dtype), b.astype(dtype), key=key))
    for matrix, b, keys in (
        (np.eye(2000, 100), np.ones(2000), 20),
        (graded, graded.sum(1), 4),
    ):
        for seed in range(keys):
            x, success = run(matrix, b, jax.random.key(seed))
            assert success
            assert_allclose(x, 1, rtol=tolerance)
