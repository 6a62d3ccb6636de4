"""Training that is judged by points which it is not fitted to."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import curvax as cx
from benchmarks import pitfalls
from curvax._conveniences import record as records
from curvax._conveniences.history import named_terms
from curvax._conveniences.stepping import Position

START = jnp.array([1.0, 1.0])


def terms(p, data):
    t, values = data
    return {"curve": p[0] * jnp.exp(-p[1] * t) - values, "start": p[0] - 3}


def loss(p, data):
    return sum(np.sum(x**2) for x in terms(p, data).values()) / 2


def sample(key, noise=0.0, count=30):
    t, errors = jax.random.uniform(key, (2, count), maxval=2)
    return t, 3 * jnp.exp(-1.5 * t) + noise * (errors - 1)


def noisy(key):
    return sample(key, 0.1)


def fit(data=None, start=START, **kwargs):
    data = sample(jax.random.key(7)) if data is None else data
    return cx.train(terms, cx.HFNGD(), start, data, progress=False, **kwargs)


def test_fresh_points_keep_a_network_from_jumping_between_them():
    """On fixed points it ends at u = 0."""
    (*problem, error), training = pitfalls.logistic(jax.random.key(0), (8, 8))
    run = cx.train(problem[0], cx.HFNGD(), *problem[1:], **training, progress=False)
    assert run.outcome == cx.OUTCOME.converged and error(run.value) < 1e-7


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize("seed", range(5))
def test_fresh_points_solve_the_logistic_equation_from_every_seed(seed):
    (*problem, error), training = pitfalls.logistic(jax.random.key(seed))
    run = cx.train(problem[0], cx.HFNGD(), *problem[1:], **training, progress=False)
    assert run.outcome == cx.OUTCOME.converged and error(run.value) < 1e-7


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
@pytest.mark.xfail(reason="The least loss is at an error of 1e-2.", strict=True)
def test_fresh_points_keep_a_network_right_at_a_reentrant_corner():
    (*problem, error), training = pitfalls.l_shape(jax.random.key(0))
    run = cx.train(problem[0], cx.HFNGD(), *problem[1:], **training, progress=False)
    assert run.reason == "validation" and error(run.value) <= 3e-3


@pytest.mark.slow
def test_validation_keeps_a_network_from_fitting_noise():
    (*problem, error), training = pitfalls.noisy(jax.random.key(0))
    run = cx.train(problem[0], cx.HFNGD(), *problem[1:], **training, patience=25)
    assert run.result == optx.RESULTS.successful and "Stopped early" in run.message
    assert run.validation_loss == min(run.history["validation"])
    assert run.history["loss"][-1] < run.loss / 1.2
    with jax.numpy_dtype_promotion("standard"):
        assert error(run.value) < error(pitfalls.by_adam(*problem, **training)) < 0.15


def test_each_step_has_its_own_draw_and_the_least_unseen_loss_wins():
    drawn, models, held = [], [], noisy(jax.random.key(7))

    def resample(key, p):
        drawn.append(noisy(key))
        models.append(p)
        return drawn[-1]

    run = fit(held, resample=resample, patience=12, metric=lambda p: {"rate": p[1]})
    history, best = run.history, np.argmin(run.history["validation"])
    assert (run.reason, run.outcome) == ("validation", cx.OUTCOME.levelled)
    assert len({float(t[0]) for t, _ in [held, *drawn]}) == len(history["step"]) + 1
    assert best + 1 < len(drawn) <= best + 13
    assert_array_equal(models[0], START)
    assert_array_equal(models[best + 1], run.value)
    assert_allclose(history["validation"][:-1], [loss(p, held) for p in models[1:]])
    assert_allclose(run.validation_loss, loss(run.value, held))
    assert_allclose(run.loss, loss(run.value, drawn[best]))
    assert history["metric/rate"][-1] == run.value[1]
    for name in "loss", "validation":
        parts = np.add(history[f"{name}/curve"], history[f"{name}/start"])
        assert_allclose(parts, history[name])
    assert_allclose(history["loss/start"][best], (run.value[0] - 3) ** 2 / 2)


def test_a_verdict_on_one_draw_only_calls_for_the_next():
    keys = []
    run = fit(resample=lambda key: keys.append(key) or sample(key), resample_every=30)
    assert run.outcome == cx.OUTCOME.converged and "Converged" in run.message
    assert len(keys) > len(run.history["step"]) / 30 + 2
    assert_allclose(run.value, [3, 1.5])


def test_a_model_that_is_wrong_on_unseen_points_has_not_converged():
    t, values = sample(jax.random.key(7))
    with pytest.warns(RuntimeWarning, match="Overfitted.*`resample`"):
        run = fit((0 * t, 0 * t + 3), validation=(t, values))
    assert run.result != optx.RESULTS.successful and run.history["loss"][-1] < 1e-20
    run = fit(validation=sample(jax.random.key(1), count=5))
    assert run.reason == "solver" and "Converged" in run.message


def course(unseen, fitted=None, drawn=None, every=1):
    """The record of a run whose iterates are the steps' numbers, with these losses."""

    def residual(loss):
        return np.sqrt([2.0 * loss])

    start = records.Residuals(residual(1), residual(1))
    record = records.first_record(np.array(0.0), start, start)
    rule, no = records.Rule(every, None, 1), np.array(False)
    while record.outcome == cx.OUTCOME.running and (step := int(record.steps)) < 600:
        if drawn:
            record = records.after_draw(record, residual(drawn(int(record.best))))
        value = np.array((fitted or unseen)(step + 1), float)
        now = Position(
            None, None, np.array(step + 1.0), value, no, optx.RESULTS.successful
        )
        record = rule.after_step(record, now, residual(unseen(step + 1)))
    return record


@pytest.mark.parametrize(
    ("unseen", "fitted", "outcome", "steps"),
    [
        (lambda k: 0.5 * (1 - 1e-5) ** k, None, "running", 600),
        (lambda k: 0.5 if k < 200 else 1e-20, None, "converged", 266),
        (lambda k: 0.5, None, "stalled", 251),
        (lambda k: 1e-3, None, "levelled", 251),
        (lambda k: 1e-3, lambda k: 1e-9, "overfitted", 251),
        (lambda k: 1e-15, lambda k: 1e-25, "converged", 21),
    ],
)
def test_the_course_of_the_unseen_loss_ends_a_run(unseen, fitted, outcome, steps):
    record = course(unseen, fitted)
    assert (record.outcome, record.steps) == (getattr(cx.OUTCOME, outcome), steps)


def test_on_fixed_data_a_run_that_never_beats_its_start_has_stalled():
    def fitted(step):
        return 0.5 + 1 / (step + 2)

    assert course(lambda k: 2, fitted, every=None).outcome == cx.OUTCOME.stalled
    record = course(lambda k: 0.9 if k == 1 else 2, fitted, every=None)
    assert record.outcome == cx.OUTCOME.stopped_early and record.best == 1


def test_residual_rtol_says_when_the_unseen_loss_is_negligible():
    solver, data = cx.HFNGD(residual_rtol=0.3), noisy(jax.random.key(7))
    run = cx.train(terms, solver, START, data, resample=noisy, progress=False)
    assert run.outcome == cx.OUTCOME.converged and len(run.history["step"]) < 50


def test_a_residual_may_branch_on_a_float_in_the_validation_set():
    def decayed(p, data):
        return terms(p, data[0]), data[1] * p if data[1] > 0 else 0 * p

    data = sample(jax.random.key(7))
    run = cx.train(decayed, cx.HFNGD(), START, (data, 1e-4), validation=(data, 0.0))
    assert_allclose(run.value, [3, 1.5], rtol=1e-5)


def test_later_draws_unseat_an_iterate_that_was_lucky_on_the_unseen_points():
    def unseen(step):
        return {3: 1e-20}.get(step, 1e-2 if step < 50 else 1e-15)

    assert course(unseen).best == 3
    record = course(unseen, drawn=lambda step: 1.0 if step == 3 else unseen(step))
    assert record.best == 50 and record.outcome == cx.OUTCOME.converged


@pytest.mark.parametrize(
    ("spoil", "match"),
    [
        (lambda t, x: (t[:5], x[:5]), "shape of what `resample` returns"),
        (lambda t, x: (t, x.at[3].set(jnp.nan)), r"NaN.*for step 4, in its part \[1\]"),
        (lambda t, x: (t - 1e4, x), "residual is not finite on what `resample`"),
    ],
)
def test_a_bad_draw_is_named_and_the_best_iterate_is_kept(spoil, match, tmp_path):
    calls, path = [], tmp_path / "run"

    def resample(key):
        calls.append(key)
        return spoil(*sample(key)) if len(calls) == 4 else sample(key)

    with pytest.raises(cx.TrainingError, match=match) as caught:
        fit(resample=resample, checkpoint=path)
    kept = fit(resample=sample, max_steps=3).value
    assert caught.value.run.history["step"] == [1, 2, 3]
    assert_array_equal(caught.value.run.value, kept)
    assert_array_equal(cx.load_checkpoint(path, START)[0], kept)
    assert_allclose(fit(resample=sample, checkpoint=path).value, [3, 1.5])


T = np.linspace(0, 1, 5)


@pytest.mark.parametrize(
    ("bad", "match"),
    [
        ({"validation": T}, "does not fit"),
        ({"validation": (T, T[:3])}, "does not fit"),
        ({"validation": (T, T[:, None])}, "does not fit"),
        ({"validation": (T[:0], T[:0])}, "does not fit"),
        ({"validation": (T, T * np.nan)}, r"NaN.*`validation`, in its part \[1\]"),
        ({"patience": 5}, "Pass `resample` or `validation`"),
        ({"patience": 0, "resample": sample}, "patience"),
        ({"resample": T}, "Pass a function"),
    ],
)
def test_bad_unseen_points_are_refused_and_a_checkpoint_stays(bad, match, tmp_path):
    fit(max_steps=1, checkpoint=tmp_path / "run")
    content = (tmp_path / "run").read_bytes()
    with pytest.raises((TypeError, ValueError), match=match):
        fit(checkpoint=tmp_path / "run", **bad)
    assert (tmp_path / "run").read_bytes() == content


def test_a_run_resumes_exactly_and_its_verdict_holds_for_its_own_settings(tmp_path):
    def near_the_model(key, p):
        return noisy(jax.random.fold_in(key, (1e6 * p[1]).astype(int)))

    data, path = noisy(jax.random.key(7)), tmp_path / "run"
    settings = {"resample": near_the_model, "resample_every": 2, "patience": 9}
    whole = fit(data, **settings)
    for steps in 3, 4, None, None:
        run = fit(data, **settings, checkpoint=path, max_steps=steps)
    assert run.history["validation"] == whole.history["validation"]
    assert (run.outcome, run.loss) == (whole.outcome, whole.loss)

    longer = fit(data, **settings | {"patience": 10}, checkpoint=path)
    assert len(longer.history["step"]) >= len(whole.history["step"]) + 10
    assert longer.validation_loss <= whole.validation_loss
    assert longer.loss != longer.validation_loss
    other = noisy(jax.random.key(8))
    run = fit(data, validation=other, checkpoint=path)
    assert_allclose(run.validation_loss, loss(run.value, other))
    assert run.validation_loss <= loss(longer.value, other) * (1 + 1e-12)
    run = fit(data, checkpoint=path)
    assert_allclose(run.value, fit(data).value, rtol=1e-6)


@pytest.mark.parametrize(
    "solver", [cx.HFNGD(), optx.LevenbergMarquardt(0, 0)], ids=["HFNGD", "LM"]
)
@pytest.mark.slow(but="HFNGD")
def test_least_squares_trains_on_fresh_points_as_train_does(solver):
    data, settings = noisy(jax.random.key(7)), {"resample": noisy, "patience": 25}
    with jax.numpy_dtype_promotion("standard"):
        solution = optx.least_squares(
            terms, cx.Resampled(solver, **settings), START, data
        )
        run = cx.train(terms, solver, START, data, **settings, progress=False)
    assert solution.stats["outcome"] == run.outcome == cx.OUTCOME.levelled
    assert solution.stats["num_steps"] == len(run.history["step"])
    assert_allclose(solution.value, run.value, rtol=1e-7)
    assert_allclose(solution.stats["validation"], loss(solution.value, data))
    assert_allclose(solution.value, [3, 1.5], rtol=0.05)


def test_least_squares_fails_where_the_unseen_points_give_nan():
    t, values = sample(jax.random.key(7))
    solver, data = cx.Resampled(cx.HFNGD(), sample), (t, values.at[0].set(jnp.nan))
    solution = optx.least_squares(terms, solver, START, data, throw=False)
    assert solution.result == optx.RESULTS.nonfinite


def test_keys_and_fields_name_the_terms():
    class Terms(NamedTuple):
        inside: int
        edges: dict

    assert named_terms((1, [2, 3])) == named_terms(1) == {}
    assert named_terms(({"a": (1, 2)}, 3)) == {"0/a": [1, 2], "1": [3]}
    assert named_terms(Terms(1, {"top": 2})) == {"inside": [1], "edges/top": [2]}
