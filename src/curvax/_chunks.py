"""The loop over a long axis, a chunk at a time, which bounds the working memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Chunk(NamedTuple):
    """Consecutive indices. Those that are not `new` were in the chunk before."""

    start: Int[Array, ""]
    indices: Int[Array, " size"]
    new: Bool[Array, " size"]

    def of(self, array: Array, axis: int = 0) -> Array:
        """This chunk of `array`."""
        return jax.lax.dynamic_slice_in_dim(array, self.start, len(self.new), axis)

    def into(self, array: Array, part: Array, axis: int = 0) -> Array:
        """`array` with `part` in this chunk."""
        return jax.lax.dynamic_update_slice_in_dim(array, part, self.start, axis)


def over_chunks[Carry](
    fn: Callable[[Carry, Chunk], Carry], carry: Carry, length: int, most: int
) -> Carry:
    """Fold `fn` over equal chunks of at most `most` that cover `range(length)`.

    The last chunk is moved back to fit, so that `fn` compiles once and nothing is
    padded or copied.
    """
    if not length:
        return carry
    count = -(-length // max(most, 1))
    size = -(-length // count)

    def visit(number: Array, carry: Carry) -> Carry:
        start = jnp.minimum(number * size, length - size)
        indices = start + jnp.arange(size, dtype=start.dtype)
        return fn(carry, Chunk(start, indices, indices >= number * size))

    if count == 1:
        return visit(jnp.int32(0), carry)
    numbers = jnp.arange(count, dtype=jnp.int32)
    return jax.lax.scan(lambda carry, i: (visit(i, carry), None), carry, numbers)[0]


def sum_over_chunks(fn: Callable[[Chunk], Any], length: int, most: int) -> Any:
    """The sum of `fn`'s pytrees, for an `fn` that leaves out what is not `new`."""

    def add(total: Any, chunk: Chunk) -> Any:
        return fn(chunk) if total is None else jax.tree.map(jnp.add, total, fn(chunk))

    shapes = jax.eval_shape(lambda: over_chunks(add, None, min(length, 1), 1))
    zeros = None if length <= most else jax.tree.map(jnp.zeros_like, shapes)
    return over_chunks(add, zeros, length, most)
