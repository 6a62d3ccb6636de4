"""The hard problems are posed correctly, and their references have converged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp

import curvax as cx
from benchmarks import hard as benchmark
from benchmarks.race import PROBLEMS
from examples import kovasznay
from examples.allen_cahn_reference import reference as spectral_allen_cahn
from examples.hard import PDES, cavity, tailored
from examples.hard.__main__ import main
from examples.hard.posing import ClosedForm, d
from examples.hard.references import cole_hopf, spectral_kdv
from examples.problem import relative_error
from examples.spectral import etdrk4

KEY = jax.random.key(0)
PLAIN = [name for name in PDES if not name.endswith("tailored")]
NU, DELTA = 0.01 / np.pi, 0.022
# Travelling waves solve the equations that have no closed form, though not their data.
WAVES = {
    "burgers": lambda t, x: 0.3 - 2 * NU * 20 * jnp.tanh(20 * (x - 0.3 * t)),
    "allen-cahn": lambda t, x: (1 - jnp.tanh(x * 6250**0.5 - 3.75 * t)) / 2,
    "kdv": lambda t, x: 3 / jnp.cosh((x - t) / (2 * DELTA)) ** 2,
}
REFERENCES = {
    "burgers": (cole_hopf, (250,), 1e-14),
    "allen-cahn": (spectral_allen_cahn, (8192, 2000), 1e-10),
    "kdv": (spectral_kdv, (1024, 10_000), 1e-8),
}


def mismatches(name, *fields):
    pde = PDES[name]
    return jax.jit(lambda: pde.mismatches(fields, pde.sample(KEY, 500)))()


@pytest.mark.parametrize(
    ("name", "x64"),
    [*((name, True) for name in PDES), *((name, False) for name in PLAIN)],
)
def test_a_problem_keeps_its_precision_and_shapes_and_has_a_batched_sketch(name, x64):
    def pose():
        residuals, params, args, error = PDES[name].problem(KEY, (8, 7), 100)
        assert [bias.size for _, bias in params[:-1]] == [8, 7]
        assert args[0][0].shape == (100, 2)
        operator = cx.GaussNewtonLinearOperator(residuals, params, args)
        assert cx.row_sketch(operator.jacobian, 16, key=KEY).kind == "batched"
        return args, PDES[name].sample(KEY, 100), residuals(params, args), error(params)

    with jax.enable_x64(x64):
        args, fresh, *_ = everything = jax.eval_shape(pose)
    assert fresh == args
    dtypes = {leaf.dtype.name for leaf in jax.tree.leaves(everything)}
    assert dtypes == {"float64" if x64 else "float32"}
    assert PROBLEMS[f"hard-{name}"] == PDES[name].problem


def test_the_diffused_kink_obeys_the_heat_equation_near_the_ends():
    def kink(t, x):
        return tailored.even_with_a_kink(2 * t - 1, x)[2]

    point = 0.5, 0.995
    rate, bend = jax.jit(d(kink, 0))(*point), jax.jit(d(kink, 1, 1))(*point)
    assert_allclose(rate, 1e-4 * bend, rtol=1e-3)


def test_fresh_points_fill_the_box_and_the_others_lie_on_its_sides():
    first, second = (PDES["burgers"].sample(key) for key in jax.random.split(KEY))
    inside, initial, ends = (np.asarray(points) for points, _ in first)
    assert (len(inside), len(initial), len(ends)) == (10_000, 256, 400)
    assert not np.any(inside == second[0][0])
    assert_allclose([inside.min(0), inside.max(0)], [[0, -1], [1, 1]], atol=2e-3)
    assert_array_equal(initial[:, 0], 0)
    assert_array_equal(ends[:, 1], np.repeat([-1, 1], 200))


@pytest.mark.parametrize(
    "name", [name for name, pde in PDES.items() if isinstance(pde.judge, ClosedForm)]
)
def test_a_closed_form_satisfies_every_term(name):
    box, _, judge, *_ = PDES[name]
    assert_allclose(np.concatenate(mismatches(name, judge.solution)), 0, atol=1e-12)
    error = jax.jit(lambda: judge.error(box)(lambda a, b: 1.5 * judge.solution(a, b)))
    assert_allclose(error(), 0.5)


@pytest.mark.parametrize("name", WAVES)
def test_a_travelling_wave_satisfies_the_equation(name):
    assert_allclose(mismatches(name, WAVES[name])[0], 0, atol=1e-12)


def test_periodic_ends_match_each_derivative_below_the_order():
    for name, order in {"allen-cahn": 2, "kdv": 3}.items():
        _, _, *jumps = mismatches(name, lambda t, x: jnp.exp(2 * x))
        expected = 2 * np.sinh(2) * 2.0 ** np.arange(order)
        assert_allclose(np.linalg.norm(jumps, axis=1), expected)


@pytest.mark.parametrize("name", REFERENCES)
def test_a_reference_has_converged_and_starts_from_the_initial_value(name):
    solve, finer, tolerance = REFERENCES[name]
    assert PDES[name].judge.solution is solve
    _, x, u = solve()
    assert relative_error(u, solve(*finer)[2]) < tolerance
    assert_allclose(u[0], PDES[name].terms[1].given(0.0, x), atol=1e-14)


def test_cole_hopf_and_etdrk4_agree_on_burgers():
    *_, u = etdrk4(
        lambda ik: NU * ik**2,
        lambda ik, u: -ik / 2 * np.fft.rfft(u * u),
        lambda x: -np.sin(np.pi * x),
        modes=2048,
        steps=5000,
    )
    assert relative_error(u, cole_hopf()[2]) < 1e-9


def test_the_kdv_reference_agrees_with_another_integrator():
    t, x, u = spectral_kdv()
    ik = 1j * np.pi * np.arange(129)

    def rate(_, u):
        flux = np.fft.rfft(u * u / 2) + DELTA**2 * ik**2 * np.fft.rfft(u)
        return -np.fft.irfft(ik * flux)

    start = np.cos(np.pi * x[::2])
    other = solve_ivp(rate, (0, 1), start, "DOP853", t, rtol=1e-10, atol=1e-10)
    assert relative_error(u[:, ::2], other.y.T) < 1e-8


def test_kovasznay_flow_satisfies_the_equations_of_the_cavity():
    def component(i):
        return lambda x, y: kovasznay.exact_velocity((x, y), 1000.0)[i]

    def pressure(x, y):
        return -jnp.exp(2 * kovasznay.decay(1000.0) * x) / 2

    inside, _ = mismatches("cavity", component(0), component(1), pressure)
    assert_allclose(inside, 0, atol=1e-13)


def test_only_the_lid_of_the_cavity_moves():
    _, (points, given) = jax.device_get(PDES["cavity"].sample(KEY))
    assert_array_equal(given[points[:, 1] == 1], [[1, 0]] * 200)
    assert_array_equal(given[points[:, 1] < 1], np.zeros((600, 2)))


def test_the_error_of_the_cavity_is_that_of_its_worst_extreme():
    def u(x, y):
        return -0.38857 * 2 * x * jnp.sin(jnp.pi * y)

    def v(x, y):
        wave = 2 * y * jnp.sin(2 * jnp.pi * x)
        return wave * jnp.where(x < 0.5, 1.01 * 0.37694, 0.97 * 0.52708)

    assert_allclose(cavity.ExtremeVelocities().error(None)(u, v, None), 0.03)


@pytest.mark.parametrize("name", ["burgers", "cavity"])
def test_a_problem_has_a_picture(name, tmp_path):
    params = jax.jit(lambda: PDES[name].problem(KEY, (4,), 10).params)()
    PDES[name].draw(params, tmp_path / "a.png")
    assert imread(tmp_path / "a.png").std() > 0.1


@pytest.mark.slow
def test_the_command_trains_on_fresh_points_and_draws(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    arguments = ["easy-poisson", "--hidden", "10", "--points", "100", "--fresh", "10"]
    trained = main(arguments, max_steps=25, progress=False)
    assert PDES["easy-poisson"].problem(KEY).error(trained) < 0.1
    assert "Relative L2 error" in capsys.readouterr().out
    assert (tmp_path / "easy-poisson.png").exists()


def test_the_benchmark_tabulates_its_races(monkeypatch, tmp_path):
    def race(problem, solver, seed, seconds, goal, resume):
        assert (problem, seconds, goal) == ("hard-kdv", 9, 0)
        curve = [(0, 1, 0), (2 + seed, 5e-4, 0), (7, 1e-6, 0)]
        return {"curve": curve, "failure": None}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(benchmark, "race", race)
    benchmark.main(["--problems", "kdv", "--seconds", "9"])
    row = "| kdv | HFNGD | 0.001 | 3.0 (2.0 to 4.0) | 1.0e-06 | 7.0 |"
    assert row in (tmp_path / "results/hard.md").read_text("utf-8")
