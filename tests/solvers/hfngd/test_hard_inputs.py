"""Small problems that break other solvers, with the default settings."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import curvax as cx


def default(start):
    """The default solver, but with the sketch where a network would have it."""
    many = sum(np.size(leaf) for leaf in jax.tree.leaves(start)) > 32
    return cx.HFNGD(policy=cx.SketchPolicy() if many else None)


def solve(residual, start, solver=None, **kwargs):
    solver = solver or default(start)
    return optx.least_squares(lambda y, _: residual(y), solver, start, **kwargs)


def shifted(x, args):
    factor, data = args
    return factor * (x - data)


def solve_shifted(start, data, factor=1.0):
    """One compilation for each size serves all the tests of this residual."""
    args = np.asarray(factor), data
    return optx.least_squares(shifted, default(start), start, args, throw=False)


sizes = pytest.mark.parametrize("size", [1, 40])


@sizes
@pytest.mark.slow(but="^40$")
def test_a_trial_outside_the_domain_is_rejected(size):
    solution = solve(lambda x: jnp.log(x) + 5, jnp.full(size, 0.5))
    assert_allclose(solution.value, np.exp(-5), rtol=1e-9)


@sizes
@pytest.mark.slow
def test_neither_the_start_nor_the_units_matter(size):
    for start, factor in [(1e-12, 1.0), (0.0, 1.0), (1.0, 1e-12), (1.0, 1e12)]:
        solution = solve_shifted(np.full(size, start), np.full(size, 7.0), factor)
        assert solution.result == optx.RESULTS.successful
        assert_allclose(solution.value, 7, rtol=1e-9)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.slow
def test_a_tolerance_below_rounding_stops_and_keeps_float32(x64):
    with jax.enable_x64(x64):
        t, y = jnp.arange(5, dtype="float32"), jnp.array([1, 3, 2, 5, 4], "float32")
        solution = solve(
            lambda p: 1000 * (p[0] + p[1] * t - y),
            jnp.zeros(2, "float32"),
            cx.HFNGD(rtol=1e-12, atol=1e-12),
            max_steps=20,
        )
    assert solution.value.dtype == jnp.float32
    assert_allclose(solution.value, [1.4, 0.8], rtol=1e-5)


@sizes
@pytest.mark.slow
def test_a_function_with_only_a_reverse_rule(size):
    cube = jax.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x**2 * g,))
    assert_allclose(solve(lambda x: cube(x) - 8, jnp.ones(size)).value, 2, rtol=1e-9)


def test_pytrees_come_back_whole():
    target = jnp.arange(6.0).reshape(2, 3)
    solution = solve(
        lambda p: (p["a"] - 2, p["a"] * p["m"] - target),
        {"a": 1, "m": jnp.ones((2, 3))},
    )
    assert_allclose(solution.value["a"], 2)
    assert_allclose(solution.value["m"], target / 2, atol=1e-9)


@pytest.mark.parametrize("size", [2, 40])
@pytest.mark.slow
def test_one_residual_gives_the_shortest_step(size):
    solution = solve(lambda p: jnp.sum(p) - size, jnp.zeros(size))
    assert_allclose(solution.value, 1, rtol=1e-6)


@sizes
def test_a_start_at_the_solution_stops_at_once(size):
    solution = solve_shifted(np.full(size, 7.0), np.full(size, 7.0))
    assert solution.result == optx.RESULTS.successful
    assert_allclose(solution.value, 7, rtol=0)
    assert solution.stats["num_steps"] <= 1


@sizes
def test_nan_in_the_data_is_a_named_failure(size):
    solution = solve_shifted(np.zeros(size), np.r_[np.nan, np.ones(size - 1)])
    assert solution.result == optx.RESULTS.nonfinite
    assert_allclose(solution.value, 0)


@sizes
@pytest.mark.slow(but="^1$")
def test_a_wall_of_nan_is_a_stall_that_keeps_the_last_good_iterate(size):
    def residual(x):
        return jnp.where(x < 1, x - 2, jnp.nan)

    solution = solve(residual, jnp.zeros(size), throw=False, max_steps=1000)
    assert solution.result == optx.RESULTS.stagnation
    assert np.all(solution.value < 1)
    assert np.max(solution.value) > 0.99


@sizes
def test_a_wrong_derivative_is_a_stall(size):
    def residual(x):
        return 2 * jax.lax.stop_gradient(x) - x - 3

    solution = solve(residual, jnp.ones(size), throw=False)
    assert solution.result == optx.RESULTS.stagnation


def parabola(x, offset):
    return x**2 + offset


@pytest.mark.parametrize("offset", [0, 1])
@sizes
@pytest.mark.slow(but="^1-0$")
def test_a_minimum_where_the_jacobian_vanishes(size, offset):
    start = jnp.linspace(1, 2, size)
    solution = optx.least_squares(parabola, default(start), start, np.float64(offset))
    assert_allclose(solution.value, 0, atol=1e-6)


@sizes
@pytest.mark.slow(but="^1$")
def test_a_far_start_does_not_pass_for_convergence(size):
    solution = solve(lambda x: jnp.exp(x) - 2, jnp.full(size, 60.0))
    assert_allclose(solution.value, np.log(2), rtol=1e-9)


@pytest.mark.parametrize("size", [8, 60])
@pytest.mark.slow(but="^8$")
def test_unknowns_in_wildly_different_units(size):
    rng = np.random.default_rng(0)
    matrix, data = rng.normal(size=(300, size)), rng.normal(size=300)
    units = np.logspace(-9, 9, size)
    solution = solve(lambda p: matrix @ (units * p) - data, jnp.zeros(size))
    expected = np.linalg.lstsq(matrix, data)[0]
    assert_allclose(units * solution.value, expected, atol=1e-8)


@pytest.mark.parametrize("policy", [None, cx.SketchPolicy()], ids=["default", "sketch"])
@pytest.mark.slow(but="^default$")
def test_ill_conditioning_gives_the_minimum_or_a_failure(policy):
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=(200, 50)), full_matrices=False)
    data, solver = rng.normal(size=200), cx.HFNGD(policy=policy)

    def residual(y, matrix):
        return matrix @ y - data

    for decades in 6, 8, 10:
        matrix = left * np.logspace(0, -decades, 50) @ right
        fit = optx.least_squares(residual, solver, jnp.zeros(50), matrix, throw=False)
        if policy is None or fit.result == optx.RESULTS.successful:
            least = (data @ data - np.sum((data @ left) ** 2)) / 2
            assert fit.result == optx.RESULTS.successful
            assert_allclose(fit.stats["loss"], least, rtol=1e-5)


@pytest.mark.parametrize("size", [2, 40])
@pytest.mark.slow(but="^2$")
def test_redundant_unknowns_do_not_drift(size):
    rng = np.random.default_rng(0)
    matrix = np.tile(rng.normal(size=(100, size // 2)), 2)
    data = rng.normal(size=100)
    solution = solve(lambda y: matrix @ y - data, jnp.zeros(size))
    expected = np.linalg.lstsq(matrix, data)[0]
    assert_allclose(matrix @ solution.value, matrix @ expected, atol=1e-7)
    assert np.abs(solution.value).max() < 10


@pytest.mark.slow
def test_an_offset_does_not_make_the_residual_negligible():
    x = np.linspace(-1, 1, 200)

    def residual(p):
        hidden = jnp.tanh(jnp.outer(x, p[0]) + p[1][None])
        return hidden @ p[2] + p[3] - 1e5 - np.sin(25 * x)

    start = (*np.random.default_rng(0).normal(size=(3, 30)), 1e5)
    solution = solve(residual, start, cx.HFNGD(), throw=False)
    assert solution.result != optx.RESULTS.successful or solution.stats["loss"] < 1e-4


def test_columns_that_have_shrunk_do_not_hide_the_gradient():
    t = np.linspace(0, 100, 50)

    def residual(p):
        return p[0] * jnp.exp(p[1] * t) + p[2] - 2 * np.exp(-0.05 * t) - 1

    solution = solve(residual, jnp.array([1, 0.5, 0]), throw=False)
    jacobian, r = jax.jacfwd(residual)(solution.value), residual(solution.value)
    cosines = r @ jacobian / np.linalg.norm(jacobian, axis=0) / np.linalg.norm(r)
    stationary = np.abs(cosines).max() < 1e-4 or np.linalg.norm(r) < 1e-10
    assert stationary or solution.result != optx.RESULTS.successful


T = np.linspace(0, 100, 30)
# A model, its true unknowns, and starts from which the loss falls towards infinity.
RUNAWAYS = {
    "valley": (
        lambda p, t: p[0] * jnp.exp(p[1] * t) + p[2],
        [2, -0.05, 1],
        [[1, 0.01, 0], [2, 0.05, 1], [1, 0.5, 0], [1, 1, 1]],
    ),
    "ratio": (lambda p, t: p[0] * t / (p[1] + t), [2, 70], [[2.8, -160]]),
    "evaporation": (
        lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2] * jnp.exp(-p[3] * t),
        [2, 0.01, 1, 0.07],
        [[11.7, -0.01, 0.03, -0.38]],
    ),
}


@pytest.mark.parametrize(
    ("name", "dtype", "spare"),
    [
        *((name, "f8", 0) for name in RUNAWAYS),
        ("valley", "f4", 0),
        ("valley", "f8", 40),
    ],
)
@pytest.mark.slow(but="^valley-f8-0$")
def test_a_start_that_leads_to_infinity(name, dtype, spare):
    model, truth, starts = RUNAWAYS[name]
    t, data = T.astype(dtype), np.asarray(model(truth, T), dtype)

    def residual(y, _):
        return model(y[0], t) - data, y[1] - 1

    for start in starts:
        y = np.array(start, dtype), np.zeros(spare, dtype)
        fit = optx.least_squares(residual, cx.HFNGD(), y, max_steps=2000, throw=False)
        assert fit.result != optx.RESULTS.successful or fit.stats["loss"] < 1e-9
        # From the others, beyond a pole or 21 decades away, a failure is allowed.
        if dtype == "f8" and not spare and start not in ([2.8, -160], [1, 0.5, 0]):
            assert fit.result == optx.RESULTS.successful


def test_a_minimum_where_the_jacobian_is_singular():
    """Jennrich and Sampson's function, whose published least sum is 124.362."""
    i = np.arange(1.0, 11)
    solution = solve(lambda p: 2 + 2 * i - sum(jnp.exp(i * x) for x in p), (0.3, 0.4))
    assert_allclose(2 * solution.stats["loss"], 124.362, rtol=1e-5)


def test_no_start_succeeds_on_the_asymptote_of_that_function():
    i = np.arange(1.0, 11)

    def fit(start):
        return solve(
            lambda p: 2 + 2 * i - jnp.exp(i * p[0]) - jnp.exp(i * p[1]),
            start,
            throw=False,
        )

    fits = jax.vmap(fit)(np.random.default_rng(1).normal(size=(200, 2)))
    succeeded = np.asarray(fits.result == optx.RESULTS.successful)
    assert succeeded.sum() > 100
    assert_allclose(2 * fits.stats["loss"][succeeded], 124.362, rtol=1e-5)


def test_a_large_residual():
    """Brown and Dennis's function, whose published least sum is 85822.2."""
    t = np.arange(1, 21) / 5

    def residual(p):
        first, second = p[0] + t * p[1], p[2] + p[3] * np.sin(t)
        return (first - np.exp(t)) ** 2 + (second - np.cos(t)) ** 2

    solution = solve(residual, (25, 5, -5, -1), max_steps=2000)
    assert_allclose(2 * solution.stats["loss"], 85822.2, rtol=1e-6)


@pytest.mark.parametrize("size", [6, 20, 40])
@pytest.mark.slow
def test_a_nonlinear_fit_does_not_depend_on_any_unit(size):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(100, size)) / size**0.5
    data = np.exp(matrix @ rng.normal(size=size) / 2) + rng.normal(size=100) / 20
    expected = least_squares(
        lambda p: np.exp(matrix @ p) - data, np.zeros(size), "cs", ftol=None, gtol=1e-13
    ).x

    def residual(p, units):
        return units[-1] * (jnp.exp(matrix @ (units[:-1] * p)) - data)

    for which in 0, -1:
        for unit in 1e-100, 1e-12, 1e12, 1e100:
            units = np.ones(size + 1)
            units[which] = unit
            fit = optx.least_squares(residual, cx.HFNGD(), 0.1 / units[:-1], units)
            assert_allclose(units[:-1] * np.asarray(fit.value), expected, atol=1e-6)


def init(fn, y, solver=None):
    return (solver or cx.HFNGD()).init(fn, y, None, {}, None, None, frozenset())


def test_bad_input_by_hand_names_the_cause():
    with pytest.raises(ValueError, match="not finite"):
        init(lambda y, _: (jnp.log(y), None), jnp.array(-1.0))
    with pytest.raises(TypeError, match="partition"):
        init(lambda y, _: (1.0, None), eqx.nn.MLP(1, 1, 2, 1, key=jax.random.key(0)))
    with pytest.raises(TypeError, match="aux"):
        init(lambda y, _: y, jnp.ones(2))
    with pytest.raises(ValueError, match="needs 64,000,000 bytes"):
        dense = cx.HFNGD(policy=cx.DensePolicy(), memory=1000)
        init(lambda y, _: (y, None), jnp.ones(1000), dense)
    with pytest.raises(ValueError, match="rtol"):
        cx.HFNGD(rtol=-1)
    with pytest.raises(TypeError, match="policy"):
        cx.HFNGD(policy="sketch")
