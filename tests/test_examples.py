"""The examples and the code in the manual run, and do what they say."""

import functools
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from matplotlib.image import imread
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import curvax as cx
from examples import (
    allen_cahn,
    command,
    gaussian_process,
    klein_gordon,
    kovasznay,
    laplace,
    levenberg_marquardt,
    own_loop,
    poisson,
    vorticity,
)
from examples.allen_cahn_reference import reference
from examples.networks import init_mlp
from examples.problem import relative_error

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    text = page.read_text(encoding="utf-8")
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.M))


@pytest.mark.parametrize("example", [levenberg_marquardt, own_loop])
@pytest.mark.slow(but="own_loop")
def test_the_operators_train_a_network_in_other_solvers(example):
    residuals, params, args, error = poisson.problem(KEY, hidden=(16,))
    assert error(example.train(residuals, params, args, steps=50)) < error(params) / 10


@pytest.mark.parametrize(
    ("example", "count"),
    [
        (kovasznay, 30_903),
        (klein_gordon, 149_376),
        (poisson, 1_056_769),
        (allen_cahn, 51_201),
        (vorticity, 101_500),
    ],
)
@pytest.mark.slow(but="poisson|kovasznay")
def test_a_problem_has_the_papers_size_and_a_picture(example, count, tmp_path):
    params = jax.eval_shape(lambda: example.problem(KEY, **example.PAPER).params)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count
    params = jax.jit(lambda: example.problem(KEY).params)()
    example.draw(params, tmp_path / "a.png")
    assert imread(tmp_path / "a.png").std() > 0.1


@pytest.mark.parametrize(
    "example", [kovasznay, klein_gordon, poisson, allen_cahn, vorticity]
)
def test_fresh_points_have_the_shapes_of_the_first(example):
    args = jax.eval_shape(lambda: example.problem(KEY, **example.PAPER).args)
    assert jax.eval_shape(example.redraw, args, KEY) == args


def test_klein_gordon_is_solved_by_its_exact_solution(monkeypatch):
    def cosine(rate, axis):
        value, slope = jnp.cos(rate * axis), -rate * jnp.sin(rate * axis)
        return value[:, None], slope[:, None], -(rate**2) * value[:, None]

    axes = klein_gordon.problem(KEY).args
    monkeypatch.setattr(klein_gordon, "features", cosine)
    for term in jax.jit(klein_gordon.residuals)([2.0, np.pi, np.pi], axes):
        assert_allclose(term, 0, atol=1e-13)


def test_the_exact_vorticity_is_the_curl_and_obeys_its_equation():
    point, reynolds = jnp.array([0.3, 0.7]), 80.0
    flow = jax.jacfwd(kovasznay.exact_velocity)(point, reynolds)
    assert_allclose(vorticity.exact(point, reynolds), flow[1, 0] - flow[0, 1])
    gradient = jax.grad(vorticity.exact)(point, reynolds)
    laplacian = jnp.trace(jax.hessian(vorticity.exact)(point, reynolds))
    transport = kovasznay.exact_velocity(point, reynolds) @ gradient
    assert_allclose(transport, laplacian / reynolds)


def test_the_allen_cahn_reference_has_converged_to_the_right_solution():
    t, _, u = reference()
    assert relative_error(u, reference(8192, 2000)[2]) < 1e-6

    x = np.linspace(-1, 1, 2048, endpoint=False)

    def by_differences(_, u):
        bend = (np.roll(u, 1) - 2 * u + np.roll(u, -1)) / (x[1] - x[0]) ** 2
        return 1e-4 * bend + 5 * u - 5 * u**3

    other = solve_ivp(
        by_differences, (0, 1), x**2 * np.cos(np.pi * x), t_eval=t, rtol=1e-7
    )
    assert relative_error(u, other.y.T[:, ::4]) < 1e-4


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_the_command_trains_a_network_on_a_grid(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["klein_gordon", "--checkpoint", "run.zip"])

    def reached(run):
        return run.history["metric"][-1] < 1.9e-5

    problem = functools.partial(klein_gordon.problem, points=(8, 48, 48))
    draw = klein_gordon.draw
    trained = command.main(
        "picture", problem, {}, draw, klein_gordon.redraw, callback=reached
    )
    assert problem(KEY).error(trained) < 1.9e-5
    assert "Relative L2 error" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"picture.png", "run.zip"}


@pytest.mark.slow
def test_the_laplace_approximation_is_the_dense_one():
    data, params = laplace.moons(KEY, 100), init_mlp(KEY, [2, 12, 12, 1])
    evidence, error, variance = laplace.laplace(params, data, data[0], KEY)
    flat, unravel = ravel_pytree(params)
    rows = np.asarray(jax.jacrev(lambda y: laplace.logits(unravel(y), data[0]))(flat))
    p = np.asarray(jax.nn.sigmoid(laplace.logits(params, data[0])))
    precision = rows.T * (p - p**2) @ rows + np.eye(len(flat))
    expected = -laplace.energy(params, data) - np.linalg.slogdet(precision)[1] / 2
    assert abs(evidence - expected) <= 4 * error + 1e-9
    assert_allclose(variance, np.diag(rows @ np.linalg.solve(precision, rows.T)), 0.4)


@pytest.mark.slow
def test_the_gaussian_process_has_the_dense_likelihood_and_gradient():
    points, values = data = gaussian_process.observations(KEY, 500)

    def dense(logs):
        length, height, noise = jnp.exp(logs)
        squares = jnp.sum((points[:, None] - points[None]) ** 2, axis=-1)
        matrix = height**2 * jnp.exp(-squares / 2 / length**2) + noise**2 * np.eye(500)
        fit = values @ jnp.linalg.solve(matrix, values)
        return (fit + jnp.linalg.slogdet(matrix)[1]) / 1000

    logs = jnp.log(jnp.array([0.2, 0.5, 0.3]))
    ours = jax.jit(jax.value_and_grad(gaussian_process.negative_log_likelihood))
    found, expected = ours(logs, data, KEY), jax.value_and_grad(dense)(logs)
    assert_allclose(np.append(*found), np.append(*expected), atol=0.02)


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
@pytest.mark.slow(but="README|training|optax|lemma|eigensolvers")
def test_the_code_of_a_page_passes_its_own_assertions(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert "assert" in code_of(page)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec(code_of(page), {"__name__": "manual"})


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"::: curvax\.(\w+)", (ROOT / "docs/api.md").read_text("utf-8"))
    assert sorted(listed) == [name for name in dir(cx) if not name.startswith("_")]
