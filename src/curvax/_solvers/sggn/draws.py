"""Evenly spread numbers for the search. They compile far quicker than `jax.random`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

_GOLDEN = np.uint32(0x9E3779B9)  # 2³² over the golden ratio.
_SILVER = np.uint32(0x6A09E667)  # 2³² (√2 − 1).


def uniform(
    seed: int, step: Int[Array, ""], shape: tuple[int, ...], dtype: DTypeLike
) -> Float[Array, "..."]:
    """Numbers in (0, 1): each goes round a circle, by its own stride at each step."""
    start, stride = np.random.default_rng(seed).integers(2**32, size=(2, *shape))
    turns = start.astype(np.uint32) + step.astype(jnp.uint32) * stride.astype(np.uint32)
    return _fraction(turns).astype(dtype)


def pick(
    shares: Float[Array, " points"], step: Int[Array, ""], count: int
) -> Int[Array, " count"]:
    """Points in proportion to their shares, by a race of exponential clocks."""
    index = jnp.arange(len(shares), dtype=jnp.uint32)
    clocks = -jnp.log(_fraction(index * _GOLDEN + step.astype(jnp.uint32) * _SILVER))
    _, picks = jax.lax.top_k(
        shares.astype(jnp.float32) / clocks, min(count, len(index))
    )
    return jnp.resize(picks, (count,))


def _fraction(turns: Array) -> Float[Array, "..."]:
    return ((turns >> 9).astype(jnp.float32) + 0.5) / 2**23
