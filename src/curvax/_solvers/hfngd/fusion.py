"""Ways to spend fewer kernels on the bookkeeping of a step.

XLA compiles a kernel for every reduction and for every array that a loop carries.
On a curve fit these, and not the arithmetic, set the time to compile and to run.
"""

import operator
from typing import Generic, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from ..._trees import dtype_of, ravel, structure_of, unravel

_Tree = TypeVar("_Tree")


def sums(*terms: Array) -> tuple[Array, ...]:
    """The sums of equal-shaped arrays along their last axis. Flags count as 0 or 1."""
    dtype = dtype_of(terms)
    return jax.lax.reduce(
        tuple(term.astype(dtype) for term in terms),
        (np.zeros((), dtype),) * len(terms),
        lambda left, right: tuple(map(operator.add, left, right)),
        (terms[0].ndim - 1,),
    )


class Packed(eqx.Module, Generic[_Tree]):
    """Up to eight arrays held as one. XLA does not fuse a longer concatenation."""

    flat: Array
    layout: tuple[tuple, PyTree] = eqx.field(static=True)

    def __init__(self, tree: _Tree):
        leaves, treedef = jax.tree.flatten(structure_of(tree))
        self.flat, self.layout = ravel(tree), (tuple(leaves), treedef)

    def unpack(self) -> _Tree:
        leaves, treedef = self.layout
        return unravel(treedef.unflatten(leaves), self.flat)
