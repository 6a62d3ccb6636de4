"""HFNGD on networks, with swapped parts and under transformations."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from numpy.testing import assert_allclose

import curvax as cx
from examples import kovasznay, networks

T = np.linspace(0, 2, 30)


def decay(p, data):
    return p[0] * jnp.exp(-p[1] * T.astype(p.dtype)) - data


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_the_bare_call_trains_kovasznay_flow():
    residuals, params, args, error = kovasznay.problem(jax.random.key(7), width=16)
    solution = optx.least_squares(residuals, cx.HFNGD(), params, args)
    assert error(solution.value) < 1e-5
    stats = solution.stats
    assert stats["sketch"] == cx.SKETCH.batched
    assert 256 < stats["rank"] <= 1024
    loss = sum(jnp.sum(r**2) for r in residuals(solution.value, args)) / 2
    assert_allclose(stats["loss"], loss, rtol=1e-4)


def sine_fit(dtype):
    x = jnp.linspace(-1, 1, 200, dtype=dtype)[:, None]
    params = networks.init_mlp(jax.random.key(0), [1, 12, 12, 1])

    def residuals(params, frequency):
        return jax.vmap(networks.mlp, (None, 0))(params, x) - jnp.sin(frequency * x)

    return residuals, jax.tree.map(lambda leaf: leaf.astype(dtype), params)


def test_the_default_forms_the_jacobian_of_a_flat_fit_for_longer_than_a_networks():
    def sketches(fn, y):
        solve = lambda y: optx.least_squares(fn, cx.HFNGD(), y).value  # noqa: E731
        return "cholesky" in str(jax.make_jaxpr(solve)(y))

    def network(points):
        x = jnp.linspace(-1, 1, points)[:, None]
        return lambda y, _: jax.vmap(networks.mlp, (None, 0))(y, x) - x**2

    layers = networks.init_mlp(jax.random.key(0), [1, 8, 8, 1])
    powers = np.vander(np.linspace(-1, 1, 4000), 97)
    assert not sketches(network(400), layers) and sketches(network(4000), layers)
    assert not sketches(lambda y, _: powers @ y - 1, jnp.zeros(97))


@pytest.mark.parametrize(
    ("control", "name", "value"),
    [
        (cx.BoldControl, "gain", 1.0),
        (cx.BoldControl, "corrections", -1),
        (cx.CautiousControl, "max_bend", 0.0),
        (cx.CautiousControl, "restarts", -1),
    ],
)
def test_a_control_names_its_bad_argument(control, name, value):
    with pytest.raises(ValueError, match=name):
        control(**{name: value})


@pytest.mark.slow
def test_a_float32_network_under_vmap():
    residuals, params = sine_fit("float32")

    def worst(frequency):
        solver = cx.HFNGD(policy=cx.SketchPolicy())
        value = optx.least_squares(residuals, solver, params, frequency).value
        return jnp.max(jnp.abs(residuals(value, frequency)))

    errors = jax.vmap(worst)(jnp.array([2, 4], "float32"))
    assert errors.dtype == jnp.float32 and np.all(errors < 5e-3)


def test_stepping_by_hand_is_repeatable_traces_once_and_prints(capsys):
    residuals, params = sine_fit("float64")
    traces = []

    def fn(y, args):
        traces.append(None)
        return residuals(y, args), None

    def train(seed, frequency):
        solver = cx.HFNGD(
            policy=cx.SketchPolicy(), key=jax.random.key(seed), verbose=True
        )
        y, args = params, jnp.array(frequency)
        state = solver.init(fn, y, args, {}, None, None, frozenset())
        for _ in range(5):
            y, state, _ = solver.step(fn, y, args, {}, state, frozenset())
        return float(state.stats["loss"])

    first = train(0, 3.0)
    traces.clear()
    assert train(0, 3.0) == first != train(1, 3.0)
    assert train(0, 2.0) < np.sum(residuals(params, 2.0) ** 2) / 10
    assert len(traces) == 3  # One evaluation for each `init`.
    jax.effects_barrier()
    printed = capsys.readouterr().out
    assert f"step 5: loss {first:.3e}" in printed and "sketch batched" in printed


def test_rows_that_mix_fall_back_and_say_so():
    def residuals(y, _):
        return jax.lax.scan(lambda c, x: (c / 2 + x, c / 2 + x), 0.0, y)[1] - 1

    solution = optx.least_squares(
        residuals, cx.HFNGD(policy=cx.SketchPolicy()), jnp.zeros(50)
    )
    assert solution.stats["sketch"] == cx.SKETCH.plain
    assert_allclose(solution.value, [1] + [0.5] * 49, rtol=1e-9)


@pytest.mark.parametrize(
    ("policy", "control"),
    [
        (cx.SketchPolicy(), cx.CautiousControl()),
        (cx.SketchPolicy(), cx.LineSearchControl()),
        (cx.DensePolicy(), cx.BoldControl()),
        (cx.DiagonalPolicy(), cx.CautiousControl()),
        (cx.EigenPolicy(nystrom=True), cx.BoldControl()),
        (cx.IdentityPolicy(), cx.LineSearchControl()),
    ],
    ids=lambda part: type(part).__name__,
)
@pytest.mark.slow(but="Eigen|Diagonal")
def test_any_policy_works_with_any_control(policy, control):
    data = 3 * np.exp(-1.5 * T) + np.random.default_rng(0).normal(size=30) / 50
    peer = optx.LevenbergMarquardt(1e-12, 1e-12)
    expected = optx.least_squares(decay, peer, jnp.ones(2), data).value
    solver = cx.HFNGD(policy=policy, control=control)
    solution = optx.least_squares(decay, solver, jnp.ones(2), data)
    assert_allclose(solution.value, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("size", "control"),
    [(3, None), (14, None), (14, cx.BoldControl())],
    ids=["few", "more", "bold"],
)
@pytest.mark.slow
def test_the_dense_policy_makes_no_batched_lapack_call(size, control):
    """Two of those at once can deadlock."""
    rng = np.random.default_rng(0)
    matrices, data = rng.normal(size=(5, 20, size)), rng.normal(size=20)

    def fit(matrix):
        solver, start = cx.HFNGD(control=control), jnp.zeros(size)
        return optx.least_squares(
            lambda y, a: a @ y - data, solver, start, matrix
        ).value

    lowered = jax.jit(jax.vmap(fit)).lower(matrices)
    calls = re.findall(r"custom_call @lapack.*", lowered.as_text())
    assert bool(calls) == (size > 3) and not any("tensor<5x" in call for call in calls)
    expected = np.linalg.pinv(matrices) @ data
    assert_allclose(lowered.compile()(matrices), expected, atol=1e-8)


@pytest.mark.parametrize("shape", [(30, 5), (3, 5), (30, 15), (7, 15)], ids=str)
@pytest.mark.slow(but=r"^\(30, 5\)$")
def test_dense_solves_are_the_damped_least_squares_solutions(shape):
    rng = np.random.default_rng(0)
    matrix, (residual, other) = rng.normal(size=shape), rng.normal(size=(2, shape[0]))

    class Recording(cx.AbstractStepControl):
        def init(self, y):
            return [(y, y[0])] * 2

        def step(self, curvature, state):
            system = curvature.damped(jnp.array(0.3))
            found = [system.solve(b) for b in (curvature.model.residual, other)]
            step = cx.Step(found[0].change, jnp.array(1.0), jnp.array(False), found[0])
            return step, [(x.change, x.gain) for x in found]

    solves = optx.least_squares(
        lambda y, _: matrix @ y + residual,
        cx.HFNGD(control=Recording()),
        jnp.zeros(shape[1]),
        max_steps=1,
        throw=False,
    ).state.parts.control
    gram = matrix.T @ matrix + 0.3 * np.eye(shape[1])
    for (change, gain), b in zip(solves, (residual, other), strict=True):
        x = -np.linalg.solve(gram, b @ matrix)
        assert_allclose(change, x, atol=1e-12)
        assert_allclose(gain, 1 - np.sum((matrix @ x + b) ** 2) / (b @ b))


@pytest.mark.slow
def test_the_tolerance_may_be_traced():
    def error(rtol):
        fit = optx.least_squares(lambda x, _: x**3 - 8, cx.HFNGD(rtol), 5.0)
        return jnp.abs(fit.value - 2)

    assert np.all(jax.vmap(error)(jnp.array([1e-2, 1e-12])) < np.array([2e-2, 2e-12]))


@pytest.mark.slow
def test_root_find_and_best_so_far():
    def fn(x, _):
        return x**3 - 8

    assert_allclose(optx.root_find(fn, cx.HFNGD(), 1).value, 2)
    wrapped = optx.BestSoFarLeastSquares(cx.HFNGD())
    assert_allclose(optx.least_squares(fn, wrapped, 1.0).value, 2)


def test_importing_changes_no_setting_and_loads_no_extra():
    program = """
import sys, jax, equinox, lineax, optimistix
before = dict(jax.config.values)
import curvax
assert jax.config.values == before and "matplotlib" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
