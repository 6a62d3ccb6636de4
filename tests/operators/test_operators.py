"""Every operator against its dense matrix."""

import equinox as eqx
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

DATA = np.random.default_rng(0).normal(size=(3, 5))
VALUES = np.array([3.0, 2.0, 0.5])


def tree(x):
    """Split the last axis into a pytree of five entries."""
    return {"a": x[..., 0], "b": x[..., 1:].reshape(*x.shape[:-1], 2, 2)}


def flat(x):
    return ravel_pytree(x)[0]


def eye(x):
    return jnp.eye(5, dtype=x.dtype)


# Each builds, from a 3 × 5 array, an operator on `tree` and its dense matrix.
def gauss_newton(x, weights=None):
    def fn(y, x):
        out = jnp.tanh(x @ flat(y))
        return out[0], out[1:]

    jacobian = x * (1 - jnp.tanh(x @ x[0] / 4) ** 2)[:, None]
    metric, weighted = None, jacobian
    if weights is not None:
        diagonal = lx.DiagonalLinearOperator((weights[0], weights[1:]))
        metric = lx.TaggedLinearOperator(diagonal, lx.positive_semidefinite_tag)
        weighted = weights[:, None] * jacobian
    operator = cx.GaussNewtonLinearOperator(fn, tree(x[0] / 4), x, 0.5, metric=metric)
    return operator, jacobian.T @ weighted + 0.5 * eye(x)


def weighted(x):
    return gauss_newton(x, x[:, 1] ** 2)


def eigen(x, orthonormal=True):
    vectors = jnp.linalg.qr(x.T)[0] if orthonormal else x.T
    values = jnp.asarray(VALUES, x.dtype) * x[0, 0] ** 2
    columns = jax.tree.map(lambda v: jnp.moveaxis(v, 0, -1), tree(vectors.T))
    operator = cx.TruncatedEigenLinearOperator(values, columns)
    return operator, vectors @ jnp.diag(values) @ vectors.T


def gram(x):
    return cx.GramLinearOperator(tree(x)), x.T @ x


def woodbury(x, make=eigen):
    operator, dense = make(x)
    damping = x[1, 1] ** 2
    return cx.WoodburyLinearOperator(operator, damping), dense + damping * eye(x)


def nystrom(x):
    operator, dense = eigen(x)
    q = jnp.linalg.qr(x.T)[0]
    dense += 0.5 * q @ q.T + 2 * (eye(x) - q @ q.T)
    return cx.WoodburyLinearOperator(operator, 0.5, complement=2.0), dense


def inverse(make):
    def build(x):
        operator, dense = make(x)
        return operator.inverse(), jnp.linalg.inv(dense)

    return build


DEFINITE = {
    "gauss-newton": gauss_newton,
    "weighted": weighted,
    "woodbury": woodbury,
    "eigen inverse": inverse(woodbury),
    "skew inverse": inverse(lambda x: woodbury(x, lambda x: eigen(x, False))),
    "gram inverse": inverse(lambda x: woodbury(x, gram)),
    "nystrom inverse": inverse(nystrom),
}
ALL = DEFINITE | {"eigen": eigen, "gram": gram, "nystrom": nystrom}


def assert_pairs_close(pairs, tolerance):
    for ours, dense in pairs:
        assert ours.dtype == dense.dtype
        assert_allclose(ours, dense, atol=tolerance * np.abs(dense).max())


@pytest.mark.parametrize("name", ALL)
@pytest.mark.slow(but="gauss|gram")
def test_products_and_algebra(name):
    def pairs(x):
        operator, dense = ALL[name](x)
        assert lx.is_symmetric(operator) and lx.is_positive_semidefinite(operator)
        v = x[2]
        combined = (2 * operator + operator.T @ lx.conj(operator) - operator / 4).mv
        return [
            (operator.as_matrix(), dense),
            (flat(lx.materialise(operator).mv(tree(v))), dense @ v),
            (flat(combined(tree(v))), 1.75 * dense @ v + dense @ dense @ v),
            (lx.diagonal(operator), jnp.diag(dense)),
            (lx.tridiagonal(operator)[1], jnp.diag(dense, 1)),
        ]

    assert_pairs_close(jax.jit(pairs)(DATA), 1e-11)


@pytest.mark.parametrize("n", [1, 32, 33, 70])
def test_dense_forms_across_blocks_of_columns(n):
    factor = np.random.default_rng(0).normal(size=(3, n))
    operator, dense = cx.GramLinearOperator(factor), factor.T @ factor
    assert_allclose(operator.as_matrix(), dense)
    assert_allclose(lx.tridiagonal(operator)[1], np.diag(dense, 1))


@pytest.mark.parametrize("name", DEFINITE)
@pytest.mark.slow(but="gauss|gram")
def test_lineax_solves_with_it(name):
    @eqx.filter_jit
    def pairs(x):
        operator, dense = DEFINITE[name](x)
        expected = jnp.linalg.solve(dense, x[2])
        return [
            (flat(lx.linear_solve(operator, tree(x[2]), solver).value), expected)
            for solver in (lx.AutoLinearSolver(True), lx.CG(1e-12, 1e-12))
        ]

    assert_pairs_close(pairs(jnp.asarray(DATA)), 1e-8)


@eqx.filter_jit
def products(operator, vectors):
    return jax.vmap(operator.mv)(vectors)


@pytest.mark.parametrize("kind", ["eigen", "gram"])
@given(seed=st.integers(0, 10**6), decades=st.floats(0, 20), top=st.floats(-8, 8))
def test_inverse_is_definite_and_backward_stable_at_tiny_damping(
    kind, seed, decades, top
):
    rng = np.random.default_rng(seed)
    vectors = np.linalg.qr(rng.normal(size=(80, 30)))[0]
    values = np.logspace(top, top - decades, 30)
    factor = np.linalg.qr(rng.normal(size=(30, 30)))[0] @ (vectors * values**0.5).T
    low_rank = {
        "eigen": cx.TruncatedEigenLinearOperator(values, vectors),
        "gram": cx.GramLinearOperator(factor),
    }[kind]
    damping = 1e-14 * values[0]
    inverse = cx.WoodburyLinearOperator(low_rank, damping).inverse()
    # The top eigenvectors are the hard right-hand sides.
    b = np.concatenate([vectors.T, rng.normal(size=(50, 80))])
    x = np.asarray(products(inverse, b))
    residual = x @ (vectors * values) @ vectors.T + damping * x - b
    size = values[0] * np.linalg.norm(x, axis=1) + np.linalg.norm(b, axis=1)
    assert np.max(np.linalg.norm(residual, axis=1) / size) < 1e-13
    gram = b @ x.T
    scale = np.sqrt(np.diag(gram))
    assert np.linalg.eigvalsh((gram + gram.T) / np.outer(scale, scale))[0] > 0


def test_the_jacobian_is_exposed_even_with_only_a_reverse_rule():
    cube = jax.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x**2 * g,))
    operator = cx.GaussNewtonLinearOperator(lambda y, _: DATA @ cube(y), DATA[0])
    jacobian = DATA * 3 * DATA[0] ** 2
    assert_allclose(operator.jacobian.as_matrix(), jacobian)
    assert_allclose(operator.as_matrix(), jacobian.T @ jacobian)


def test_bad_input_names_the_cause():
    def fn(y, _):
        return jnp.log(y)

    ones, low_rank = jnp.ones(3), cx.GramLinearOperator(DATA)
    model = eqx.nn.MLP(1, 1, 2, 1, key=jax.random.key(0))
    make = cx.GaussNewtonLinearOperator
    for message, bad in {
        "damping.*negative": lambda: make(fn, ones, damping=-1.0),
        "not finite at": lambda: make(fn, -ones),
        "partition": lambda: make(fn, model),
        "complex": lambda: make(fn, ones.astype(complex)),
        "metric": lambda: make(fn, ones, metric=ones),
        "shape of the vector": lambda: make(fn, ones).mv(jnp.ones(4)),
        "as columns": lambda: cx.TruncatedEigenLinearOperator(VALUES, DATA),
        "eigenvalue is neg": lambda: cx.TruncatedEigenLinearOperator(-VALUES, DATA.T),
        "number ≥ 0": lambda: cx.WoodburyLinearOperator(low_rank, -1.0),
        "no inverse": lambda: cx.WoodburyLinearOperator(low_rank, 0.0).inverse(),
        "low_rank": lambda: cx.WoodburyLinearOperator(DATA, 1.0),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            bad()


def test_a_traced_negative_damping_is_refused_at_run_time():
    @eqx.filter_jit
    def product(damping):
        operator = cx.WoodburyLinearOperator(cx.GramLinearOperator(DATA), damping)
        return operator.mv(DATA[0])

    with pytest.raises(eqx.EquinoxRuntimeError, match="negative"):
        product(jnp.array(-1.0))
