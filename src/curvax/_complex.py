"""Complex arrays as pairs of real ones, so that every algorithm sees real numbers."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ._checks import real_arrays


class Pair(NamedTuple):
    real: Array
    imag: Array


def is_complex(leaf: object) -> bool:
    numeric = eqx.is_array_like(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
    return numeric and jnp.iscomplexobj(leaf)


def split(tree: PyTree, name: str) -> PyTree[Array]:
    """`real_arrays`, with a `Pair` for each complex leaf."""

    def parts(x: Array) -> Array | Pair:
        return Pair(jnp.real(x), jnp.imag(x)) if is_complex(x) else x

    return real_arrays(jax.tree.map(parts, tree), name)


def join(tree: PyTree) -> PyTree:
    """`tree`, with a complex leaf for each `Pair`."""

    def whole(x: Array | Pair) -> Array:
        return jax.lax.complex(*x) if isinstance(x, Pair) else x

    return jax.tree.map(whole, tree, is_leaf=lambda x: isinstance(x, Pair))
