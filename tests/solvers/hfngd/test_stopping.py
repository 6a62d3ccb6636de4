"""Problems on which it is hard to tell a minimum, with the default settings."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from numpy.testing import assert_allclose

import curvax as cx
from benchmarks import starts
from benchmarks.curves import CURVES, Curve

SUCCESS = optx.RESULTS.successful


def solve(residual, start, solver=None, **kwargs):
    start = np.asarray(start, float)
    solver = solver or cx.HFNGD()
    return optx.least_squares(lambda y, _: residual(y), solver, start, **kwargs)


@pytest.mark.parametrize("size", [32, 33])
@pytest.mark.parametrize("policy", [None, cx.SketchPolicy()], ids=["default", "sketch"])
@pytest.mark.slow(but="33")
def test_heavy_rows_do_not_hide_a_linear_fit(size, policy):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(128, size))
    data = matrix @ rng.normal(size=size) + 0.1 * rng.normal(size=128)
    ties, weight = rng.normal(size=(5, size)), 1e5 if policy else 1e9
    fit = solve(
        lambda y: (matrix @ y - data, weight * (ties @ y - 1)),
        np.zeros(size),
        cx.HFNGD(policy=policy),
    )
    system = np.block([[matrix.T @ matrix, ties.T], [ties, np.zeros((5, 5))]])
    constrained = np.linalg.solve(system, np.append(data @ matrix, np.ones(5)))
    assert_allclose(fit.value, constrained[:size], atol=1e-5)


@pytest.mark.parametrize("size", [32, 33])
@pytest.mark.slow(but="^32$")
def test_a_heavy_row_that_bends(size):
    point = np.linspace(-1, 1, size)
    fit = solve(lambda y: (y - point, 1e7 * (y @ y - 1)), np.ones(size))
    assert_allclose(fit.value, point / np.linalg.norm(point), atol=1e-6)


def test_heavy_boundary_terms_do_not_hide_the_equation():
    x = np.linspace(0, np.pi, 200)

    def u(p, x):
        return jnp.tanh(p[0] * x + p[1]) @ p[2]

    def residuals(p, weight):
        u_xx = jax.vmap(jax.hessian(u, 1), (None, 0))(p, x)
        return u_xx + np.sin(x), weight * u(p, 0.0), weight * u(p, np.pi)

    start = jax.random.normal(jax.random.key(0), (3, 32))
    for weight in np.array([1, 1e3, 1e6, 1e8]):
        fit = optx.least_squares(residuals, cx.HFNGD(), start, weight, throw=False)
        if weight <= 1e3 or fit.result == SUCCESS:
            assert fit.result == SUCCESS
            assert_allclose(jax.vmap(u, (None, 0))(fit.value, x), np.sin(x), atol=1e-6)


@pytest.mark.parametrize("curves", [10, 11])
@pytest.mark.slow(but="^10$")
def test_an_offset_does_not_hide_the_residual(curves):
    rng, t = np.random.default_rng(0), np.linspace(0, 4, 20)[None]

    def model(p):
        return p[0][:, None] * jnp.exp(-p[1][:, None] * t) + p[2][:, None]

    truth = rng.uniform(1, 2, (3, curves))
    data = model(truth) + 0.01 * rng.normal(size=(curves, 20)) + 1e5
    fit = solve(lambda p: model(p) - data, np.ones((3, curves)), throw=False)
    if curves == 10 or fit.result == SUCCESS:
        assert fit.result == SUCCESS and fit.stats["loss"] < 0.012


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.slow(but="32")
def test_every_start_of_a_saturation_curve_stays_off_its_plateau(dtype):
    x = np.linspace(0.5, 10, 20, dtype=dtype)
    draws = 10 ** np.random.default_rng(0).uniform(-1, 1, (1000, 2))
    draws[0] = 4.2319493, 6.69131

    def fit(start):
        return optx.least_squares(
            lambda p, _: p[0] * (1 - jnp.exp(-p[1] * x)) - 200 * (1 - np.exp(-x / 2)),
            cx.HFNGD(),
            start,
        ).value

    assert_allclose(jax.vmap(fit)(draws.astype(dtype)), [[200, 0.5]] * 1000, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "share"),
    [("two decays", 0.95), ("stretched decay", 0.9), ("Gaussian peak", 0.4)],
)
@pytest.mark.slow(but="Gaussian.*32")
def test_far_starts_end_in_no_wrong_success(name, share, dtype):
    curve: Curve = CURVES[name]
    outcome = starts.by_optimistix(cx.HFNGD(), curve, curve.starts(100, 5), dtype, 5)
    right, wrong = starts.judge(curve, *outcome, 5)
    assert right.mean() >= share and not wrong.any()


@pytest.mark.parametrize(
    ("ends", "truth", "start"),
    [((400, 700), (5, 550, 20), (1, 380, 30)), ((6, 7), (1, 6.4, 0.11), (1, 0, 1))],
)
@pytest.mark.slow(but="^ends0-truth0-start0$")
def test_a_peak_that_starts_beside_the_data(ends, truth, start):
    x = np.linspace(*ends, 100)

    def peak(p):
        return p[0] * jnp.exp(-((x - p[1]) ** 2) / (2 * p[2] ** 2))

    fit = solve(lambda p: peak(p) - peak(truth), start)
    assert_allclose(np.abs(fit.value), truth, rtol=1e-7)


def test_a_peak_does_not_collapse_onto_one_point():
    u = np.linspace(0, 1, 100)
    data = np.exp(-(((u - 0.5) / 0.22) ** 2)) + 0.1 * np.random.default_rng(0).random(
        100
    )

    def residual(p):
        return p[0] * jnp.exp(-((400 * u - p[1]) ** 2) / p[2] ** 2) - data

    expected = starts.by_scipy(residual, [1, 200, 90])[0]
    assert_allclose(np.abs(solve(residual, [1, 0, 1]).value), expected, rtol=1e-4)


@pytest.mark.parametrize("policy", [None, cx.SketchPolicy()], ids=["default", "sketch"])
@pytest.mark.slow(but="default")
def test_a_network_of_zeros_is_at_a_saddle(policy):
    x = np.linspace(-1, 1, 200)

    def residual(p):
        hidden = jnp.tanh(jnp.outer(x, p[0]) + p[1][None])
        return hidden @ p[2] + p[3, 0] - np.sin(3 * x) - 1

    fit = solve(residual, np.zeros((4, 16)), cx.HFNGD(policy=policy), throw=False)
    assert fit.result == optx.RESULTS.stagnation
    assert "saddle" in cx.STOP[fit.stats["stop"]]


@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.slow(but="^3$")
def test_an_unknown_that_is_never_used_is_no_plateau(size):
    rng = np.random.default_rng(0)
    matrix, data = rng.normal(size=(100, size)), rng.normal(size=100)
    matrix[:, 0] = 0
    fit = solve(lambda y: matrix @ y - data, np.full(size, 5), max_steps=30)
    assert_allclose(fit.value[1:], np.linalg.lstsq(matrix[:, 1:], data)[0], atol=1e-8)
    assert fit.value[0] == 5


@pytest.mark.slow
def test_a_loss_that_an_adaptive_ode_solver_makes_noisy():
    def rates(_, z, p):
        return jnp.array([p[0] - p[1] * z[1], p[3] * z[0] - p[2]]) * z

    def populations(p, rtol):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(rates),
            diffrax.Tsit5(),
            0,
            15,
            0.1,
            p[4:],
            p,
            saveat=diffrax.SaveAt(ts=np.linspace(0, 15, 60)),
            stepsize_controller=diffrax.PIDController(rtol, rtol / 1000),
            adjoint=diffrax.ForwardMode(),
            max_steps=1000,
            throw=False,
        ).ys

    def residual(p, data):
        return populations(p, 1e-3) - data

    rng, start = np.random.default_rng(0), np.array([1, 0.3, 0.5, 0.12, 9, 4])
    peer = optx.LevenbergMarquardt(1e-8, 1e-8)
    with jax.numpy_dtype_promotion("standard"):
        clean = populations(jnp.array([1.1, 0.4, 0.4, 0.1, 10, 5]), 1e-9)
        for _ in range(8):
            data = clean + 0.3 * rng.normal(size=clean.shape)
            theirs = optx.least_squares(residual, peer, start, data, throw=False).value
            fit = optx.least_squares(residual, cx.HFNGD(), start, data)
            assert fit.stats["loss"] < 1.02 * np.sum(residual(theirs, data) ** 2) / 2


T = np.linspace(0, 5, 40)
NOISE = 1 + 1e-3 * np.random.default_rng(0).normal(size=40)


@pytest.mark.parametrize(
    ("model", "truth", "draws"),
    [
        (
            lambda p: p[0] * jnp.exp(-p[1] * T) + p[2] * jnp.exp(-p[3] * T),
            [3, 3, 1, 0.4],
            [np.zeros(4), np.ones(4)],
        ),
        (lambda p: p[0] * jnp.exp(20 * p[1] * T), [3, 0.03], [[1, 0.5], [1, 1]]),
        (lambda p: p[0] * jnp.exp(-p[1] * T), [3e-19, 1.5], [np.ones(2)]),
    ],
    ids=["symmetric", "enormous", "tiny"],
)
@pytest.mark.slow
def test_a_careless_start(model, truth, draws):
    data = model(np.array(truth)) * NOISE

    def residual(p, _):
        return model(p) - data

    for start in draws:
        fit = optx.least_squares(residual, cx.HFNGD(), np.array(start, float))
        assert fit.stats["loss"] <= np.sum(residual(np.array(truth), None) ** 2) / 2


@pytest.mark.slow
def test_a_local_minimum_at_which_the_jacobian_is_singular():
    """Freudenstein and Roth's function, whose published least sum there is 48.9842."""

    def residual(p):
        first = p[0] - 13 + ((5 - p[1]) * p[1] - 2) * p[1]
        return first, p[0] - 29 + ((p[1] + 1) * p[1] - 14) * p[1]

    assert 2 * solve(residual, [0.5, -2]).stats["loss"] < 48.9843


@pytest.mark.slow
def test_a_factorisation_leaves_its_symmetric_start():
    matrix = np.random.default_rng(0).normal(size=(10, 10)) * 0.6 ** np.arange(10)
    fit = solve(lambda p: p[0] @ p[1].T - matrix, np.full((2, 10, 2), 0.1))
    assert fit.stats["stop"] == cx.STOP.singular_minimum
    assert_allclose(2 * fit.stats["loss"], np.sum(np.linalg.svd(matrix)[1][2:] ** 2))


def power_sums(x):
    return [jnp.sum(x**k) - np.sum(np.array([1.0, 2, 3, 2]) ** k) for k in range(1, 5)]


@pytest.mark.parametrize(
    ("residual", "start", "root", "atol"),
    [
        (
            lambda x: (x[0] ** 2, 10 * x[0] / (x[0] + 0.1) + 2 * x[1] ** 2),
            [3, 1],
            [0, 0],
            1e-2,
        ),
        (
            lambda x: (
                x[0] ** 2 + x[1] ** 3 - x[2] ** 4,
                2 * x[0] * x[1] * x[2],
                2 * x[0] * x[1] - 3 * x[1] * x[2] + x[0] * x[2],
            ),
            [10, 10, 10],
            [0, 0, 0],
            1e-3,
        ),
        (power_sums, [2, 2, 2, 2], [1, 2, 2, 3], 1e-5),
    ],
    ids=["POWELLSQ", "DENSCHNDNE", "POWERSUMNE"],
)
@pytest.mark.slow(but="^POWELLSQ$")
def test_a_root_at_which_the_jacobian_is_singular(residual, start, root, atol):
    fit = solve(residual, start)
    assert fit.stats["loss"] < 1e-24
    assert_allclose(np.sort(fit.value), root, atol=atol)


@pytest.mark.slow
def test_a_step_is_taken_back_where_the_derivative_overflows():
    x = np.arange(30.0)
    fit = solve(
        lambda p: p[0] / (1 + jnp.exp(-p[1] - p[2] * x)) - np.where(x < 18, 0.0, 1.0),
        np.ones(3),
        throw=False,
    )
    assert fit.result != optx.RESULTS.nonfinite
    assert np.all(np.isfinite(fit.value)) and fit.stats["loss"] < 1e-12


@pytest.mark.parametrize("size", [32, 33])
@pytest.mark.parametrize(
    ("residual", "verdict"),
    [
        (lambda x: (x - 1, x + 1.5), "relative_offset"),
        (lambda x: x**3 - 5, "small_step"),
        (lambda x: x**2, "backward_error"),
        (lambda x: 2 * jax.lax.stop_gradient(x) - x - 3, "stalled"),
        (lambda x: jnp.log(x - 9), "nonfinite"),
    ],
)
@pytest.mark.slow(but="relative_offset|backward_error-33")
def test_the_statistics_name_the_criterion_at_any_size(residual, verdict, size):
    fit = solve(residual, np.linspace(1, 2, size), throw=False)
    assert fit.stats["stop"] == getattr(cx.STOP, verdict)


def test_a_bare_call_is_cut_short_at_the_cap_and_train_goes_on():
    class Slow(cx.AbstractStepControl):
        """Each step takes a twentieth off the residual."""

        def step(self, curvature, state):
            model = curvature.model
            direction = curvature.damped(jnp.array(0.0)).solve(model.residual)
            change = direction.change / 20
            ratio = model.loss_ratio(model.evaluate(change))
            return cx.Step(change, ratio, ratio < 1, direction), state

    problem = lambda y, _: y - 2, cx.HFNGD(control=Slow()), np.ones(3)
    fit = optx.least_squares(*problem)
    assert fit.stats["stop"] == cx.STOP.cut_short and fit.stats["num_steps"] == 256
    assert_allclose(cx.train(*problem, progress=False).value, 2, rtol=2e-9)
