"""Every eigensolver against dense answers, on thousands of small matrices."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from numpy.testing import assert_array_less

import curvax as cx
from tests.linalg.systems import (
    assert_full_precision,
    over_cases,
    precisions,
    symmetric_matrices,
)

K, N = 3, 16
# The bases are smaller than the matrices, so that the first two iterate and restart.
SOLVERS = {
    "Lanczos": cx.Lanczos(block_size=2, basis_size=11, max_steps=10**5),
    "OrthogonalIteration": cx.OrthogonalIteration(oversample=9),
    "dense": cx.Lanczos(),
}
solvers = pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)


@precisions
@solvers
@pytest.mark.slow(but="Lanczos")
def test_the_top_pairs(solver, dtype):
    def solve(matrix, seed):
        operator = lx.MatrixLinearOperator(matrix, lx.symmetric_tag)
        pairs = solver(operator, K, key=jax.random.key(seed))
        success = pairs.result == lx.RESULTS.successful
        return pairs.eigenvalues, pairs.eigenvectors, success

    a = np.concatenate([symmetric_matrices(100, N, dtype, x) for x in (True, False)])
    values, vectors, success = over_cases(solve, dtype, a, np.arange(len(a)))
    exact, rtol = np.linalg.eigvalsh(a)[:, ::-1], np.finfo(dtype).eps ** (2 / 3)
    allowed = 1.1 * rtol * np.abs(exact).max(axis=1) + 1e-300
    residuals = np.linalg.norm(a @ vectors - vectors * values[:, None], axis=1)
    assert np.all(success), np.flatnonzero(~success)
    assert_array_less(np.abs(values - exact[:, :K]).max(axis=1), allowed)
    assert_array_less(residuals.max(axis=1), allowed)
    assert_array_less(np.abs(vectors.mT @ vectors - np.eye(K)), rtol)


@solvers
def test_the_products_are_in_full_precision(solver):
    def total(values):
        operator, start = lx.DiagonalLinearOperator(values), jnp.eye(N, K, dtype="f4")
        return jnp.sum(
            solver(operator, K, key=jax.random.key(0), start=start).eigenvectors
        )

    assert_full_precision(jax.value_and_grad(total), jnp.ones(N, "float32"))
