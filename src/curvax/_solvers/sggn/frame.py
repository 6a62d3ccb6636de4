"""Coordinates in which the solver sees neither the user's units nor their offsets."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .network import ShallowReLU
from .samples import Samples


class Frame(NamedTuple):
    """Here the points that have weight fill [−1, 1] on each axis, the values have mean
    0 and variance 1, and the weights add up to 1."""

    centre: Float[Array, " dimension"]
    radius: Float[Array, " dimension"]
    mean: Float[Array, ""]
    deviation: Float[Array, ""]
    total_weight: Float[Array, ""]

    @staticmethod
    def around(samples: Samples) -> "Frame":
        table = jnp.concatenate([samples.points.T, samples.values[None]])
        counts = (samples.weights > 0)[None]
        infinity = np.array(np.inf, table.dtype)
        low, high = jax.lax.reduce(
            (jnp.where(counts, table, infinity), jnp.where(counts, table, -infinity)),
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
        total, first, second = powers @ samples.weights
        mean = first / total
        variance = jnp.maximum(second / total - mean**2, jnp.finfo(mean.dtype).eps)
        deviation = radius[-1] * jnp.where(half[-1] > 0, jnp.sqrt(variance), 1)
        return Frame(
            centre[:-1], radius[:-1], centre[-1] + radius[-1] * mean, deviation, total
        )

    @property
    def residual_unit(self) -> Float[Array, ""]:
        """The size, in the user's units, of a residual that is one here."""
        return self.deviation * jnp.sqrt(self.total_weight)

    def points(
        self, points: Float[Array, "n dimension"]
    ) -> Float[Array, "dimension n"]:
        return (points.T - self.centre[:, None]) / self.radius[:, None]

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
        biases = (network.biases + network.weights @ self.centre) / largest
        weights = network.weights * (self.radius / largest)[None]
        planes, lengths = unit_rows(jnp.concatenate([biases[:, None], weights], axis=1))
        coefficients = network.coefficients * largest * lengths / self.deviation
        return planes, coefficients, (network.constant - self.mean) / self.deviation

    def leave(self, planes: Array, coefficients: Array, constant: Array) -> ShallowReLU:
        """The network in the user's coordinates, with ‖wᵢ‖ = 1."""
        least = jnp.min(self.radius)
        weights, lengths = unit_rows(planes[:, 1:] * (least / self.radius)[None])
        # A neuron with w = 0 is a constant. It gets a plane, and no say.
        flat = lengths == 0
        constant += jnp.where(flat, coefficients, 0) @ jnp.maximum(planes[:, 0], 0)
        biases = jnp.where(flat, 0, planes[:, 0] / lengths) * least
        return ShallowReLU(
            weights,
            biases - weights @ self.centre,
            coefficients * lengths * (self.deviation / least),
            constant * self.deviation + self.mean,
        )


def unit_rows(rows: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Array]:
    """The rows at length one, and their lengths. A zero row becomes (−1, 0, …, 0)."""
    lengths = jnp.sqrt(jnp.sum(rows**2, axis=1))
    first = -np.eye(1, rows.shape[1], dtype=rows.dtype)
    return jnp.where(lengths[:, None] == 0, first, rows / lengths[:, None]), lengths
