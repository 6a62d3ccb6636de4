"""The report on a sketch that is not batched."""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest

import curvax as cx

X = np.linspace(-1, 1, 400)
Y = np.random.default_rng(0).normal(size=(3, 8))


def network(y, x):
    return jax.vmap(lambda x: jnp.tanh(x * y[0] + y[1]) @ y[2])(x)


def running(y, x):
    u = network(y, x)
    return jnp.cumsum(u) - x  # here


@jax.jit
def short_running(y, x):
    u = network(y, x)
    return u - x, u.mean(), jnp.cumsum(u[:100])  # here


def smoothed(y, x):
    def step(mean, u):
        return (mean + u) / 2, mean

    return jax.lax.scan(step, 0.0, network(y, x))[1]  # here


def solved_in_chunks(y, x):
    def chunk(x):
        return jnp.linalg.solve(np.eye(20) + 1, network(y, x))  # here

    return jax.lax.map(chunk, x.reshape(20, 20))


def branched(y, x):
    u = network(y, x)
    return jax.lax.cond(y[0, 0] > 0, jnp.sin, jnp.cos, u)  # here


def marked_line(fn):
    lines, first = inspect.getsourcelines(inspect.unwrap(fn))
    return next(first + i for i, x in enumerate(lines) if x.endswith("# here\n"))


@pytest.mark.parametrize(
    ("fn", "kind", "operation", "cure"),
    [
        (running, "plain", "cumsum", "quadrature"),
        (short_running, "partial", "cumsum", "quadrature"),
        (smoothed, "plain", "scan", "lax.map"),
        (solved_in_chunks, "plain", "linear solve", "inverse"),
        (branched, "plain", "cond", "jnp.where"),
    ],
)
def test_the_report_names_the_operation_its_line_and_a_cure(fn, kind, operation, cure):
    report = cx.explain_sketch(fn, Y, X)
    (cause,) = report.causes
    assert (report.kind, *cause[:3]) == (kind, operation, __file__, marked_line(fn))
    assert cure in cause.advice
    assert f"{__file__}:{cause.line}" in str(report) and "# here" in str(report)


def test_a_batched_or_dense_jacobian_is_reported_as_such():
    assert cx.explain_sketch(network, Y, X) == ("batched", ())

    def halved(y, _):
        return jax.lax.while_loop(lambda y: y[0, 0] ** 2 > 1, lambda y: y / 2, y)

    report = cx.explain_sketch(halved, Y)
    assert report.kind == "dense" and "lax.scan" in str(report)


def test_a_solve_warns_once_and_only_of_a_fallback(monkeypatch):
    monkeypatch.setattr("curvax._rows.report._told", set())

    def trace(fn, points):
        solver = cx.HFNGD(policy=cx.SketchPolicy(64))
        jax.eval_shape(lambda: optx.least_squares(fn, solver, Y, X[:points]).value)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trace(network, 400)
        trace(running, 400)
        trace(running, 300)
    told = [str(x.message) for x in caught if x.category is cx.SketchWarning]
    assert told == [str(cx.explain_sketch(running, Y, X))]


def test_bad_input_names_the_cause():
    with pytest.raises((TypeError, ValueError), match=r"fn\(y, args\)"):
        cx.explain_sketch(lambda y, _: jax.lax.complex(y, y), Y)
