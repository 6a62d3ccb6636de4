"""Pytrees to flat vectors and back, so that algorithms can work on plain arrays."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, PyTree

Structure = PyTree[jax.ShapeDtypeStruct]


def structure_of(tree: PyTree) -> Structure:
    """The shapes and dtypes of a pytree's leaves, without weak types."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), tree
    )


def size_of(structure: Structure) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(structure))


def dtype_of(structure: Structure) -> jnp.dtype:
    """The widest dtype among the leaves, which the flat vector takes."""
    dtypes = (jnp.dtype(leaf.dtype) for leaf in jax.tree.leaves(structure))
    return max(dtypes, key=lambda dtype: dtype.itemsize)


def precision(structure: Structure) -> float:
    """The rounding unit of the narrowest leaf."""
    return max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(structure))


def detached[Tree](tree: Tree) -> Tree:
    """`tree`, with no derivative flowing through its arrays."""
    arrays, rest = eqx.partition(tree, eqx.is_inexact_array)
    return eqx.combine(jax.lax.stop_gradient(arrays), rest)


def ravel(tree: PyTree[Array]) -> Float[Array, " n"]:
    dtype = dtype_of(structure_of(tree))
    return jnp.concatenate([jnp.ravel(x).astype(dtype) for x in jax.tree.leaves(tree)])


def unravel(structure: Structure, flat: Float[Array, " n"]) -> PyTree[Array]:
    leaves, treedef = jax.tree.flatten(structure)
    parts, start = [], 0
    for leaf in leaves:
        stop = start + math.prod(leaf.shape)
        parts.append(flat[start:stop].reshape(leaf.shape).astype(leaf.dtype))
        start = stop
    return treedef.unflatten(parts)


def flat_mv(
    operator: lx.AbstractLinearOperator,
) -> Callable[[Float[Array, " n"]], Float[Array, " m"]]:
    """`operator.mv` as a function between flat vectors."""
    structure = operator.in_structure()
    return lambda v: ravel(operator.mv(unravel(structure, v))).astype(v.dtype)


def binary_scale(x: Float[Array, "..."]) -> Float[Array, ""]:
    """A power of two near the largest entry; dividing by it loses no digits."""
    info = jnp.finfo(x.dtype)
    largest = jnp.max(jnp.abs(jax.lax.stop_gradient(x)), initial=0)
    # Both the scale and its reciprocal must be normal: XLA flushes the others.
    largest = jnp.where(largest > 0, jnp.clip(largest, info.tiny, info.max / 16), 0.5)
    bits = jax.lax.bitcast_convert_type(largest, f"uint{info.bits}")
    exponent = bits >> info.nmant << info.nmant
    return 2 * jax.lax.bitcast_convert_type(exponent, x.dtype)


def norm(x: Float[Array, " n"]) -> Float[Array, ""]:
    """The Euclidean norm, free of overflow and underflow in the squares."""
    scale = binary_scale(x)
    return scale * jnp.linalg.norm(x / scale)


def column_norms(matrix: Float[Array, "m n"]) -> Float[Array, " n"]:
    return jax.vmap(norm, in_axes=1)(matrix)


def reciprocal(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """1/x, and zero where x is zero."""
    return jnp.where(x > 0, 1 / jnp.where(x > 0, x, 1), 0)


def root(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """√x, with no infinite derivative at zero."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))
