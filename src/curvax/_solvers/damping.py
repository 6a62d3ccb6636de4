"""How a Levenberg-Marquardt method changes its damping."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

Scalar = Float[Array, ""]

# The most that the damping falls after a good step, and after one predicted to 1%.
_RELIEF, _RELIEF_IF_LINEAR = 3, 30
# The most that it rises after a poor step that was nonetheless taken.
_STIFFENING = 2
# Its fall after a step too short to be judged.
_RELIEF_IF_FUTILE = 1000


def next_damping(
    damping: Scalar, gain: Scalar, predicted: Scalar, noise: ArrayLike
) -> Scalar:
    """Marquardt's update after an accepted step, made continuous as Nielsen's is.

    The damping stays put where the step had half of its `predicted` gain. A prediction
    below the `noise` in the loss cannot be checked, and is trusted.
    """
    agreement = gain / jnp.where(predicted > 0, predicted, 1)
    factor = jnp.clip(_RELIEF ** (2 - 4 * agreement), 1 / _RELIEF, _STIFFENING)
    factor = jnp.where(jnp.abs(agreement - 1) < 0.01, 1 / _RELIEF_IF_LINEAR, factor)
    return damping * jnp.where(predicted > noise, factor, 1 / _RELIEF_IF_FUTILE)
