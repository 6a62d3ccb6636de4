import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest


@pytest.fixture(scope="session")
def with_spectrum():
    """Builds the operator of a dense symmetric matrix with the given eigenvalues."""

    def build(spectrum, seed=0, dtype=np.float64):
        n = len(spectrum)
        q, _ = np.linalg.qr(np.random.default_rng(seed).normal(size=(n, n)))
        matrix = q * np.asarray(spectrum) @ q.T
        matrix = jnp.asarray((matrix + matrix.T) / 2, dtype)
        return lx.MatrixLinearOperator(matrix, lx.symmetric_tag)

    return build
