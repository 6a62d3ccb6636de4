import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest

import curvax as cx

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("solver", "n", "k"),
    [(cx.Lanczos, 4, 1), (cx.OrthogonalIteration, 4, 2), (cx.Lanczos, 100, 1)],
)
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
@pytest.mark.slow(but="jacfwd")
def test_copies_that_were_not_asked_about_do_no_harm(solver, n, k, mode):
    coupling = np.zeros((n, n))
    coupling[0, 1] = coupling[1, 0] = 1

    def f(t):
        matrix = np.diag(np.r_[5, np.full(n - 1, 2.0)]) + t * coupling
        operator = lx.MatrixLinearOperator(matrix, lx.symmetric_tag)
        v = solver()(operator, k, key=KEY).eigenvectors[:, 0]
        return v[0] * v[1]

    np.testing.assert_allclose(mode(f)(0.0), 1 / 3, rtol=1e-10)


@pytest.fixture(scope="module")
def losses():
    """One function of the top three pairs of JᵀJ, matrix-free and dense."""
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(80, 40)) / 4, rng.normal(size=(40, 3))

    def residuals(y, _):
        return jnp.tanh(x @ y)

    def loss(values, vectors):
        return jnp.sum(jnp.sqrt(values) * jnp.sum(vectors * weights, axis=0) ** 2)

    def ours(y):
        operator = cx.GaussNewtonLinearOperator(residuals, y)
        solution = cx.OrthogonalIteration()(operator, 3, key=KEY)
        return loss(solution.eigenvalues, solution.eigenvectors)

    def dense(y):
        jacobian = jax.jacfwd(residuals)(y, None)
        values, vectors = jnp.linalg.eigh(jacobian.T @ jacobian)
        return loss(values[:-4:-1], vectors[:, :-4:-1])

    return ours, dense, rng.normal(size=40) / 2, rng.normal(size=40)


def test_first_and_second_derivatives_match_a_dense_eigensolve(losses):
    *functions, y, direction = losses
    ours, dense = (
        jax.jit(lambda y, f=f: jax.jvp(jax.grad(f), (y,), (direction,)))(y)
        for f in functions
    )
    np.testing.assert_allclose(ours, dense, rtol=1e-5, atol=1e-6)


def test_the_sum_of_repeated_eigenvalues_has_a_gradient():
    def total(diagonal):
        operator = lx.DiagonalLinearOperator(diagonal)
        return cx.Lanczos()(operator, 4, key=KEY).eigenvalues.sum()

    gradient = jax.grad(total)(np.r_[[10.0] * 4, np.linspace(9, 0, 196)])
    np.testing.assert_allclose(gradient, np.arange(200) < 4, atol=1e-12)
