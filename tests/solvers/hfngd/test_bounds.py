"""Bounded, robust and complex fits, against SciPy and closed forms."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import least_squares, lsq_linear, nnls

import curvax as cx

T = np.linspace(0, 4, 32)
CLEAN = 3 * np.exp(-1.5 * T)
SPOILT = CLEAN + 0.05 * np.random.default_rng(0).standard_cauchy(32)
START, OPEN = np.array([1, 0.5]), np.full(2, np.inf)
TIGHT = {"ftol": None, "xtol": 1e-15, "gtol": None}


def decay(p, data, xp=jnp):
    return p[0] * xp.exp(-p[1] * T) - data


def by_scipy(data, **kwargs):
    return least_squares(decay, START, "cs", args=(data, np), **TIGHT, **kwargs).x


def linear(y, args):
    return args[0] @ y - args[1]


def fit(fn, start, args=None, solver=None, adjoint=None, **options):
    adjoint = adjoint or optx.ImplicitAdjoint()
    solver = solver or cx.HFNGD()
    return optx.least_squares(fn, solver, start, args, options, adjoint=adjoint).value


def test_a_start_on_the_bound_that_holds_the_solution():
    x = np.arange(1.0, 11)
    found = fit(
        lambda p, _: p["a"] * x**2 + p["b"] - x**2,
        {"a": 5, "b": -20},
        upper={"a": None, "b": -20},
    )
    assert found["b"] == -20
    assert_allclose(found["a"], 1 + 20 * np.sum(x**2) / np.sum(x**4), rtol=1e-12)


def test_the_residual_is_seen_only_within_bounds_and_equal_ones_fix():
    seen = []

    def watched(p, data):
        jax.debug.callback(seen.append, jax.lax.stop_gradient(p))
        return decay(p, data)

    for lower, upper in ([0, 0], [2, 1]), ([0, 0], [9, 1]), ([1, 0.4], [2.5, 9]):
        seen.clear()
        lower, upper = np.array([lower, upper], float)
        found = fit(watched, START, CLEAN, lower=lower, upper=upper)
        assert_allclose(found, by_scipy(CLEAN, bounds=(lower, upper)), rtol=1e-7)
        assert len(seen) > 2 and np.all((lower <= seen) & (seen <= upper))
    found = fit(watched, START, CLEAN, lower=START * [0, 1], upper=START * [9, 1])
    shape = np.exp(-0.5 * T)
    assert_allclose(found, [shape @ CLEAN / (shape @ shape), 0.5], rtol=1e-12)
    assert_array_equal(fit(watched, START, CLEAN, lower=START, upper=START), START)


@pytest.mark.parametrize(
    "n, policy",
    [
        (6, None),
        pytest.param(40, cx.SketchPolicy(), marks=pytest.mark.slow, id="sketch"),
        pytest.param(40, cx.IdentityPolicy(), marks=pytest.mark.slow, id="identity"),
        pytest.param(40, cx.DensePolicy(), marks=pytest.mark.slow, id="dense"),
    ],
)
@given(st.integers(0, 1000), st.sampled_from([1, 30]))
def test_a_linear_fit_in_a_box_is_scipys(n, policy, seed, condition):
    rng = np.random.default_rng(seed)
    left, _, right = np.linalg.svd(rng.normal(size=(2 * n, n)), full_matrices=False)
    args = left * np.geomspace(1, 1 / condition, n) @ right, rng.normal(size=2 * n)
    lower, upper = rng.choice([-np.inf, -1, 0], n), rng.choice([0.1, 1, np.inf], n)
    solver = cx.HFNGD(policy=policy)
    found = fit(linear, np.zeros(n), args, solver, lower=lower, upper=upper)
    expected = lsq_linear(*args, (lower, upper), "bvls", tol=1e-14).x
    assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_an_ill_conditioned_nonnegative_fit_with_a_sketch(optimised):
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=(3000, 600)), full_matrices=False)
    args = left * np.geomspace(1, 1e-4, 600) @ right, rng.normal(size=3000)
    expected = nnls(*args, maxiter=10**5)[0]
    assert_allclose(fit(linear, np.zeros(600), args, lower=0), expected, atol=1e-4)


@pytest.mark.slow
def test_a_peak_that_is_absent_ends_at_a_height_of_zero():
    def residual(p, depth):
        return p[0] * jnp.exp(-((T - p[1]) ** 2)) + depth, p[2] - depth

    def found(depth):
        options = {"lower": 0, "upper": [9, 4, 9]}
        return fit(residual, np.array([1.0, 2, 3]), depth, **options)[::2]

    assert_allclose(jax.jvp(found, (1.0,), (1.0,)), [[0, 1], [0, 1]], atol=1e-9)


@pytest.mark.parametrize(
    "name, kind",
    [("huber", cx.HuberLoss), ("soft_l1", cx.SoftL1Loss), ("cauchy", cx.CauchyLoss)],
)
@pytest.mark.slow(but="cauchy")
def test_a_robust_fit_is_scipys(name, kind):
    for scale, top in (0.1, np.inf), (0.3, 1.2), (0.05, 9):
        solver, upper = cx.HFNGD(loss=kind(jnp.asarray(scale))), np.array([np.inf, top])
        expected = by_scipy(SPOILT, loss=name, f_scale=scale, bounds=(-OPEN, upper))
        found = fit(decay, START, SPOILT, solver, upper=upper)
        assert_allclose(found, expected, rtol=1e-6)


ADJOINTS = {
    "default": optx.ImplicitAdjoint(),
    "matrix-free": optx.ImplicitAdjoint(cx.HessianSolver()),
    "checkpointed": optx.RecursiveCheckpointAdjoint(),
}


@pytest.mark.parametrize("adjoint", ADJOINTS.values(), ids=ADJOINTS)
@pytest.mark.slow(but="default")
def test_derivatives_respect_the_bounds_and_the_loss(adjoint):
    def ours(inputs):
        tilt, top, scale = inputs
        solver = cx.HFNGD(loss=cx.SoftL1Loss(scale))
        upper = jnp.stack([np.inf, top])
        return fit(decay, START, SPOILT + tilt * T, solver, adjoint, upper=upper)

    def theirs(tilt, top, scale):
        data, bounds = SPOILT + tilt * T, (-OPEN, [np.inf, top])
        return by_scipy(data, loss="soft_l1", f_scale=scale, bounds=bounds)

    points, steps = np.array([[0, 1.2, 0.2], [0, 5, 0.2]]), 1e-3 * np.eye(3)
    expected = [
        [(theirs(*p + h) - theirs(*p - h)) / 2e-3 for h in steps] for p in points
    ]
    found = jax.jit(jax.vmap(jax.jacrev(ours)))(points)
    assert_allclose(found.mT, expected, rtol=1e-3, atol=1e-4)
    assert_allclose(found[0, 1], [0, 1, 0], atol=1e-12)


@pytest.mark.filterwarnings("ignore:Complex support")
@pytest.mark.parametrize("policy", [None, cx.SketchPolicy()], ids=["dense", "sketch"])
@pytest.mark.slow(but="dense")
def test_complex_unknowns_and_their_derivative(policy):
    rng = np.random.default_rng(0)
    a, b, c = (rng.normal(size=(*shape, 2)) @ [1, 1j] for shape in [(9, 3), [9], [9]])

    def solution(tilt):
        def residual(p, tilt):  # It is not analytic.
            return a @ jnp.conj(p["z"]) - b - tilt.astype(complex) * c, p["x"] - tilt

        start = {"z": jnp.zeros(3, complex), "x": 1.0}
        return fit(residual, start, tilt, cx.HFNGD(policy=policy))

    value, slope = jax.jvp(solution, (jnp.array(0.0),), (jnp.array(1.0),))
    assert_allclose(value["z"], np.linalg.lstsq(a, b)[0].conj(), rtol=1e-7)
    assert_allclose(slope["z"], np.linalg.lstsq(a, c)[0].conj(), rtol=1e-7)
    assert_allclose([value["x"], slope["x"]], [0, 1], atol=1e-8)


@pytest.mark.slow
def test_train_keeps_to_bounds_and_judges_by_the_robust_loss(tmp_path):
    def run(top):
        problem = decay, cx.HFNGD(loss=loss), START, SPOILT, {"upper": [9, top]}
        return cx.train(*problem, checkpoint=tmp_path / "fit", progress=False)

    loss = cx.HuberLoss(0.1)
    for top in 1.0, 1.2:  # The second resumes the first.
        bounds = -OPEN, [9, top]
        expected = by_scipy(SPOILT, loss="huber", f_scale=0.1, bounds=bounds)
        assert_allclose(run(top).value, expected, rtol=1e-6)
    assert_allclose(run(1.2).loss, loss(decay(expected, SPOILT)), rtol=1e-9)
    with pytest.raises(ValueError, match="outside these bounds"):
        run(0.7)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"lower": {"a": 0, "b": [0, 2, 0]}}, r"`y0\['b'\]\[1\]` is outside"),
        ({"upper": 0.5}, r"`y0\['a'\]` is outside"),
        (
            {"lower": 0, "upper": {"a": 1, "b": [1, 1, -1]}},
            r"`y0\['b'\]\[2\]` is above",
        ),
        ({"lower": {"a": np.nan, "b": None}}, r"`y0\['a'\]` .* NaN"),
        (
            {"lower": {"a": 0, "b": np.zeros(2)}},
            r"lower bound of `y0\['b'\]` is f64\[2",
        ),
        ({"upper": {"b": 2}}, "upper bound of `y0` is"),
        ({"upper": {"a": "2", "b": 2}}, r"upper bound of `y0\['a'\]` is"),
    ],
)
def test_bad_bounds_name_the_unknown(options, cause):
    def init(y):
        solver, tags = cx.HFNGD(), frozenset()
        return solver.init(lambda y, _: (y, None), y, None, options, None, None, tags)

    for call in init, eqx.filter_jit(init):
        with pytest.raises((ValueError, eqx.EquinoxRuntimeError), match=cause):
            call({"a": jnp.array(1.0), "b": jnp.ones(3)})


def test_a_loss_by_name_is_refused():
    with pytest.raises(TypeError, match="HuberLoss"):
        cx.HFNGD(loss="huber")


def test_a_wrapper_that_would_ignore_the_loss_is_refused():
    with pytest.raises(ValueError, match="without the robust loss"):
        fit(
            decay,
            START,
            CLEAN,
            optx.BestSoFarLeastSquares(cx.HFNGD(loss=cx.HuberLoss())),
        )
