"""Opened closures are one to `jit` just if they compute the same."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from curvax._closures import opened

Y = np.array([1.0, 2.0])


def plain(data):
    return lambda y: {"r": data * y}


def number(data):
    return lambda y: {"r": float(data[0]) * y}


def jitted(data):
    return jax.jit(plain(data))


def only_in_the_derivative(data):
    fn = jax.custom_jvp(lambda y: {"r": y})
    fn.defjvp(lambda y, t: (fn(*y), {"r": data * t[0]}))
    return fn


def called_back(data):
    return lambda y: {"r": jax.pure_callback(lambda: data, data) * y}


@pytest.mark.parametrize(
    "closure", [plain, number, jitted, only_in_the_derivative, called_back]
)
def test_a_closure_never_gets_the_data_of_another(closure):
    slopes = eqx.filter_jit(lambda fn: jax.jvp(fn, (Y,), (jnp.ones(2),))[1]["r"])
    for data in np.full(2, 3.0), np.full(2, 3 + 1e-15):
        assert_allclose(slopes(opened(closure(data), Y)), data, rtol=0, atol=0)


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_closures_over_other_arrays_differ_only_in_their_leaves(array):
    first, second = (opened(plain(array([x, x])), Y) for x in (3.0, 4.0))
    assert eqx.tree_equal(*(eqx.filter(x, eqx.is_array, True) for x in (first, second)))
