"""A request that cannot fit is refused before any work, with the size it needs."""

import re

import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
import pytest

import curvax as cx

KEY = jax.random.key(0)
MILLION = 10**6


def gauss_newton():
    return cx.GaussNewtonLinearOperator(lambda y, _: jnp.sin(y), jnp.ones(MILLION))


def identity(n=MILLION):
    return lx.IdentityLinearOperator(jax.ShapeDtypeStruct((n,), jnp.float64))


def gram(rank):
    return cx.GramLinearOperator(jnp.ones((rank, MILLION)))


def shallow(dimension=2):
    network = cx.ShallowReLU.uniform([0] * dimension, [1] * dimension, MILLION)
    return network, cx.Samples(jnp.ones((9, dimension)), jnp.ones(9))


def fit(solver, dimension):
    return optx.least_squares(cx.shallow_residuals, solver, *shallow(dimension))


# Each needs an array of 1e12 numbers at least.
REQUESTS = {
    "as_matrix": lambda: gauss_newton().as_matrix(),
    "materialise": lambda: lx.materialise(gauss_newton()),
    "a dense solver": lambda: lx.Cholesky().init(gauss_newton(), {}),
    "the Jacobian": lambda: gauss_newton().jacobian.as_matrix(),
    "low rank": lambda: gram(2).as_matrix(),
    "inverse": lambda: cx.WoodburyLinearOperator(gram(MILLION), 1.0).inverse(),
    "row_sketch": lambda: cx.row_sketch(identity(), MILLION, key=KEY),
    "Lanczos": lambda: cx.Lanczos()(identity(10**9), 1000, key=KEY),
    "basis_size": lambda: cx.Lanczos(basis_size=MILLION)(identity(), 1, key=KEY),
    "OrthogonalIteration": lambda: cx.OrthogonalIteration()(
        identity(10**9), 1000, key=KEY
    ),
    "steps": lambda: cx.estimate_trace(identity(), key=KEY, num_steps=MILLION),
    "trace": lambda: cx.estimate_trace(identity(9), key=KEY, num_probes=10**12),
    "diagonal": lambda: cx.estimate_diagonal(identity(), key=KEY, num_probes=MILLION),
    "logdet": lambda: cx.estimate_logdet(identity(99), key=KEY, num_probes=10**11),
    "dampings": lambda: cx.estimate_effective_dimension(
        identity(99), jnp.ones(10**9), key=KEY
    ),
    "density": lambda: cx.estimate_density(identity(99), jnp.ones(10**9), key=KEY),
    "network": lambda: cx.ShallowReLU.uniform(0, 1, 10**12),
    "mass": lambda: cx.MassLinearOperator(*shallow()).as_matrix(),
    "layer": lambda: cx.LayerGaussNewtonLinearOperator(*shallow()).as_matrix(),
    "SgGN": lambda: fit(cx.SgGN(), 2),
    "slides": lambda: fit(cx.SgGN.slides(), 1),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_it_is_refused_from_the_shapes_alone(name):
    with pytest.raises(ValueError, match="and the limit is") as refusal:
        jax.eval_shape(REQUESTS[name])
    (needed,) = re.findall(r"needs ([\d,]+) bytes", str(refusal.value))
    assert 8e12 <= int(needed.replace(",", "")) < 1e15
