"""The Hessian, the Fisher matrix, the tangent kernel, sums, and block products."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import curvax as cx
from curvax._operators.products import batch_size, own_block

KEY, POINTS, CLASSES = jax.random.key(0), 70, 3


def network(seed):
    rng = np.random.default_rng(seed)
    y = {"in": rng.normal(size=(4, 6)), "out": rng.normal(size=(6, CLASSES))}
    return y, (rng.normal(size=(POINTS, 4)), rng.integers(CLASSES, size=POINTS))


def logits(y, data):
    return jnp.tanh(data[0] @ y["in"]) @ y["out"]


def entropy(labels, logits):
    logs = jax.nn.log_softmax(logits)
    return -jnp.sum(jnp.take_along_axis(logs, labels[:, None], 1))


def loss(y, data):
    return entropy(data[1], logits(y, data))


def fisher(y, data):
    loss = jax.tree_util.Partial(entropy, data[1])
    return cx.GaussNewtonLinearOperator(logits, y, data, loss=loss)


@jax.jit
def dense(y, data):
    flat, unravel = ravel_pytree(y)
    jacobian = jax.jacfwd(lambda y: logits(unravel(y), data))(flat)
    p = jax.nn.softmax(logits(y, data))
    metric = jax.vmap(lambda p: jnp.diag(p) - jnp.outer(p, p))(p)
    rows = jacobian.reshape(-1, len(flat))
    return {
        "hessian": jax.hessian(lambda y: loss(unravel(y), data))(flat),
        "fisher": jnp.einsum("pai,pab,pbj->ij", jacobian, metric, jacobian),
        "kernel": rows @ rows.T,
    }


def hessian(y, data):
    return cx.HessianLinearOperator(loss, y, data)


def kernel(y, data):
    return cx.TangentKernelLinearOperator(logits, y, data)


OPERATORS = {
    "hessian": hessian,
    "fisher": fisher,
    "kernel": kernel,
    "hessian sum": lambda y, data: cx.BatchSumLinearOperator(hessian, y, data, 35),
    "fisher sum": lambda y, data: cx.BatchSumLinearOperator(fisher, y, data, 32),
}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.slow(but="^(hessian|fisher)$")
@given(seed=st.integers(0, 1000))
def test_the_matrix_the_diagonal_and_the_tags(name, seed):
    operator = OPERATORS[name](*network(seed)).with_damping(0.5)
    expected = dense(*network(seed))[name.split()[0]] + 0.5 * np.eye(operator.in_size())
    assert_allclose(operator.as_matrix(), expected, atol=1e-10)
    assert_allclose(lx.diagonal(operator), np.diag(expected), atol=1e-10)
    assert lx.is_symmetric(operator)
    assert lx.is_positive_semidefinite(operator) == ("hessian" not in name)


@pytest.mark.parametrize("name", ["fisher", "kernel", "fisher sum"])
@pytest.mark.slow(but="kernel")
def test_the_sketch_is_unbiased(name):
    operator = OPERATORS[name](*network(0))
    keys = jax.random.split(KEY, 400)
    rows = jax.lax.map(lambda key: operator.sketch(16, key=key).factor, keys)
    expected = dense(*network(0))[name.split()[0]]
    error = np.einsum("ski,skj->ij", rows, rows) / 400 - expected
    assert np.linalg.norm(error) < 0.06 * np.linalg.norm(expected)


@pytest.mark.slow
def test_a_derivative_sees_what_the_term_of_a_sum_closes_over():
    points = network(0)[1][0]

    def top(s):
        def term(_, batch):
            return lx.MatrixLinearOperator(s * batch.T @ batch, lx.symmetric_tag)

        operator = cx.BatchSumLinearOperator(term, jnp.zeros(4), points, 32)
        return cx.Lanczos()(operator, 1, key=KEY).eigenvalues[0]

    assert_allclose(jax.grad(top)(2.0), np.linalg.norm(points, 2) ** 2)


def laplacians(y, points):
    def u(x):
        return jnp.tanh(jnp.tanh(x @ y["in"]) @ y["out"])

    inner = jax.vmap(lambda x: jnp.trace(jax.hessian(u)(x), axis1=1, axis2=2))(points)
    return inner, jax.vmap(u)(points[:9]), inner.mean()


@pytest.mark.parametrize(
    "kind", [cx.GaussNewtonLinearOperator, cx.TangentKernelLinearOperator]
)
@pytest.mark.slow(but="Gauss")
def test_a_block_product_by_rows_is_the_dense_one(kind):
    y, (points, _) = network(0)
    operator = kind(laplacians, y, points, 0.5)
    assert own_block(operator, 40)
    rng = np.random.default_rng(0)
    vectors = jax.tree.map(
        lambda x: rng.normal(size=(*x.shape, 40)), operator.in_structure()
    )

    def matrix(tree):
        return np.vstack([x.reshape(-1, 40) for x in jax.tree.leaves(tree)])

    found = cx.multiply(operator, vectors)
    assert_allclose(matrix(found), operator.as_matrix() @ matrix(vectors), atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("decays", [True, False])
def test_lanczos_sweeps_first_and_goes_on_if_they_fall_short(decays):
    rng = np.random.default_rng(0)
    width = 1 if decays else 30
    y = {
        "in": rng.normal(size=(width, 20)) / width,
        "out": rng.normal(size=(20, 12)) / 4,
    }
    if not decays:
        y["out"] = y["out"][:, :1]
    points = rng.normal(size=(300, width))
    operator = cx.GaussNewtonLinearOperator(laplacians, y, points)
    assert cx.Lanczos()._sweeps(operator, 32)
    found = cx.Lanczos()(operator, 32, key=KEY)
    expected = np.linalg.eigvalsh(operator.as_matrix())[::-1][:32]
    assert found.result == lx.RESULTS.successful
    assert_allclose(found.eigenvalues, expected, atol=1e-10 * expected[0])


def test_vectors_go_together_only_where_they_share_work():
    grid = jax.ShapeDtypeStruct((1000, 1000), "float64")
    stencil = lx.FunctionLinearOperator(lambda u: u - jnp.roll(u, 1), grid)
    assert batch_size(stencil, 16) == 1
    matrix = np.random.default_rng(0).normal(size=(300, 2000))
    assert batch_size(lx.MatrixLinearOperator(matrix), 16) == 16
    vectors = np.random.default_rng(1).normal(size=(2000, 301))
    found = cx.multiply(lx.MatrixLinearOperator(matrix), vectors)
    assert_allclose(found, matrix @ vectors, atol=1e-10)


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda make: make(loss=cx.CauchyLoss(0.1)), "not convex"),
        (
            lambda make: make(loss=lambda z: (z**2).sum() + 3 * z[0, 0] * z[0, 1]),
            "not convex",
        ),
        (lambda make: make(loss=lambda z: -1e-9 * (z**2).sum()), "not convex"),
        (lambda make: make(loss=lambda z: z**2), "needs one number"),
        (lambda make: make(loss="entropy"), "scalar function"),
        (lambda make: make(loss=jnp.sum, metric=1), "Pass one"),
        (lambda make: cx.multiply(make(), {"in": np.ones((4, 6, 2))}), "`vectors`"),
        (
            lambda _: cx.HessianLinearOperator(lambda y, _: jnp.log(y), -1.0),
            "not finite",
        ),
        (
            lambda _: cx.BatchSumLinearOperator(fisher, 1, (np.ones(2), np.ones(3)), 2),
            "first axes",
        ),
        (lambda _: cx.BatchSumLinearOperator(kernel, *network(0), 9), "pytrees like y"),
    ],
)
def test_bad_input_names_the_cause(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call(
            lambda **kwargs: cx.GaussNewtonLinearOperator(logits, *network(0), **kwargs)
        )
