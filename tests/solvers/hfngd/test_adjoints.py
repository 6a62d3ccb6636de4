"""Derivatives of HFNGD's solutions, against closed forms and finite differences."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import curvax as cx

T = np.linspace(0, 2, 30)
DATA = 3 * np.exp(-1.5 * T) + np.random.default_rng(0).normal(size=30) / 5

MATRIX_FREE = optx.ImplicitAdjoint(cx.HessianSolver())
CHECKPOINTED = optx.RecursiveCheckpointAdjoint()
ours = pytest.mark.parametrize(
    "adjoint", [MATRIX_FREE, CHECKPOINTED], ids=["implicit", "checkpointed"]
)


def decay(p, tilt):
    return p["height"] * jnp.exp(-p["rate"] * T) - DATA - tilt * T, 2 * p["rate"] + tilt


def fit_decay(tilt, solver=None, **kwargs):
    start = {"height": 1, "rate": 1.0}
    solver = solver or cx.HFNGD()
    return optx.least_squares(decay, solver, start, tilt, has_aux=True, **kwargs)


@pytest.fixture(scope="module")
def slopes():
    """Those of the rate and of the loss in the tilt. The residual is far from zero."""

    def by_scipy(tilt):
        def residual(p):
            return p[0] * np.exp(-p[1] * T) - DATA - tilt * T

        fit = least_squares(residual, [3, 1.5], "cs", ftol=None, xtol=1e-15, gtol=None)
        return np.array([fit.x[1], fit.cost])

    return (by_scipy(1e-4) - by_scipy(-1e-4)) / 2e-4


@pytest.mark.parametrize(
    "adjoint", [optx.ImplicitAdjoint(), MATRIX_FREE], ids=["default", "matrix-free"]
)
@pytest.mark.slow(but="default")
def test_both_modes_through_the_implicit_adjoint(adjoint, slopes):
    def rate(tilt):
        return fit_decay(tilt, adjoint=adjoint).value["rate"]

    assert_allclose(jax.jvp(rate, (0.0,), (1.0,))[1], slopes[0], rtol=1e-4)
    assert_allclose(jax.grad(rate)(0.0), slopes[0], rtol=1e-4)


@pytest.mark.slow
def test_the_checkpointed_adjoint_covers_value_aux_and_loss(slopes):
    def outputs(tilt):
        fit = fit_decay(tilt, adjoint=CHECKPOINTED)
        return fit.value["rate"], fit.aux, fit.stats["loss"]

    expected = slopes[0], 2 * slopes[0] + 1, slopes[1]
    assert_allclose(jax.jacrev(outputs)(0.0), expected, rtol=1e-4)


@pytest.mark.slow
def test_best_so_far_keeps_the_checkpointed_derivative(slopes):
    def outputs(tilt):
        solver = optx.BestSoFarLeastSquares(cx.HFNGD())
        fit = fit_decay(tilt, solver, adjoint=CHECKPOINTED)
        return fit.value["rate"], fit.aux

    assert_allclose(jax.jacrev(outputs)(0.0), [slopes[0], 2 * slopes[0] + 1], rtol=1e-4)


@ours
@pytest.mark.slow
def test_roots_of_a_closure_in_float32_even_from_the_root(adjoint):
    def cube_root(a, start):
        return optx.root_find(
            lambda x, _: x**3 - a, cx.HFNGD(), start, adjoint=adjoint
        ).value

    a, start = jnp.array([[8, 27], [2, 2]], "float32")
    in_a, in_start = jax.vmap(jax.grad(cube_root, (0, 1)))(a, start)
    assert in_a.dtype == jnp.float32
    assert_allclose(in_a, [1 / 12, 1 / 27], rtol=1e-5)
    assert not np.any(in_start)


@ours
@pytest.mark.slow
def test_redundant_unknowns_leave_the_prediction_differentiable(adjoint):
    def product(data):
        def residual(p, data):
            return p[0] * p[1] * T - data

        start = jnp.array([1.0, 2.0, 3.0])
        p = optx.least_squares(residual, cx.HFNGD(), start, data, adjoint=adjoint).value
        return p[0] * p[1]

    assert_allclose(jax.grad(product)(DATA), T / (T @ T), atol=1e-9)


def test_second_derivatives():
    def root(a):
        return optx.least_squares(
            lambda x, a: x**3 - a, cx.HFNGD(), 1.0, a, adjoint=MATRIX_FREE
        ).value

    assert_allclose(jax.hessian(root)(8.0), -2 / 9 / 32, rtol=1e-8)


def test_steps_by_hand_see_what_the_residual_closes_over():
    def root(a):
        def fn(x, _):
            return x**3 - a, None

        solver, y, tags = cx.HFNGD(), jnp.array(2.1), frozenset()
        state = solver.init(fn, y, None, {}, None, None, tags)
        for _ in range(5):
            y, state, _ = solver.step(fn, y, None, {}, state, tags)
        return y

    assert_allclose(jax.jit(jax.grad(root))(8.0), 1 / 12, rtol=1e-8)


@ours
@pytest.mark.slow
def test_a_large_solution_is_differentiated_without_a_matrix(adjoint):
    n = 20_000
    truth, weights = np.random.default_rng(0).uniform(-1, 1, size=(2, n))

    def image(y):
        return y + y**3 / 10 + jnp.roll(y, 1) / 4

    def weighted(data):
        solver = cx.HFNGD(policy=cx.SketchPolicy(max_rank=8), residual_rtol=0)
        fit = optx.least_squares(
            lambda y, data: image(y) - data, solver, jnp.zeros(n), data, adjoint=adjoint
        )
        return weights @ fit.value

    compiled = jax.jit(jax.grad(weighted)).lower(image(truth)).compile()
    shapes = set(re.findall(r"f64\[([\d,]+)\]", compiled.as_text()))
    assert n <= max(math.prod(map(int, s.split(","))) for s in shapes) < 100 * n
    # The gradient g solves Jᵀg = weights.
    (recovered,) = jax.vjp(image, truth)[1](compiled(image(truth)))
    assert_allclose(recovered, weights, atol=1e-7)
