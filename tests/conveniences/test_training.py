"""The training loop."""

import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import curvax as cx
from tests.conveniences.runs import DATA, SKETCHED, decay, fit, points, sine, train_sine


@pytest.mark.parametrize(
    "solver",
    [cx.HFNGD(), optx.LevenbergMarquardt(1e-10, 1e-10), optx.BFGS(1e-10, 1e-10)],
    ids=lambda solver: type(solver).__name__,
)
def test_any_solver_converges_with_a_history(solver, capsys):
    with jax.numpy_dtype_promotion("standard"):
        run = fit(solver, metric=lambda p: p[1], progress=True)
    assert run.result == optx.RESULTS.successful and run.reason == "solver"
    assert_allclose(run.value, [3, 1.5], rtol=1e-7)
    history = run.history
    assert history["step"] == list(range(1, len(history["loss"]) + 1))
    assert np.all(np.diff(history["loss"]) <= 0) and history["loss"][-1] == run.loss
    assert np.all(np.diff(history["seconds"]) > 0)
    assert history["metric"][-1] == run.value[1]
    assert ("damping" in history) == isinstance(solver, cx.HFNGD)
    printed = capsys.readouterr()
    assert "Converged" in printed.out and "loss" in printed.err


@pytest.mark.slow
def test_sggn_trains_in_the_loop():
    x = np.linspace(0, 1, 50)
    samples = cx.Samples(x[:, None], np.abs(x - 0.3))
    network = cx.ShallowReLU.uniform([0.0], [1.0], 3)
    run = cx.train(cx.shallow_residuals, cx.SgGN(), network, samples, progress=False)
    assert run.result == optx.RESULTS.successful
    first = cx.train(
        cx.shallow_residuals,
        cx.SgGN.slides(),
        network,
        samples,
        max_steps=1,
        progress=False,
    )
    residual = cx.shallow_residuals(first.value, samples)
    assert_allclose(first.loss, np.sum(residual**2) / 2)
    assert_allclose(jax.vmap(run.value)(samples.points), samples.values, atol=1e-9)


def test_the_best_iterate_outlives_worse_ones():
    with jax.numpy_dtype_promotion("standard"):
        run = fit(optx.OptaxMinimiser(optax.adam(1.0), 0, 0), max_steps=30)
    assert len(set(run.history["loss"])) < 25
    assert_allclose(np.sum(decay(run.value, DATA) ** 2) / 2, min(run.history["loss"]))


@pytest.mark.parametrize(
    ("limit", "reason", "steps"),
    [
        ({"max_steps": 2}, "max_steps", 2),
        ({"seconds": 0}, "seconds", 1),
        ({"callback": lambda run: len(run.history["step"]) == 3}, "callback", 3),
    ],
)
def test_a_run_that_is_cut_short_is_no_success(limit, reason, steps):
    run = fit(**limit)
    assert (run.reason, len(run.history["step"])) == (reason, steps)
    assert run.result == optx.RESULTS.nonlinear_max_steps_reached
    assert "Stopped" in run.message


def test_ctrl_c_returns_and_saves_the_best_iterate(tmp_path):
    calls = []

    def metric(y):
        calls.append(y)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return 0.0

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    run = fit(metric=metric, checkpoint=tmp_path / "run")
    signal.signal(signal.SIGINT, previous)
    assert run.reason == "interrupt" and run.history["step"] == [1, 2]
    assert_array_equal(run.value, fit(max_steps=2).value)
    value, history = cx.load_checkpoint(tmp_path / "run", jnp.zeros(2))
    assert_array_equal(value, run.value)
    assert history == run.history


def test_a_failure_says_what_to_try():
    with pytest.warns(RuntimeWarning, match="Look for NaN"):
        assert fit(data=DATA * np.nan).result == optx.RESULTS.nonfinite

    def wrong(p, data):
        return 2 * jax.lax.stop_gradient(decay(p, data)) - decay(p, data)

    with pytest.warns(RuntimeWarning, match="Stalled.*wrong custom derivative"):
        fit(fn=wrong)


@pytest.mark.parametrize(
    "solver", [SKETCHED, optx.LevenbergMarquardt(0, 0)], ids=["HFNGD", "LM"]
)
def test_new_points_compile_nothing_and_a_resumed_run_repeats_exactly(
    solver, tmp_path, caplog
):
    drawn, path = [], tmp_path / "run"

    def resample(key):
        drawn.append(points(key))
        return drawn[-1]

    def count_compilations(run):
        if len(run.history["step"]) == 1:
            caplog.clear()

    with jax.numpy_dtype_promotion("standard"):
        with jax.log_compiles():
            whole = train_sine(
                solver, max_steps=14, resample=resample, callback=count_compilations
            )
        assert "advance" not in caplog.text
        for steps in 3, 8, 10, 14:
            resumed = train_sine(solver, max_steps=steps, checkpoint=path)
    assert len({float(x[0, 0]) for x in drawn}) == 4
    fitted = drawn[np.argmin(whole.history["validation"]) // 4]
    assert_allclose(whole.loss, np.sum(sine(whole.value, fitted) ** 2) / 2, 1e-8)
    assert whole.loss < whole.history["loss"][0] / 10
    jax.tree.map(assert_array_equal, resumed.value, whole.value)
    del whole.history["seconds"], resumed.history["seconds"]
    assert resumed.history == whole.history


def test_other_settings_reopen_a_checkpoint(tmp_path):
    loose, path = cx.HFNGD(rtol=0.5, residual_rtol=0.5), tmp_path / "settings"
    first = fit(loose, checkpoint=path)
    assert fit(loose, checkpoint=path).history == first.history
    assert len(fit(checkpoint=path).history["step"]) > len(first.history["step"])


def test_a_solver_that_rests_far_from_its_best_iterate_has_diverged():
    with jax.numpy_dtype_promotion("standard"), pytest.warns(match="Diverged"):
        run = fit(optx.GaussNewton(1e-8, 1e-8), lambda y, _: jnp.arctan(y), (2.0,))
    assert run.result == optx.RESULTS.nonlinear_divergence and run.value == 2


@pytest.mark.parametrize(
    ("bad", "match"),
    [
        ({"solver": "HFNGD"}, "solver"),
        ({"max_steps": 0}, "max_steps"),
        ({"seconds": float("nan")}, "seconds"),
        ({"metric": lambda y: y}, "one number"),
        ({"resample": lambda key: DATA[:5], "resample_every": 1}, "resample"),
        (
            {"solver": optx.BFGS(0, 0), "resample": points, "resample_every": 1},
            "afresh",
        ),
        ({"checkpoint": os.path.join("no", "such", "folder")}, "cannot be written"),
    ],
)
def test_bad_input_names_the_cause(bad, match):
    with pytest.raises((TypeError, ValueError), match=match):
        fit(**bad)
