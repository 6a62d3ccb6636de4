"""How a Levenberg-Marquardt method changes its damping."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

Scalar = Float[Array, ""]

# The most that a good step lowers the damping by, and one that was predicted to 1%.
_RELIEF, _RELIEF_IF_LINEAR = 3, 30


class Damping(NamedTuple):
    """A damping, and the factor by which the next refusal raises it."""

    value: Scalar
    growth: Scalar

    @classmethod
    def of(cls, value: Scalar) -> "Damping":
        return cls(value, jnp.full_like(value, 2))

    def after(self, accepted: Bool[ArrayLike, ""], agreement: Scalar) -> "Damping":
        """Nielsen's update, where `agreement` is the gain over the predicted gain."""
        relief = jnp.maximum(1 / _RELIEF, 1 - (2 * jnp.maximum(agreement, 0) - 1) ** 3)
        linear = jnp.abs(agreement - 1) < 0.01
        relief = jnp.where(linear, 1 / _RELIEF_IF_LINEAR, relief)
        return Damping(
            self.value * jnp.where(accepted, relief, self.growth),
            jnp.where(accepted, 2, 2 * self.growth),
        )
