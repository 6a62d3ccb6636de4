"""The ranks of the default policy, and the digits that they bring."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from numpy.testing import assert_allclose

import curvax as cx
from curvax._operators.sketch import plan_of
from curvax._solvers.hfngd.policies.ladder import Ladder, Rung, tallest_ladder
from examples.hard import PDES


def network(y, x):
    return jnp.tanh(x @ y.reshape(100, -1)).sum(1)


def ladder_for(unknowns, entries):
    found = []

    def plan(y, x):
        operator = cx.GaussNewtonLinearOperator(network, y, x)
        found.append(tallest_ladder(plan_of(operator.jacobian), 2048, entries, 1))

    shapes = (unknowns,), (3000, 100)
    jax.eval_shape(plan, *(jax.ShapeDtypeStruct(x, float) for x in shapes))
    return found[0]


@pytest.mark.parametrize(
    ("entries", "widest", "refined"),
    [(10**9, 2048, True), (2e8, 1024, True), (8e7, 1024, False), (3e7, 512, False)],
)
def test_less_memory_gives_up_the_top_rank_then_refinement(entries, widest, refined):
    ladder = ladder_for(20_000, int(entries))
    assert ladder.entries <= entries and ladder.rungs[0].rank < 512
    assert widest <= ladder.rungs[-1].rank < 2 * widest
    assert ladder.rungs[-1].refined == refined


def test_a_rank_that_could_never_fill_up_is_left_out():
    assert ladder_for(700, 10**10).rungs == ((256, False), (512, False), (1024, True))


def test_a_wider_rung_is_never_less_refined_and_the_top_stays():
    rungs = Rung(8, False), Rung(16, False), Rung(16, True), Rung(32, True)
    assert Ladder(rungs, 0).wider() == [1, 3, 3, 3]
    assert Ladder(rungs, 0).finer() == [2, 2, 2, 3]


def linear(y, problem):
    return problem[0] @ y - problem[1]


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(("decades", "steps"), [(2, 20), (6, 20), (8, 256), (12, 256)])
def test_the_default_solves_an_ill_conditioned_linear_fit(decades, steps):
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=(1200, 300)), full_matrices=False)
    matrix, noise = left * np.logspace(0, -decades, 300) @ right, rng.normal(size=1200)
    data = matrix @ rng.normal(size=300) + 0.01 * noise / np.linalg.norm(noise)
    fit = optx.least_squares(linear, cx.HFNGD(), np.zeros(300), (matrix, data))
    assert fit.stats["sketch"] == cx.SKETCH.batched and fit.stats["num_steps"] <= steps
    least = np.sum((data - left @ (data @ left)) ** 2) / 2
    assert_allclose(fit.stats["loss"], least, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_train_widens_the_sketch_of_a_network_that_outgrows_it():
    pde = PDES["burgers-tailored"]
    residuals, params, args, error = pde.problem(jax.random.key(0))
    run = cx.train(
        residuals,
        cx.HFNGD(),
        params,
        args,
        resample=jax.jit(pde.sample),
        callback=lambda run: run.history["rank"][-2:] == [2048, 2048],
        progress=False,
    )
    assert sorted(set(run.history["rank"])) == [256, 512, 1024, 2048]
    assert error(run.value) < 1e-5
