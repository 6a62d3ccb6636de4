"""Ways to spend fewer kernels on a step.

XLA compiles a kernel for every reduction and for every array that a loop carries. On
a CPU each costs about as much as any other, unless an equal one exists already. So the
number of distinct kernels, and not the arithmetic, sets the time to compile.
"""

import operator
from typing import Generic, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from ..._trees import Structure, dtype_of, ravel, size_of, structure_of, unravel

_Tree = TypeVar("_Tree")
_FEW = 256  # So few entries are no network's, and their readers differ anyway.


def sums(*terms: Array) -> tuple[Array, ...]:
    """The sums of equal-shaped arrays along their last axis. Flags count as 0 or 1."""
    dtype = dtype_of(terms)
    return jax.lax.reduce(
        tuple(term.astype(dtype) for term in terms),
        (np.zeros((), dtype),) * len(terms),
        lambda left, right: tuple(map(operator.add, left, right)),
        (terms[0].ndim - 1,),
    )


def split(structure: Structure, flat: Array) -> PyTree[Array]:
    """`unravel`, with one kernel for all leaves of a size, wherever it is called.

    Fused into its reader, each leaf's offset would make the kernels of a network's
    layers differ from one another.
    """
    leaves, treedef = jax.tree.flatten(structure)
    if len(leaves) == 1 or len(flat) <= _FEW:
        return unravel(structure, flat)
    parts = _cut(flat, tuple(map(size_of, leaves)))
    return treedef.unflatten(map(unravel, leaves, parts))


@jax.jit(static_argnums=1)
def _cut(flat: Array, sizes: tuple[int, ...]) -> list[Array]:
    starts = np.cumsum([0, *sizes[:-1]]).astype(np.uint32)
    always, starts = jax.lax.optimization_barrier((np.True_, [*starts]))

    def cut() -> list[Array]:
        pairs = zip(starts, sizes, strict=True)
        return [jax.lax.dynamic_slice_in_dim(flat, *pair) for pair in pairs]

    # On a CPU, fusion ignores barriers, but stops at a conditional.
    return jax.lax.cond(always, cut, cut)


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
