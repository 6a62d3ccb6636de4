"""The default solver. Tests share shapes, since compilation dominates."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import curvax as cx
from examples.shallow_targets import TARGETS
from examples.shallow_training import train

NEURONS, POINTS = 6, 300
STAGNATION = optx.RESULTS.promote(lx.RESULTS.stagnation)
both = pytest.mark.parametrize("dimension", [1, 2])


def solve(start, samples, solver=None, **options):
    solver = cx.SgGN() if solver is None else solver
    return optx.least_squares(cx.shallow_residuals, solver, start, samples, **options)


def predict(network, points):
    w, b, c, c0 = (np.asarray(x, np.float64) for x in jax.tree.leaves(network))
    return np.maximum(np.asarray(points) @ w.T + b, 0) @ c + c0


def error(network, samples):
    errors = predict(network, samples.points) - np.asarray(samples.values)
    return np.asarray(samples.weights, np.float64) @ errors**2


def teacher(seed, dimension, neurons=NEURONS - 1, far=1):
    rng = np.random.default_rng(seed)
    w = rng.normal(size=(neurons, dimension))
    w /= np.linalg.norm(w, axis=1, keepdims=True)
    b = rng.permutation(np.linspace(-0.6, 0.6, neurons))
    c = rng.choice([-1, 1], neurons) * rng.uniform(0.5, 1.5, neurons)
    x = rng.uniform(-1, 1, (POINTS, dimension))
    x[0] *= far
    return x, np.maximum(x @ w.T + b, 0) @ c + 0.5


def uniform(dimension, neurons=NEURONS, **options):
    return cx.ShallowReLU.uniform([-1] * dimension, [1] * dimension, neurons, **options)


@pytest.mark.parametrize(
    ("name", "goal", "iterations"),
    [
        ("ten_jumps", 1e-20, 50),
        ("band", 1e-20, 70),
        ("five_planes_horizontal", 1e-25, 50),
        ("five_planes_vertical", 1e-25, 50),
        ("three_spikes", 2e-4, 256),
    ],
)
@pytest.mark.slow(but="ten_jumps|band")
def test_the_targets(name, goal, iterations):
    start, samples = TARGETS[name]()
    solution = solve(start, samples)
    assert error(solution.value, samples) <= goal
    assert solution.stats["num_steps"] <= iterations
    assert solution.stats["loss"] == pytest.approx(
        error(solution.value, samples), rel=1e-9, abs=1e-24
    )
    np.testing.assert_allclose(np.linalg.norm(solution.value.weights, axis=1), 1)


@both
@pytest.mark.parametrize("spare", [0, 1])
@given(seed=st.integers(0, 2**31))
@pytest.mark.slow
def test_teachers_of_any_orientation_are_recovered(dimension, spare, seed):
    samples = cx.Samples(*teacher(seed, dimension, NEURONS - spare))
    assert error(solve(uniform(dimension), samples).value, samples) < 1e-20


@given(seed=st.integers(0, 2**31))
def test_steps_on_unsorted_repeated_points(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(-100, 100, POINTS) / 100
    values = rng.normal(size=3)[np.searchsorted(np.sort(rng.uniform(-1, 1, 2)), x)]
    samples = cx.Samples(x, values)
    assert error(solve(uniform(1), samples).value, samples) < 1e-20


@both
@pytest.mark.parametrize(
    ("stretch", "shift", "gain", "level"),
    [(1e-100, 0, 1e100, 0), (1e100, 0, 1e-100, 0), (1, 1e6, 1, 0), (1e-3, -5, 1, 1e6)],
)
def test_units_and_offsets_do_not_matter(dimension, stretch, shift, gain, level):
    x, values = teacher(0, dimension)
    stretch = stretch * np.array([1, 1e4])[:dimension]
    start = cx.ShallowReLU.uniform(shift - stretch, shift + stretch, NEURONS)
    points = x * stretch + shift
    network = solve(start, cx.Samples(points, gain * values + level)).value
    np.testing.assert_allclose(
        (predict(network, points) - level) / gain, values, atol=1e-8
    )


@both
def test_an_inexact_fit_does_not_depend_on_binary_units(dimension):
    x, _ = teacher(0, dimension)
    values, corner = np.sin(3 * x.sum(axis=1)), np.full(dimension, 2.0**-30)
    plain = solve(uniform(dimension), cx.Samples(x, values)).value
    samples = cx.Samples(x * corner, values * 2**40, np.full(POINTS, 16 / POINTS))
    scaled = solve(cx.ShallowReLU.uniform(-corner, corner, NEURONS), samples).value
    np.testing.assert_allclose(predict(scaled, x * corner) / 2**40, predict(plain, x))


@both
def test_samples_without_weight_are_ignored(dimension):
    x, values = teacher(1, dimension)
    x[:5], values[:50] = 1e12, 1e30
    samples = cx.Samples(
        x, values, np.where(np.arange(POINTS) < 50, 0, np.abs(x[:, 0]))
    )
    assert error(solve(uniform(dimension), samples).value, samples) < 1e-20


@both
@pytest.mark.parametrize(
    ("weight", "bias", "coefficient"),
    [(1, -50, 1), (1, 50, 1), (1, 0, 1), (0, 1, 1), (0, 0, 0), (1, 0, 1e200)],
    ids=["dead", "always on", "coincident", "flat", "zero", "huge"],
)
def test_degenerate_starts(dimension, weight, bias, coefficient):
    ones = np.ones(NEURONS)
    weights = np.full((NEURONS, dimension), float(weight))
    start = cx.ShallowReLU(weights, bias * ones, coefficient * ones)
    samples = cx.Samples(*teacher(2, dimension))
    assert error(solve(start, samples).value, samples) < 1e-20


@both
@pytest.mark.parametrize("level", [0.0, 3.7, -1e-30])
def test_a_constant_target(dimension, level):
    x, _ = teacher(0, dimension)
    start = eqx.tree_at(lambda n: n.coefficients, uniform(dimension), jnp.ones(NEURONS))
    network = solve(start, cx.Samples(x, np.full(POINTS, level))).value
    np.testing.assert_allclose(predict(network, x / 2), level, rtol=1e-12)


@both
def test_points_that_fill_no_box(dimension):
    x, values = teacher(0, dimension)
    same = solve(uniform(dimension), cx.Samples(np.full_like(x, 0.25), values)).value
    assert same(np.full(dimension, 0.25)) == pytest.approx(values.mean())
    samples = cx.Samples(np.repeat(x[:, :1], dimension, 1), np.abs(x[:, 0]))
    assert error(solve(uniform(dimension), samples).value, samples) < 1e-20


@pytest.mark.parametrize("thinness", [1e-3, 1e-6, 1e-9, 1e-13])
@pytest.mark.parametrize("seed", range(3))
def test_a_thin_tilted_cloud_is_fitted_to_rounding(thinness, seed):
    x, values = teacher(seed, 2)
    x = x * [1, thinness] @ [[0.6, 0.8], [-0.8, 0.6]] + [3, -2]
    samples = cx.Samples(x, values)
    start = cx.ShallowReLU.uniform(x.min(axis=0), x.max(axis=0), NEURONS)
    assert error(solve(start, samples).value, samples) < (1e-14 / thinness) ** 2


@both
@pytest.mark.parametrize("distance", [1e3, 1e6])
@pytest.mark.parametrize("seed", range(3))
def test_a_far_point_does_not_hide_the_others(dimension, distance, seed):
    samples = cx.Samples(*teacher(seed, dimension, far=distance))
    # On a line, the far value sets the scale to which the others are fitted.
    goal = 1e-16 * np.var(samples.values) if dimension == 1 else 1e-18
    assert error(solve(uniform(dimension), samples).value, samples) < goal


@pytest.mark.parametrize("distance", [1e3, 1e5])
@pytest.mark.parametrize("clusters", [2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_the_detail_within_distant_clusters_is_fitted(distance, clusters, seed):
    rng = np.random.default_rng(seed)
    centres = distance * rng.normal(size=(clusters, 2))
    x = np.resize(centres, (POINTS, 2)) + rng.uniform(-0.5, 0.5, (POINTS, 2))
    # Each of the teacher's planes cuts a cluster.
    w, c = rng.normal(size=(4, 2)), rng.uniform(0.5, 1.5, 4) * [1, 1, -1, -1]
    through = np.resize(centres, (4, 2)) + rng.uniform(-0.2, 0.2, (4, 2))
    samples = cx.Samples(x, np.maximum(x @ w.T - np.sum(w * through, axis=1), 0) @ c)
    start = cx.ShallowReLU.uniform(x.min(axis=0), x.max(axis=0), NEURONS)
    assert error(solve(start, samples).value, samples) < 1e-14


@both
@pytest.mark.slow(but="^1$")
def test_a_point_too_far_to_resolve_is_a_stall(dimension):
    x, values = teacher(0, dimension)
    x[0] = 1e13
    noise = 0.1 * np.random.default_rng(0).normal(size=POINTS)
    solution = solve(uniform(dimension), cx.Samples(x, values + noise), throw=False)
    assert solution.result == STAGNATION


def two_clusters(dimension, distance, dtype, direction=1, count=POINTS // 2):
    u = np.random.default_rng(0).uniform(0, 1, (count, dimension))
    other = u[:, 1] if dimension > 1 else 0.4
    values = np.abs(np.concatenate([u[:, 0] - other, u[:, 0] + other - 1]))
    x = np.concatenate([u, u + distance * np.asarray(direction)])
    return x.astype(dtype), values.astype(dtype)


def solve_in_box(x, values, neurons=NEURONS, **options):
    start = cx.ShallowReLU.uniform(x.min(axis=0), x.max(axis=0), neurons)
    return solve(start, cx.Samples(x, values), throw=False, **options)


@both
@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [(np.float64, [6, 7, 8, 10, 14, 20]), (np.float32, [2.5, 3, 4, 5, 6, 9])],
)
@pytest.mark.slow(but="float32.*1$")
def test_detail_in_distant_clusters_is_fitted_or_reported(dimension, dtype, exponents):
    for exponent in exponents:
        for direction in [np.ones(dimension), -np.eye(dimension)[0]]:
            x, values = two_clusters(dimension, 10**exponent, dtype, direction)
            solution = solve_in_box(x, values)
            if solution.result == optx.RESULTS.successful:
                assert error(solution.value, cx.Samples(x, values)) < 1e-6


@pytest.mark.parametrize(
    ("dtype", "near", "far"), [(np.float64, 1e4, 1e7), (np.float32, 30, 1e3)]
)
@pytest.mark.slow
def test_two_creases_are_fitted_nearby_and_a_stall_far_apart(dtype, near, far):
    x, values = two_clusters(2, near, dtype, count=200)
    solution = solve_in_box(x, values, neurons=10)
    assert solution.result == optx.RESULTS.successful
    assert error(solution.value, cx.Samples(x, values)) < 1e-6
    x, values = two_clusters(2, far, dtype, count=200)
    # How long the search gains a little depends on the processor's rounding.
    assert solve_in_box(x, values, neurons=10, max_steps=10_000).result == STAGNATION


@both
@pytest.mark.parametrize(
    "distance", [np.float64(1e14), np.float64(1e30), np.float32(1e7), np.float32(1e30)]
)
def test_a_huge_value_does_not_excuse_a_loss_of_detail(dimension, distance):
    x, values = (a.astype(distance.dtype) for a in teacher(0, dimension))
    x[0], values[0] = distance, distance
    assert solve_in_box(x, values).result != optx.RESULTS.successful


def test_an_error_at_a_far_point_does_not_excuse_a_loss_of_detail():
    for seed in range(12):
        assert solve_in_box(*teacher(seed, 1, far=1e12)).result == STAGNATION


@both
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_distant_clusters_without_detail_are_fitted(dimension, dtype):
    x, _ = two_clusters(dimension, np.finfo(dtype).eps ** -0.7, dtype)
    values = np.repeat(dtype([1, 3]), POINTS // 2)
    solution = solve_in_box(x, values)
    assert solution.result == optx.RESULTS.successful
    np.testing.assert_allclose(predict(solution.value, x), values, atol=1e-4)


@both
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_noise_on_crowded_points_is_not_taken_for_lost_detail(dimension, dtype):
    rng = np.random.default_rng(0)
    u = rng.uniform(0, 1, (POINTS, 2))
    turns = np.linspace(0, 2 * np.pi, 25, dtype=dtype)
    circle = np.stack([np.sin(turns), np.cos(turns)], axis=1)
    polar = np.kron(np.linspace(0, 1, 12, dtype=dtype)[:, None], circle)
    sparse = u * (rng.random(u.shape) < 0.3)
    repeated, skewed = np.repeat(u[:20], 15, axis=0), rng.lognormal(size=u.shape)
    grids = [polar, polar + dtype(0.1)] if dimension == 2 else []
    for x in [sparse, repeated, skewed, np.cos(np.pi * u), *grids]:
        x, noise = x[:, :dimension].astype(dtype), 0.1 * rng.normal(size=POINTS)
        solution = solve_in_box(x, (np.abs(x[:, 0] - 0.5) + noise).astype(dtype))
        assert solution.result == optx.RESULTS.successful
        assert float(solution.stats["loss"]) < np.mean(noise**2)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_detail_that_is_small_beside_the_loss_is_no_failure(dtype):
    x = np.logspace(-12, 0, POINTS, dtype=dtype)[:, None]
    solution = solve_in_box(x, np.sin(9 * x[:, 0]))
    assert solution.result == optx.RESULTS.successful
    assert solution.stats["loss"] < 1e-3


class Scaling(cx.AbstractShallowIteration):
    """Proposes the same planes with larger coefficients."""

    factor: jax.Array
    monotone: ClassVar = False

    def init(self, network, samples, frame):
        return None

    def propose(self, network, samples, residuals, stalled, state):
        scaled = self.factor * network.coefficients
        return eqx.tree_at(lambda n: n.coefficients, network, scaled), state


def test_a_search_that_breaks_or_climbs_is_no_success():
    start = eqx.tree_at(lambda n: n.coefficients, uniform(1), jnp.ones(NEURONS))

    def result(factor):
        solver = cx.SgGN(iteration=Scaling(jnp.array(factor)))
        return solve(start, cx.Samples(*teacher(0, 1)), solver, throw=False).result

    assert result(np.nan) == optx.RESULTS.nonfinite
    assert result(1.5) == STAGNATION


@both
@pytest.mark.slow
def test_more_neurons_than_points(dimension):
    samples = cx.Samples(teacher(0, dimension)[0][:4], [1, -2, 0.5, 3])
    assert error(solve(uniform(dimension, 70), samples).value, samples) < 1e-20


@both
@pytest.mark.slow
def test_by_hand_the_loss_never_rises(dimension):
    x, values = teacher(3, dimension)
    noise = 0.1 * np.random.default_rng(0).normal(size=POINTS)
    _, losses = train(cx.SgGN(), uniform(dimension), cx.Samples(x, values + noise), 256)
    assert np.all(np.diff(losses) <= 0)
    assert losses[-1] < np.mean(noise**2)
    # The stopping rule: the last thirty iterations gained less than 1%.
    assert len(losses) < 256
    assert losses[-1] > 0.99 * losses[-31]


@both
@pytest.mark.slow
def test_float32_at_any_scale(dimension):
    start = uniform(dimension, dtype=jnp.float32)
    for seed, gain in enumerate([1, 1e25, 1e-25]):
        x, values = teacher(seed, dimension)
        samples = cx.Samples(np.float32(x), np.float32(gain * values))
        network = solve(start, samples).value
        np.testing.assert_allclose(predict(network, x) / gain, values, atol=1e-4)


def test_running_out_of_steps_and_non_finite_input_are_failures():
    x, _ = teacher(0, 2)
    start, samples = uniform(2), cx.Samples(x, np.sin(3 * x[:, 0]))

    def result(start, samples):
        return solve(start, samples, max_steps=3, throw=False).result

    assert result(start, samples) == optx.RESULTS.nonlinear_max_steps_reached
    broken = eqx.tree_at(lambda s: s.values, samples, samples.values.at[3].set(jnp.nan))
    assert result(start, broken) == optx.RESULTS.nonfinite
    broken = eqx.tree_at(lambda n: n.biases, start, start.biases.at[0].set(jnp.nan))
    assert result(broken, samples) == optx.RESULTS.nonfinite


def with_tanh(network, samples):
    hidden = jnp.tanh(samples.points @ network.weights.T + network.biases[None])
    errors = hidden @ network.coefficients + network.constant - samples.values
    return jnp.sqrt(samples.weights) * errors


@pytest.mark.parametrize(
    "fn",
    [
        with_tanh,
        lambda network, samples: jax.vmap(network)(samples.points) - samples.values,
        lambda network, samples: cx.shallow_residuals(network, samples) + 1e-3,
        lambda network, samples: cx.shallow_residuals(network, samples) * jnp.nan,
        lambda network, samples: (
            cx.shallow_residuals(network, samples),
            network.biases,
        ),
    ],
)
def test_another_residual_function_is_refused(fn):
    with pytest.raises(ValueError, match="not the shallow network's"):
        cx.SgGN().init(
            lambda *given: (fn(*given), None),
            uniform(2),
            cx.Samples(*teacher(0, 2)),
            {},
            None,
            None,
            frozenset(),
        )


@pytest.mark.slow
def test_another_residual_function_is_refused_by_least_squares():
    with pytest.raises(eqx.EquinoxRuntimeError, match="not the shallow network's"):
        optx.least_squares(with_tanh, cx.SgGN(), uniform(2), cx.Samples(*teacher(0, 2)))
    with pytest.raises(TypeError, match="shallow_residuals"):
        optx.least_squares(lambda y, _: y - 1, cx.SgGN(), jnp.zeros(2))


@pytest.mark.parametrize(
    "options",
    [{"rtol": -1}, {"atol": np.nan}, {"patience": 0}, {"iteration": "slides"}],
)
def test_bad_settings(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        cx.SgGN(**options)
