"""Random numbers from an integer hash, which compiles as one kernel.

`jax.random` compiles a loop for every draw, which on a CPU is a large part of the time
that a small solve takes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, UInt32


def random_bits(key: PRNGKeyArray, *places: ArrayLike) -> UInt32[Array, "..."]:
    """A hash of the key and of integer `places`, which broadcast together."""
    first, *rest = jax.random.key_data(key)
    bits = jnp.zeros((), jnp.uint32)
    for word in (first, *places, *rest):
        bits += jnp.asarray(word).astype(jnp.uint32)
        for odd in map(np.uint32, (0x7FEB352D, 0x846CA68B)):
            bits = (bits ^ bits >> 16) * odd
    return bits ^ bits >> 16


def uniform(key: PRNGKeyArray, draw: ArrayLike, like: Array) -> Float[Array, " n"]:
    """A vector `like` that, uniform on [−1, 1], and another for each integer `draw`."""
    bits = random_bits(key, draw, jnp.arange(len(like), dtype=jnp.uint32))
    return bits.astype(like.dtype) * 2.0**-31 - 1
