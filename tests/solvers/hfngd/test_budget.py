"""The memory budget, against what the compiler allocates for a whole step."""

import re

import jax
import jax.numpy as jnp
import optimistix as optx
import pytest

import curvax as cx
from examples import klein_gordon, poisson

KEY = jax.random.key(0)


def wide():
    params = {"hidden": jnp.ones((100, 600)), "out": jnp.ones(600)}
    return (
        lambda y, x: jnp.tanh(x @ y["hidden"]) @ y["out"],
        params,
        jnp.ones((900, 100)),
    )


def gather():
    return lambda y, index: y[index] - 1, jnp.zeros(300), jnp.arange(10**6) % 300


def lowered(solver, residuals, params, args):
    def solve(y, args):
        return optx.least_squares(residuals, solver, y, args, throw=False).value

    return jax.jit(solve).lower(params, args)


def allocated(*problem):
    found = lowered(*problem).compile().memory_analysis()
    return found.temp_size_in_bytes + found.output_size_in_bytes


@pytest.mark.parametrize(
    ("make", "budget"),
    [
        (wide, 2**28),
        (gather, 2**28),
        (lambda: poisson.problem(KEY, (256,) * 3)[:3], 2**31),
        (lambda: klein_gordon.problem(KEY, (128,) * 3, (32, 32, 32))[:3], 2**29),
    ],
    ids=["wide", "gather", "laplacian", "grid"],
)
@pytest.mark.slow(but="wide")
def test_a_step_keeps_to_the_budget_and_makes_use_of_it(make, budget):
    assert budget / 10 < allocated(cx.HFNGD(memory=budget), *make()) <= budget


def size_needed(policy, *problem):
    with pytest.raises(ValueError, match=r"needs [\d,]+ bytes") as refusal:
        lowered(cx.HFNGD(policy=policy, memory=1000), *problem)
    return int(re.findall(r"needs ([\d,]+)", str(refusal.value))[0].replace(",", ""))


@pytest.mark.parametrize(
    "policy", [None, cx.DiagonalPolicy()], ids=["sketch", "diagonal"]
)
@pytest.mark.slow(but="^sketch$")
def test_a_refusal_gives_the_size_that_is_enough(policy):
    needed = size_needed(policy, *wide())
    assert allocated(cx.HFNGD(policy=policy, memory=needed), *wide()) <= needed
    with pytest.raises(ValueError, match="needs"):
        lowered(cx.HFNGD(policy=policy, memory=needed - 1), *wide())


def rematerialised(y, x):
    return jax.checkpoint(
        lambda y: jnp.tanh(jnp.outer(x, x) * y[0]) @ jnp.sin(x * y[1])
    )(y)


def with_features(y, x):
    return (
        y[0] * jnp.linalg.norm(jnp.sort(jnp.sin(jnp.outer(x, x))) @ x[:, None], axis=1)
        - y[1]
    )


@pytest.mark.parametrize("residuals", [rematerialised, with_features])
@pytest.mark.slow
def test_values_that_the_linearisation_does_not_keep_are_counted(residuals):
    problem = residuals, jnp.ones(2), jnp.ones(2000)
    needed = size_needed(None, *problem)
    assert allocated(cx.HFNGD(memory=needed), *problem) <= needed


def test_making_a_solver_touches_no_device(monkeypatch):
    monkeypatch.delattr(jax, "local_devices")
    assert cx.HFNGD().memory is cx.SketchedPCG().memory is None
