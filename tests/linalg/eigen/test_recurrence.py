import jax
import jax.numpy as jnp
import numpy as np
import pytest

from curvax._linalg.eigen.recurrence import single_run
from curvax._linalg.eigen.ritz import sweep

N, MAX_STEPS = 40, 21


@jax.jit
def run(diagonal, start, steps):
    return single_run(
        lambda v: diagonal * v, start, MAX_STEPS, steps, jax.random.key(0)
    )


@pytest.mark.parametrize("steps", [1, 5, 9])
def test_single_run_gives_the_ritz_pairs_of_the_krylov_space(steps):
    diagonal, start = np.linspace(-1, 1, N), np.random.default_rng(0).normal(size=N)
    values, rows = map(np.asarray, run(diagonal, start, steps))
    q, _ = np.linalg.qr(np.vander(diagonal, steps) * start[:, None])
    expected = np.linalg.eigvalsh(q.T * diagonal @ q)[::-1]
    np.testing.assert_allclose(values[:steps], expected, atol=1e-11)
    np.testing.assert_allclose(rows * diagonal @ rows.T, np.diag(values), atol=1e-13)
    assert not values[steps:].any() and not rows[steps:].any()


@pytest.mark.parametrize(
    "diagonal",
    [np.zeros(N), np.ones(N), np.r_[3.0, 2, 1, np.zeros(N - 3)], 0.1 ** np.arange(N)],
)
@pytest.mark.parametrize("start", [np.ones(N), np.eye(N)[0], np.zeros(N)])
def test_single_run_stays_orthonormal_through_breakdown(diagonal, start):
    values, rows = map(np.asarray, run(diagonal, start, MAX_STEPS))
    np.testing.assert_allclose(rows @ rows.T, np.eye(MAX_STEPS), atol=1e-13)
    np.testing.assert_allclose(values[:3], diagonal[:3], atol=1e-13)


def test_sweeps_converge_and_leave_unused_rows_zero():
    diagonal = 0.5 ** np.arange(N)
    q, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(N, 3)))
    rows = jnp.zeros((6, N)).at[:3].set(q.T)
    for _ in range(50):
        result = jax.jit(sweep)(rows, rows * diagonal[None])
        rows = result.next_rows
    np.testing.assert_allclose(result.values, [1, 0.5, 0.25, 0, 0, 0], atol=1e-14)
    np.testing.assert_allclose(result.residual_norms, 0, atol=1e-13)
    assert not rows[3:].any() and not result.vectors[3:].any()
