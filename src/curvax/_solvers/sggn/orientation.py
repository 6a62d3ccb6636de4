"""Absorbing a free linear term, by relu(z) = relu(−z) + z."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ..._workarounds import dot
from .geometry import AbstractGeometry, Fit, Model

# Every combination of flips is tried, among this many neurons at a time.
_FLIPS = 10


def orient(
    geometry: AbstractGeometry, fit: Fit, neurons: int, step: Int[Array, ""]
) -> Model:
    """Turn neurons round to cancel the linear term, or give one of them up to it."""
    planes, coefficients, affine, active = fit.model
    count = min(neurons, _FLIPS)
    combinations = (np.arange(2**count)[:, None] >> np.arange(count)) % 2
    combinations = jnp.asarray(combinations, planes.dtype)
    slots = np.arange(len(planes), dtype=np.int32)
    turn = (slots + 7 * step) % neurons
    eligible = (turn[None] == slots[:count, None]) & active[None]
    terms = coefficients[:, None] * planes
    eligible = jnp.asarray(eligible, planes.dtype)
    rests = affine[None] + dot(combinations, dot(eligible, terms))
    costs = dot(rests[:, 1:] ** 2, fit.stiffness)
    best = jnp.argmin(costs)
    flips, rest = dot(combinations[best], eligible), rests[best]
    planes = planes * (1 - 2 * flips[:, None])

    victim = jnp.argmin(fit.worth)
    replaced = (jnp.arange(len(planes)) == victim) & (fit.worth[victim] < costs[best])
    plane, coefficient = geometry.linear_neuron(rest[1:])
    constant = rest[0] - jnp.where(jnp.any(replaced), coefficient * plane[0], 0)
    return Model(
        jnp.where(replaced[:, None], plane[None], planes),
        jnp.where(replaced, coefficient, coefficients),
        jnp.pad(constant[None], (0, len(rest) - 1)),
        active,
    )
