"""Telling whether the loss lies in clusters too narrow for the search to look into."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._trees import binary_scale
from ..._workarounds import dot
from .frame import Frame
from .samples import Samples

# Clusters are looked for round this many points, drawn by loss and by weight.
_ANCHORS = 64
# A window on an axis is a cluster if it holds most of the distinct coordinates in one
# that is 16 times as wide, and so many that chance would hardly put them there.
_MOST, _FEWEST = 0.85, 5
# The windows, as multiples of the resolution. The last two are only for comparison.
_WINDOWS = 4.0 ** np.arange(-5, 3)
# The search did see into a cluster if it left less than this share of its variance.
_UNEXPLAINED = 1e-5
# Detail is immaterial if its mean square is less than this share of the loss.
_IMMATERIAL = 1e-2
# Numbers that differ by this many roundings are the same.
_ROUNDINGS = 4


def has_unresolved_detail(
    samples: Samples,
    residuals: Float[Array, " points"],
    frame: Frame,
    wanted: Bool[Array, ""],
) -> Bool[Array, ""]:
    """Whether some of the loss lies in a cluster that is narrower than the resolution.

    Noise counts too, since the search cannot tell it from detail there. `residuals` are
    in the units of the frame. It costs O(dimension · points · log points), or
    nothing if the answer is not `wanted`.
    """

    def search() -> Bool[Array, ""]:
        weights = samples.weights / frame.total_weight
        rounding = _ROUNDINGS * float(jnp.finfo(weights.dtype).eps) * samples.values
        fitted = jnp.abs(residuals) <= weights**0.5 * jnp.abs(
            rounding / frame.deviation
        )
        errors = jnp.where(fitted, 0, residuals)
        loss = jnp.sum(errors**2)
        running = jnp.cumsum(errors**2 / jnp.where(loss > 0, loss, 1) + weights)
        quantiles = (np.arange(_ANCHORS, dtype=weights.dtype) + 0.5) / _ANCHORS
        anchors = jnp.searchsorted(running, quantiles * running[-1])
        coordinates = jnp.where(weights[None] > 0, samples.points.T, jnp.inf)
        places = _places(coordinates, frame)

        def hides_detail(inside: Bool[Array, " points"]) -> Bool[Array, ""]:
            # In units of the cluster's own values, whose squares then cannot underflow.
            values = jnp.where(inside, samples.values, 0)
            unit = binary_scale(values)
            ratio = unit / frame.deviation
            total = jnp.sum(weights, where=inside)
            shares = jnp.where(inside, weights / total, 0)
            variance = _variance(values / unit, shares)
            left = jnp.sum((errors / ratio) ** 2, where=inside) / total
            eps = float(jnp.finfo(unit.dtype).eps)
            # A loss below eps is the rounding of larger values, and excuses nothing.
            material = jnp.minimum(left, variance) * ratio**2 > _IMMATERIAL * loss
            return (
                (variance > (_ROUNDINGS * eps) ** 2)
                & (left > _UNEXPLAINED * variance)
                & (material | (loss <= eps))
            )

        def look_round(anchor: Array) -> Bool[Array, " dimension"]:
            centres = coordinates[:, anchor]
            widths = jax.vmap(_half_width)(*places, centres, _resolution(frame))
            inside = jnp.abs(coordinates - centres[:, None]) < widths[:, None]
            return jax.vmap(hides_detail)(inside)

        return jnp.any(jax.lax.map(look_round, anchors))

    # Under `vmap` a `cond` would search at every step. A loop waits until one wants it.
    no = jnp.array(False)
    return jax.lax.while_loop(lambda s: s[0], lambda _: (no, search()), (wanted, no))[1]


def _resolution(frame: Frame) -> Float[Array, " dimension"]:
    """On each axis, the half-width below which the search cannot find detail.

    A Gram matrix squares a width, and so loses what is near √eps of the points' span.
    A plane must also be turned about a cluster, which was measured to fail from ∛eps.
    """
    eps = float(jnp.finfo(frame.radius.dtype).eps)
    turning = eps ** (1 / 3) if len(frame.radius) > 1 else 0
    return frame.radius * jnp.maximum(4 * eps**0.5 * frame.reach, turning)


def _places(
    coordinates: Float[Array, "dimension points"], frame: Frame
) -> tuple[Float[Array, "dimension points"], Float[Array, "dimension points"]]:
    """Each axis in order, and the number from 0 to 1 that a coordinate counts as.

    A repeat counts as nothing, and one within rounding of the last as a fraction. A
    small coordinate has the rounding of its point's size too, as r cos(π/2) does. That
    size is the lesser of what the user's units and the frame's make it.
    """
    own, radius = jnp.abs(coordinates), frame.radius[:, None]
    framed = radius * jnp.minimum(jnp.max(own / radius, axis=0)[None], 1)
    excess = jnp.maximum(jnp.minimum(framed, jnp.max(own, axis=0)[None]) - own, 0)
    grain = float(jnp.finfo(own.dtype).eps) * (own + 2 * _ROUNDINGS * excess)
    ordered, grain = jax.lax.sort((coordinates, grain), num_keys=1, is_stable=False)
    gaps = jnp.diff(ordered, axis=1, prepend=-np.inf)
    return ordered, jnp.where(gaps > 0, jnp.minimum(gaps / grain, 1), 0)


def _half_width(
    places: Float[Array, " points"],
    distinct: Float[Array, " points"],
    centre: Float[Array, ""],
    resolution: Float[Array, ""],
) -> Float[Array, ""]:
    """That of the widest cluster round `centre` below the resolution, or else zero."""
    windows = resolution * _WINDOWS.astype(places.dtype)
    near = jnp.abs(places - centre)[None] < windows[:, None]
    counts = jnp.sum(jnp.where(near, distinct[None], 0), axis=1)
    crowded = (counts[:-2] >= _FEWEST) & (counts[:-2] > _MOST * counts[2:])
    return jnp.max(jnp.where(crowded, windows[:-2], 0))


def _variance(values: Array, shares: Array) -> Float[Array, ""]:
    """About one of the values, so that equal ones have none however sums round."""
    offsets = values - values[jnp.argmax(shares)]
    return dot(shares, offsets**2) - dot(shares, offsets) ** 2
