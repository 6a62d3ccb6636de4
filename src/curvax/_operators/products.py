"""Products with many vectors at once."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, ArrayLike, Float, PyTree

from .._checks import check_real_operator, check_shapes, real_arrays
from .._footprint import working_bytes
from .._trees import dtype_of, flat_mv, ravel, unravel
from .._workarounds import chunk_entries

Rows = Float[Array, "k n"]

# The bytes that vectors may work in side by side, within a CPU's cache.
_CACHE = 2**21


class Block(NamedTuple):
    """An operator's own way to multiply some vectors."""

    times: Callable[[Rows], Rows]
    gain: float  # About how many times faster it is than one product after another.


def own_block(operator: lx.AbstractLinearOperator, count: int) -> Block | None:
    """What the operator's `_block` offers for `count` vectors, if it has that."""
    block = getattr(operator, "_block", None)
    return block(count) if block and count > 1 else None


def footprint(operator: lx.AbstractLinearOperator) -> tuple[int, int]:
    """The bytes that a batch of products shares, and those that each vector adds."""
    mv, dtype = jax.vmap(flat_mv(operator)), dtype_of(operator.in_structure())
    two, three = (
        working_bytes(mv, jax.ShapeDtypeStruct((k, operator.in_size()), dtype))
        for k in (2, 3)
    )
    own = max(three - two, operator.in_size() * dtype.itemsize, 1)
    arrays = filter(eqx.is_inexact_array, jax.tree.leaves(operator))
    return sum(x.size * x.dtype.itemsize for x in arrays) + max(two - 2 * own, 0), own


def batch_size(operator: lx.AbstractLinearOperator, count: int) -> int:
    """How many of `count` vectors are best multiplied together.

    A batch reads a matrix, or computes a kernel, once for all. Where the vectors share
    little, it only overflows the cache.
    """
    if own_block(operator, count):
        return count
    shared, own = footprint(operator)
    return max(1, min(count, max(shared // 8, chunk_entries(_CACHE)) // own))


def products(operator: lx.AbstractLinearOperator, rows: Rows) -> Rows:
    """The product with each of `rows`, in the fastest way that is known."""
    if block := own_block(operator, len(rows)):
        return block.times(rows)
    # Without the checkpoint, reverse mode would store the inside of every product.
    mv, count = jax.checkpoint(flat_mv(operator)), len(rows)
    if (most := batch_size(operator, count)) == 1:
        return jax.lax.map(mv, rows)
    batches = -(-count // most)
    padded = jnp.pad(rows, ((0, -count % batches), (0, 0)))
    images = jax.lax.map(jax.vmap(mv), padded.reshape(batches, -1, rows.shape[1]))
    return images.reshape(len(padded), -1)[:count]


def batching_mv(
    operator: lx.AbstractLinearOperator,
) -> Callable[[Float[Array, " n"]], Float[Array, " n"]]:
    """`flat_mv`, which `vmap` turns into `products`. Reverse mode cannot pass it."""
    arrays, rest = eqx.partition(operator, eqx.is_array)

    def plain(arrays: PyTree, v: Array) -> Array:
        return flat_mv(eqx.combine(arrays, rest))(v)

    mv = jax.custom_batching.custom_vmap(plain)

    @mv.def_vmap
    def _(size: int, batched: list, arrays: PyTree, v: Array) -> tuple[Array, bool]:
        if not any(jax.tree.leaves(batched[0])):
            return products(eqx.combine(arrays, rest), v), True
        axes = jax.tree.map(lambda b: 0 if b else None, batched)
        return jax.vmap(plain, tuple(axes))(arrays, v), True

    return lambda v: mv(arrays, v)


@eqx.filter_jit
def multiply(
    operator: lx.AbstractLinearOperator, vectors: PyTree[ArrayLike]
) -> PyTree[Array]:
    """AV, for any real lineax operator A and k vectors V.

    A Gauss-Newton operator forms J a block of rows at a time, and multiplies at the
    rate of a matrix product, if that is faster than k passes. It then holds one block
    and two copies of V. A sum over batches linearises each batch once for all.

    `vectors` and the result are pytrees with a last axis of length k, as eigenvectors
    are.
    """
    check_real_operator(operator, "operator")
    vectors, inputs = real_arrays(vectors, "vectors"), operator.in_structure()
    count = (1, *jax.tree.leaves(vectors)[0].shape)[-1]
    check_shapes(vectors, with_last_axis(inputs, count), "`vectors`")
    rows = jax.vmap(ravel, in_axes=-1)(vectors).astype(dtype_of(inputs))
    return as_columns(operator.out_structure(), products(lx.linearise(operator), rows))


def with_last_axis(structure: PyTree, count: int) -> PyTree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*x.shape, count), x.dtype), structure
    )


def as_columns(structure: PyTree, rows: Rows) -> PyTree[Float[Array, "... k"]]:
    """Flat `rows` as a pytree of that `structure`, with a last axis for the rows."""
    return jax.vmap(lambda row: unravel(structure, row), out_axes=-1)(rows)
