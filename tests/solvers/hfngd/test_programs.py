"""Residuals that are programs: loops, branches and ODE solves, with the defaults.

Three unknowns make a curve fit, 40 a dense network and 400 one for the sketch.
"""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from numpy.testing import assert_allclose

import curvax as cx


def scanned(y):
    """Every row depends on all the rows before it."""
    return jax.lax.scan(lambda c, x: (jnp.tanh(c) / 2 + x,) * 2, 0.0, y)[1]


def branched(y):
    return jax.lax.cond(y[0] > 1.2, lambda: y**2 / 1.2, lambda: y)


def looped(y):
    """Heron's square root. It has no reverse mode."""
    return jax.lax.while_loop(
        lambda x: jnp.max(jnp.abs(x**2 - y)) > 1e-14, lambda x: (x + y / x) / 2, 2 * y
    )


def integrated(adjoint):
    def decayed(rates):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, u, rates: -rates * u),
            diffrax.Heun(),
            0,
            1,
            0.25,
            jnp.ones_like(rates),
            rates,
            adjoint=adjoint,
            max_steps=8,
        ).ys

    return decayed


def recovers(model, size):
    truth = np.linspace(1.5, 0.8, size)
    data = jax.jit(model)(truth)
    fit = optx.least_squares(
        lambda y, _: model(y) - data, cx.HFNGD(), np.ones(size, int)
    )
    assert_allclose(fit.value, truth, rtol=1e-6)
    return fit


@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.parametrize("model", [scanned, branched, looped])
@pytest.mark.slow(but="looped-3$")
def test_control_flow_from_an_integer_start(model, size):
    recovers(model, size)


def test_a_large_residual_with_no_reverse_mode_gets_the_dense_policy():
    assert recovers(looped, 400).stats["sketch"] == cx.SKETCH.dense


@pytest.mark.parametrize("size", [3, 400])
@pytest.mark.parametrize(
    "adjoint",
    [diffrax.RecursiveCheckpointAdjoint(), diffrax.ForwardMode()],
    ids=["reverse", "forward"],
)
@pytest.mark.slow(but="reverse-3$")
def test_an_ode_solve(adjoint, size):
    with jax.numpy_dtype_promotion("standard"):
        recovers(integrated(adjoint), size)


@pytest.mark.slow
def test_an_adaptive_ode_fit_with_the_option_that_other_solvers_need():
    times = np.linspace(0, 3, 20)

    def residual(p, _):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, u, _: p[0] * u * (1 - u / p[1])),
            diffrax.Bosh3(),
            0,
            3,
            0.1,
            0.1,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(1e-6, 1e-6),
        )
        return solution.ys - 3 / (1 + 29 * np.exp(-2 * times))

    with jax.numpy_dtype_promotion("standard"):
        fit = optx.least_squares(residual, cx.HFNGD(), (1, 1.0), options={"jac": "bwd"})
    assert_allclose(fit.value, [2, 3], rtol=1e-4)
