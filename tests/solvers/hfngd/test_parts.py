"""Parts that a user supplies, and the programs that other platforms get."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest
from numpy.testing import assert_allclose

import curvax as cx

RNG = np.random.default_rng(0)
MATRIX, DATA = RNG.normal(size=(90, 40)) * np.logspace(0, 2, 40), RNG.normal(size=90)
START = {"head": jnp.zeros(10), "tail": jnp.zeros((5, 6))}


def linear(y, _):
    return MATRIX @ jnp.append(y["head"], y["tail"]) - DATA


def test_a_preconditioner_is_any_function_of_the_operator():
    def exact(operator):
        assert isinstance(operator, cx.GaussNewtonLinearOperator)
        return lx.invert(operator, lx.Cholesky())

    fit = optx.least_squares(linear, cx.HFNGD(preconditioner=exact), START)
    plain = optx.least_squares(linear, cx.HFNGD(policy=cx.IdentityPolicy()), START)
    value = np.append(fit.value["head"], fit.value["tail"])
    assert_allclose(value, np.linalg.lstsq(MATRIX, DATA)[0], atol=1e-7)
    assert 3 * fit.stats["num_cg_steps"] < plain.stats["num_cg_steps"]


def test_bad_parts_name_the_cause():
    def solve(**parts):
        optx.least_squares(linear, cx.HFNGD(**parts), START)

    with pytest.raises(TypeError, match="lineax operator"):
        solve(preconditioner=lambda operator: operator.as_matrix())
    with pytest.raises(ValueError, match="preconditioner"):
        solve(preconditioner=lambda _: lx.MatrixLinearOperator(jnp.eye(40)))
    with pytest.raises(ValueError, match="Pass one"):
        solve(preconditioner=lambda operator: operator, policy=cx.DensePolicy())
    for name in "preconditioner", "control", "stopping":
        with pytest.raises(TypeError, match=name):
            solve(**{name: 1})


def test_a_rule_reads_an_immutable_summary_and_ends_the_solve():
    class Third(cx.AbstractStoppingRule):
        def init(self, y):
            return jnp.int32(0)

        def judge(self, summary, steps):
            step = summary.step
            for part in summary, summary.curvature, summary.model, step, step.direction:
                with pytest.raises((dataclasses.FrozenInstanceError, AttributeError)):
                    setattr(part, dataclasses.fields(part)[0].name, None)
            verdict = cx.STOP.where(steps == 2, cx.STOP.converged, cx.STOP.running)
            return verdict, steps + 1

    fit = optx.least_squares(linear, cx.HFNGD(stopping=Third()), START)
    assert fit.stats["num_steps"] == 3 and fit.stats["stop"] == cx.STOP.converged


def test_a_minimum_above_the_best_iterate_is_no_success():
    class Leap(cx.AbstractStepControl):
        """To the shallow minimum at −1, whatever that costs."""

        def step(self, curvature, state):
            model = curvature.model
            direction = curvature.damped(jnp.array(0.0)).solve(model.residual)
            ratio = model.loss_ratio(model.evaluate(-1 - model.y))
            return cx.Step(-1 - model.y, ratio, jnp.array(True), direction), state

    def residual(y, _):
        return y**2 - 1, (y**3 - 3 * y + 2) / 4

    solver = cx.HFNGD(control=Leap())
    fit = optx.least_squares(residual, solver, 1.1, max_steps=20, throw=False)
    assert fit.value == 1.1 and fit.result != optx.RESULTS.successful


def lowered(fn, platform, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def test_a_gpu_factors_a_batch_of_fits_at_once():
    def fit(data):
        return optx.least_squares(
            lambda y, _: MATRIX[:, :20] @ y - data, cx.HFNGD(), np.ones(20), throw=False
        ).value

    def batched_calls(platform):
        text = lowered(jax.vmap(fit), platform, np.ones((7, 90)))
        return re.findall(r"custom_call @\w*geq\w*\(.*tensor<7x", text)

    assert batched_calls("cuda") and not batched_calls("cpu")


def test_a_gpu_gets_fewer_branches_and_no_hints_for_a_cpu():
    x = np.linspace(-1, 1, 2000)

    def fit(start):
        def residuals(p, _):
            return jnp.tanh(jnp.outer(x, p[0])) @ p[1] - x**2

        return optx.least_squares(residuals, cx.HFNGD(), start, throw=False).value

    cpu, gpu = (lowered(fit, name, np.ones((2, 200))) for name in ("cpu", "cuda"))
    assert "inlineable" in cpu and "inlineable" not in gpu
    assert gpu.count("}, {") < cpu.count("}, {")  # Between two branches.
