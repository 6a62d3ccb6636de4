"""The paper's algorithms against dense linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import curvax as cx

RNG = np.random.default_rng(0)
MATRIX = (
    RNG.normal(size=(80, 40))
    * 0.85 ** np.arange(40)
    @ np.linalg.qr(RNG.normal(size=(40, 40)))[0]
)
DATA = RNG.normal(size=80)


def linear(y, _):
    return MATRIX @ y - DATA, None


def steps(solver, fn, y, count):
    state = solver.init(fn, y, None, {}, None, None, frozenset())
    for _ in range(count):
        y, state, _ = solver.step(fn, y, None, {}, state, frozenset())
        yield y, state


@pytest.mark.parametrize("setting", [cx.HFNGD.paper, cx.HFNGD.ugnng, cx.HFNGD.dgnng])
@pytest.mark.slow(but="^paper$")
def test_a_step_is_the_damped_direction_with_a_line_search(setting):
    def fn(y, _):
        return jnp.sinh(MATRIX @ y) - 4 * DATA, None

    start, cap = np.zeros(40), 1e-9
    ((y, state),) = steps(setting(cap), fn, jnp.asarray(start), 1)
    direction = np.linalg.solve(
        MATRIX.T @ MATRIX + cap * np.eye(40), MATRIX.T @ DATA * 4
    )
    best = scipy.optimize.minimize_scalar(
        lambda length: float(np.sum(fn(length * direction, None)[0] ** 2)),
        bounds=(0, 1),
    )
    length = y @ direction / (direction @ direction)
    assert 0.1 < best.x < 0.9
    assert_allclose(length, best.x, rtol=0.03)
    assert_allclose(y, length * direction, atol=1e-4 * np.abs(direction).max())
    assert state.stats["damping"] == cap


def test_the_damping_is_the_loss_below_the_cap():
    ((_, state),) = steps(cx.HFNGD.ugnng(1e3), linear, jnp.zeros(40), 1)
    assert_allclose(state.stats["damping"], DATA @ DATA / 2)


def test_the_exact_diagonal_solves_a_diagonal_system_in_one_step():
    weights = np.logspace(0, 3, 40)
    solver = cx.HFNGD.dgnng()
    ((_, state),) = steps(
        solver, lambda y, _: (weights * y - 1, None), jnp.zeros(40), 1
    )
    assert state.stats["num_cg_steps"] == 1


def eigen_steps(count, **settings):
    policy = cx.EigenPolicy(rank=6, increment=4, max_rank=12, **settings)
    solver = cx.HFNGD(policy=policy, control=cx.LineSearchControl())
    states = [state for _, state in steps(solver, linear, jnp.zeros(40), count)]
    spent = [s.stats["num_products"] - s.stats["num_cg_steps"] for s in states]
    return states, np.diff(spent, prepend=0).tolist()


def test_the_rank_grows_at_each_interval_while_the_last_value_is_large():
    states, products = eigen_steps(7, interval=2, epsilon=0.0)
    assert [s.stats["rank"] for s in states] == [6, 6, 10, 10, 12, 12, 12]
    # With no tolerance, every check finds the basis stale and Lanczos runs again.
    assert products == [6, 12, 10, 20, 12, 24, 12]


def test_orthogonal_iteration_refines_the_basis_between_runs():
    states, products = eigen_steps(12, interval=10, alpha=1e9, epsilon=1e9, sweeps=3)
    assert products == [6] + [18] * 9 + [6, 18]
    top = np.linalg.eigvalsh(MATRIX.T @ MATRIX)[::-1][:4]
    assert_allclose(states[9].parts.policy.values[:4], top, rtol=1e-6)


def test_the_paper_setting_solves_a_least_squares_problem():
    solution = optx.least_squares(linear, cx.HFNGD.paper(), jnp.zeros(40), has_aux=True)
    assert_allclose(solution.value, np.linalg.lstsq(MATRIX, DATA)[0], rtol=1e-4)
    assert jax.device_get(solution.stats["rank"]) == 40
