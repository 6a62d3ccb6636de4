"""Sums over the points, a block at a time, so that memory does not grow with them."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def in_blocks(
    array: Float[Array, "... points"], most: int
) -> Float[Array, "blocks ... size"]:
    """Cut the last axis into equal blocks of at most `most`, padded with zeros."""
    points = array.shape[-1]
    blocks = -(-points // most)
    size = -(-points // blocks)
    padding = [(0, 0)] * (array.ndim - 1) + [(0, blocks * size - points)]
    blocked = jnp.pad(array, padding).reshape(*array.shape[:-1], blocks, size)
    return jnp.moveaxis(blocked, -2, 0)


def homogeneous(
    points: Float[Array, "dimension points"],
) -> Float[Array, "dimension+1 points"]:
    """The columns y = (1, x)."""
    return jnp.pad(points, ((1, 0), (0, 0)), constant_values=1)
