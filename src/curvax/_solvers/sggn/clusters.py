"""Telling whether the loss lies in clusters too narrow for the search to look into."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._trees import binary_scale
from ..._workarounds import dot
from .draws import pick
from .frame import Frame
from .samples import Samples

# Clusters are looked for round this many points, drawn by loss and by weight, where
# two of them lie close together.
_ANCHORS = 128
# A window on an axis is a cluster if it holds most of the distinct coordinates in one
# that is 16 times as wide, and so many that chance would hardly put them there.
_MOST, _FEWEST = 0.85, 5
# The windows, as multiples of the resolution. The last two are only for comparison.
_WINDOWS = 4.0 ** np.arange(-5, 3)
# The search did see into a cluster if it left less than this share of its variance.
_UNEXPLAINED = 1e-6
# Detail is immaterial if its mean square is less than this share of the loss, unless
# its cluster is the bulk of the samples, with this share of their weight.
_IMMATERIAL, _BULK = 1e-2, 0.9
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
    in the units of the frame. It costs at most O(dimension · points · log points), and
    nothing if the answer is not `wanted`.
    """
    eps = float(jnp.finfo(residuals.dtype).eps)

    def search() -> Bool[Array, ""]:
        weights = samples.weights / frame.total_weight
        rounding = _ROUNDINGS * eps * jnp.abs(samples.values) / frame.deviation
        errors = jnp.where(jnp.abs(residuals) > weights**0.5 * rounding, residuals, 0)
        loss, resolution = jnp.sum(errors**2), _resolution(frame)
        shares = errors**2 / jnp.where(loss > 0, loss, 1) + weights
        coordinates = jnp.where(weights[None] > 0, samples.points.T, jnp.inf)
        anchors = coordinates[:, pick(shares, jnp.int32(0), _ANCHORS)]
        apart = jnp.abs(anchors[:, None] - anchors[:, :, None])
        suspects = jnp.any((apart > 0) & (apart < 2 * resolution[:, None, None]), 2)

        def hides_detail(inside: Bool[Array, " points"]) -> Bool[Array, ""]:
            # In units of the cluster's own values, whose squares then cannot underflow.
            values = jnp.where(inside, samples.values, 0)
            unit, total = binary_scale(values), jnp.sum(weights, where=inside)
            variance = _variance(values / unit, jnp.where(inside, weights / total, 0))
            ratio = unit / frame.deviation
            left = jnp.sum(jnp.where(inside, errors / ratio, 0) ** 2) / total
            material = jnp.minimum(left, variance) * ratio**2 > _IMMATERIAL * loss
            # A loss below eps is not for lack of neurons, so it counts wherever it is.
            return (variance > (_ROUNDINGS * eps) ** 2) & jnp.where(
                loss <= eps,
                loss / ratio / ratio > _UNEXPLAINED * variance,
                (material | (total > _BULK)) & (left > _UNEXPLAINED * variance),
            )

        def look_closer() -> Bool[Array, ""]:
            places, distinct = _places(coordinates, frame)

            def look_at_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
                suspects, _ = carry
                axis, anchor = jnp.divmod(jnp.argmax(suspects), _ANCHORS)
                centre = anchors[axis, anchor]
                width = _half_width(
                    places[axis], distinct[axis], centre, resolution[axis]
                )
                inside = jnp.abs(coordinates[axis] - centre) < width
                found = _only_if(width > 0, lambda: hides_detail(inside))
                return suspects.at[axis, anchor].set(False), found

            return jax.lax.while_loop(
                lambda carry: jnp.any(carry[0]) & ~carry[1],
                look_at_next,
                (suspects, jnp.array(False)),
            )[1]

        return _only_if(jnp.any(suspects), look_closer)

    return _only_if(wanted, search)


def _only_if(condition: Bool[Array, ""], test: Callable[[], Array]) -> Bool[Array, ""]:
    """`condition and test()`. Under `vmap` a `cond` would always run the test."""
    no = jnp.array(False)
    return jax.lax.while_loop(lambda s: s[0], lambda _: (no, test()), (condition, no))[
        1
    ]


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
