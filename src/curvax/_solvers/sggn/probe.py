"""Telling whether a user's residual function is the shallow network's."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._checks import error_if
from ..._trees import dtype_of
from ..._workarounds import dot
from .network import ShallowReLU
from .residuals import shallow_residuals
from .samples import Samples

_MESSAGE = (
    "The residual function is not the shallow network's. `SgGN` works on "
    "`curvax.shallow_residuals` alone: put any weights in `curvax.Samples`, or use "
    "`curvax.HFNGD` for another residual function."
)


def check_residual_function(
    value: Array, fn: Callable, network: ShallowReLU, samples: Samples
) -> Array:
    """`value`, once `fn` has agreed with `shallow_residuals` on a probe network.

    optimistix wraps `fn`, so only its values can be seen. The start will not do as the
    probe: with zero coefficients, every activation function agrees.
    """
    dtype = dtype_of(network)
    weights = np.random.default_rng(0).uniform(0.5, 1.5, network.weights.shape)
    weights = jnp.asarray(weights, dtype)
    point, level = (
        x[len(x) // 2].astype(dtype) for x in (samples.points, samples.values)
    )
    # The planes pass through a sample, and the output does not drown in the values.
    size = 1 + jnp.abs(level)
    probe = ShallowReLU(weights, -dot(weights, point), size * weights[:, 0], size)
    probe = jax.tree.map(lambda new, x: new.astype(x.dtype), probe, network)
    found, expected = fn(probe, samples)[0], shallow_residuals(probe, samples)
    if not (eqx.is_array(found) and found.shape == expected.shape):
        raise ValueError(_MESSAGE)
    difference = found.astype(expected.dtype) - expected
    differs, largest = jnp.max(jnp.abs(jnp.stack([difference, expected])), axis=1)
    slack = float(jnp.finfo(dtype).eps) ** 0.5
    # Non-finite samples are another fault, which the solver reports as its result.
    wrong = jnp.isfinite(largest) & ~(differs <= slack * largest)
    return error_if(value, wrong, _MESSAGE)
