import equinox as eqx
import jax
import lineax as lx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import curvax as cx
from curvax._solvers.sggn import operators


def random_problem(seed, dimension, points=40, dtype=np.float64):
    rng = np.random.default_rng(seed)
    shapes = (4, dimension), 4, 4, (points, dimension), points, points
    w, b, c, x, values, weights = (rng.normal(size=s).astype(dtype) for s in shapes)
    return cx.ShallowReLU(w, b / 4, c), cx.Samples(x, values, weights**2)


@jax.jit
def gauss_newton_matrices(network, samples):
    def of_planes(planes, _):
        moved = cx.ShallowReLU(planes[:, 1:], planes[:, 0], network.coefficients)
        return cx.shallow_residuals(moved, samples)

    def of_linear(linear, _):
        refit = cx.ShallowReLU(network.weights, network.biases, linear[1:], linear[0])
        return cx.shallow_residuals(refit, samples)

    return (
        cx.GaussNewtonLinearOperator(of_planes, network.planes).as_matrix(),
        cx.GaussNewtonLinearOperator(of_linear, np.zeros(5)).as_matrix(),
    )


dense = eqx.filter_jit(lambda operator: operator.as_matrix())


@pytest.mark.parametrize("dimension", [1, 3])
@given(seed=st.integers(0, 2**31))
def test_the_gauss_newton_matrix_factorises(dimension, seed):
    network, samples = random_problem(seed, dimension)
    of_planes, of_linear = gauss_newton_matrices(network, samples)
    layer = dense(cx.LayerGaussNewtonLinearOperator(network, samples))
    scaling = np.kron(np.diag(network.coefficients), np.eye(dimension + 1))
    np.testing.assert_allclose(scaling @ layer @ scaling, of_planes, atol=1e-10)
    mass = dense(cx.MassLinearOperator(network, samples))
    np.testing.assert_allclose(mass, of_linear, atol=1e-10)


def test_the_mass_matrix_has_condition_number_n_to_the_fourth():
    samples = cx.Samples((np.arange(4096) + 0.5) / 4096, np.zeros(4096))
    conditions = [
        np.linalg.cond(
            dense(cx.MassLinearOperator(cx.ShallowReLU.uniform(0, 1, n), samples))
        )
        for n in (32, 64, 128)
    ]
    np.testing.assert_allclose(np.diff(np.log2(conditions)), 4, atol=0.2)


@pytest.mark.parametrize(
    "kind", [cx.MassLinearOperator, cx.LayerGaussNewtonLinearOperator]
)
def test_products_and_solves_in_blocks(kind, monkeypatch):
    operator = kind(*random_problem(0, 2, points=601))
    matrix = np.asarray(operator.as_matrix())
    monkeypatch.setattr(operators, "_BLOCK_ENTRIES", 1)
    vector = np.random.default_rng(1).normal(size=operator.in_structure().shape)
    np.testing.assert_allclose(operator.mv(vector).ravel(), matrix @ vector.ravel())
    np.testing.assert_allclose(lx.diagonal(operator), np.diag(matrix))
    solution = lx.linear_solve(operator, vector, lx.Cholesky()).value
    np.testing.assert_allclose(matrix @ solution.ravel(), vector.ravel())
    single = kind(*random_problem(0, 2, dtype=np.float32))
    assert single.mv(vector).dtype == np.float32
