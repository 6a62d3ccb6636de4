"""Coordinates in which the solver sees neither the user's units nor their offsets."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._workarounds import dot, one_at_a_time
from .network import ShallowReLU
from .samples import Samples, homogeneous

# A cloud is turned to its principal axes if the least is shorter than the greatest by
# this factor. Others keep the user's axes, along which planes often lie.
_THIN = 16
# An axis that is no longer than this many roundings of a point is not stretched.
_ROUNDINGS = 16
# A point is far if it lies this many widths beyond the bulk, which is what remains of a
# sample of the points when this share is cut from each end of an axis.
_FAR, _TAIL, _SAMPLE = 16, 0.025, 1024


class Frame(NamedTuple):
    """Here the points that have weight fill [−1, 1] on each axis and are thin in no
    direction, the values have mean 0 and variance 1, and the weights add up to 1.

    In two or more dimensions, a few far points are left outside that box.
    """

    centre: Float[Array, " dimension"]
    radius: Float[Array, " dimension"]
    # The map from (1, (x − centre) / radius) to the frame's (1, x), and its inverse.
    whiten: Float[Array, "dimension+1 dimension+1"]
    colour: Float[Array, "dimension+1 dimension+1"]
    reach: Float[Array, ""]  # How many times the box the points span.
    mean: Float[Array, ""]
    deviation: Float[Array, ""]
    total_weight: Float[Array, ""]

    @staticmethod
    def around(samples: Samples) -> "Frame":
        table = jnp.concatenate([samples.points.T, samples.values[None]])
        counts = (samples.weights > 0)[None]
        # On a line the knots are placed directly, so its box must hold every point.
        near = counts if len(table) == 2 else _near(table[:-1], counts)
        boxes = jnp.concatenate([jnp.broadcast_to(near, table[:-1].shape), counts])
        infinity = np.array(np.inf, table.dtype)
        low, high = jax.lax.reduce(
            (jnp.where(boxes, table, infinity), jnp.where(boxes, table, -infinity)),
            (infinity, -infinity),
            lambda a, b: (jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1])),
            (1,),
        )
        half = high / 2 - low / 2
        centre = low + half
        radius = jnp.where(half > 0, half, jnp.where(low == 0, 1, jnp.abs(low)))
        # Scaled by their range first, the values' squares cannot overflow.
        scaled = jnp.where(counts[0], (samples.values - centre[-1]) / radius[-1], 0)
        powers = jnp.stack([jnp.ones_like(scaled), scaled, scaled**2])
        total, first, second = dot(powers, samples.weights)
        mean = first / total
        variance = jnp.maximum(second / total - mean**2, jnp.finfo(mean.dtype).eps)
        deviation = radius[-1] * jnp.where(half[-1] > 0, jnp.sqrt(variance), 1)
        mean = centre[-1] + radius[-1] * mean
        centre, radius = centre[:-1], radius[:-1]
        boxed = (samples.points.T - centre[:, None]) / radius[:, None]
        grain = jnp.max(jnp.where(half[:-1] > 0, 1 + jnp.abs(centre) / radius, 1))
        whiten, colour = _whitening(boxed, near, grain * jnp.finfo(grain.dtype).eps)
        framed = jnp.abs(dot(whiten, homogeneous(boxed)))
        reach = jnp.max(jnp.where(counts, framed, 1))
        return Frame(centre, radius, whiten, colour, reach, mean, deviation, total)

    @property
    def residual_unit(self) -> Float[Array, ""]:
        """The size, in the user's units, of a residual that is one here."""
        return self.deviation * jnp.sqrt(self.total_weight)

    def points(
        self, points: Float[Array, "n dimension"]
    ) -> Float[Array, "dimension n"]:
        boxed = (points.T - self.centre[:, None]) / self.radius[:, None]
        return dot(self.whiten[1:], homogeneous(boxed))

    def samples(self, samples: Samples) -> tuple[Array, Array, Array]:
        """The points as columns, the values, and the weights."""
        counts = samples.weights > 0
        return (
            jnp.where(counts[None], self.points(samples.points), 0),
            jnp.where(counts, (samples.values - self.mean) / self.deviation, 0),
            samples.weights / self.total_weight,
        )

    def enter(self, network: ShallowReLU) -> tuple[Array, Array, Array]:
        """The planes as rows (b, w) of length one, their coefficients, the constant."""
        largest = jnp.max(self.radius)
        biases = (network.biases + dot(network.weights, self.centre)) / largest
        weights = network.weights * (self.radius / largest)[None]
        planes = jnp.concatenate([biases[:, None], weights], axis=1)
        planes, lengths = unit_rows(dot(planes, self.colour))
        coefficients = network.coefficients * largest * lengths / self.deviation
        return planes, coefficients, (network.constant - self.mean) / self.deviation

    def leave(self, planes: Array, coefficients: Array, constant: Array) -> ShallowReLU:
        """The network in the user's coordinates, with ‖wᵢ‖ = 1."""
        planes, least = dot(planes, self.whiten), jnp.min(self.radius)
        weights, lengths = unit_rows(planes[:, 1:] * (least / self.radius)[None])
        # A neuron with w = 0 is a constant. It gets a plane, and no say.
        flat = lengths == 0
        constant += dot(jnp.where(flat, coefficients, 0), jnp.maximum(planes[:, 0], 0))
        biases = jnp.where(flat, 0, planes[:, 0] / lengths) * least
        return ShallowReLU(
            weights,
            biases - dot(weights, self.centre),
            coefficients * lengths * (self.deviation / least),
            constant * self.deviation + self.mean,
        )


def _near(
    points: Float[Array, "dimension n"], counts: Bool[Array, "1 n"]
) -> Bool[Array, "1 n"]:
    """The points that count and are not far. In their box the bulk is not a speck."""
    count = points.shape[1]
    chosen = np.random.default_rng(0).choice(count, min(count, _SAMPLE), replace=False)
    ordered = jnp.sort(jnp.where(counts, points, jnp.inf)[:, chosen], axis=1)
    last = jnp.sum(counts[:, chosen], dtype=jnp.int32) - 1
    cut = last // round(1 / _TAIL) + 1
    low, high = ordered[:, cut, None], ordered[:, last - cut, None]
    margin = _FAR * (high - low)
    far = (margin > 0) & ((points < low - margin) | (points > high + margin))
    near = counts & ~jnp.any(far, axis=0, keepdims=True)
    # With many axes or few points, most of the points might be far on some axis.
    return jnp.where(4 * jnp.sum(near) >= 3 * jnp.sum(counts), near, counts)


@one_at_a_time
def _whitening(
    points: Float[Array, "dimension n"],
    counts: Bool[Array, "1 n"],
    rounding: Float[Array, ""],
) -> tuple[Array, Array]:
    """The map of (1, x) that makes a thin cloud fill its box, and the inverse.

    A Gram matrix squares the cloud's aspect ratio, and so would lose its thin axes.
    """
    dimension, count = points.shape
    identity = jnp.eye(dimension + 1, dtype=points.dtype)
    if dimension == 1:
        return identity, identity
    counts &= jnp.isfinite(points)
    points = jnp.where(counts, points, 0)
    mean = jnp.mean(points, axis=1, where=counts, keepdims=True)
    spread = jnp.where(counts, points - mean, 0)

    def stretched() -> tuple[Array, Array]:
        padded = jnp.pad(spread, ((0, 0), (0, max(dimension - count, 0))))
        axes = jnp.linalg.svd(padded.T, full_matrices=False)[2]
        turned = dot(axes, spread)
        low, high = jnp.min(turned, axis=1), jnp.max(turned, axis=1)
        half = (high - low) / 2
        middle = dot(axes, mean[:, 0]) + low + half
        half = jnp.where(half > _ROUNDINGS * rounding, half, 1)
        whiten = jnp.column_stack([-middle, axes]) / half[:, None]
        colour = jnp.column_stack([dot(middle, axes), axes.T * half[None]])
        return identity.at[1:].set(whiten), identity.at[1:].set(colour)

    # The Gram matrix does tell whether the cloud is thin, and is far cheaper.
    squares = jnp.linalg.eigvalsh(dot(spread, spread.T))
    thin = _THIN**2 * squares[0] < squares[-1]
    return jax.lax.cond(thin, stretched, lambda: (identity, identity))


def unit_rows(rows: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Array]:
    """The rows at length one, and their lengths. A zero row becomes (−1, 0, …, 0)."""
    lengths = jnp.sqrt(jnp.sum(rows**2, axis=1))
    first = -np.eye(1, rows.shape[1], dtype=rows.dtype)
    return jnp.where(lengths[:, None] == 0, first, rows / lengths[:, None]), lengths
