"""What lineax asks of an operator, supplied once for all of ours."""

import abc
import itertools
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from .._checks import check_fits, check_shapes, checked_damping
from .._chunks import Chunk, over_chunks
from .._trees import Structure, dtype_of, flat_mv

# Unit vectors pushed through an operator at a time, which bounds the working memory.
_COLUMNS_AT_ONCE = 32


class AbstractSymmetricOperator(lx.AbstractLinearOperator):
    """A real symmetric operator. Subclasses give `_mv` and `in_structure`."""

    @abc.abstractmethod
    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        """The product with a vector whose shapes and dtypes are the operator's."""

    def mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        return self._mv(conformed(vector, self.in_structure()))

    def as_matrix(self) -> Float[Array, "n n"]:
        check_dense_fits(self)
        return _map_columns(self, _whole, self.in_size())

    def transpose(self) -> Self:
        return self

    def out_structure(self) -> Structure:
        return self.in_structure()

    def _diagonal(self) -> Float[Array, " n"]:
        return _map_columns(self, _on_diagonal, self.in_size())

    def _is_positive_semidefinite(self) -> bool:
        return True


class AbstractDampedOperator(AbstractSymmetricOperator):
    """An operator plus `damping` times the identity."""

    damping: eqx.AbstractVar[Float[Array, ""]]

    def with_damping(self, damping: ArrayLike) -> Self:
        """This operator with another damping. A traced one is not checked."""
        damping = checked_damping(damping, self.damping.dtype, at_run_time=False)
        return eqx.tree_at(lambda self: self.damping, self, damping)


def plus_damping(
    image: PyTree[Array], damping: Float[Array, ""], vector: PyTree[Array]
) -> PyTree[Array]:
    return jax.tree.map(lambda x, v: x + damping.astype(v.dtype) * v, image, vector)


def conformed(vector: PyTree, structure: Structure) -> PyTree[Array]:
    """`vector` in the dtypes of `structure`, whose shapes it must have."""
    check_shapes(vector, structure, "the vector")
    return jax.tree.map(lambda x, s: jnp.asarray(x, s.dtype), vector, structure)


def check_dense_fits(operator: lx.AbstractLinearOperator, extra: int = 0) -> None:
    """Refuse the matrix of `operator` if it cannot fit beside `extra` entries."""
    rows, columns = operator.out_size(), operator.in_size()
    check_fits(
        f"The dense {rows:,} × {columns:,} matrix",
        rows * columns + extra,
        dtype_of(operator.in_structure()),
        "Use `mv`, and an iterative solver such as `curvax.PCG`.",
        data=operator,
    )


def map_in_chunks(
    product: Callable[[Int[Array, ""]], Array], count: int
) -> Float[Array, "count ..."]:
    """`product` of each number below `count`, a few at a time."""
    product = jax.jit(product)  # So that its shape costs no second trace.
    one = jax.eval_shape(product, jax.ShapeDtypeStruct((), "int32"))

    def write(out: Array, chunk: Chunk) -> Array:
        return chunk.into(out, jax.vmap(product)(chunk.indices))

    out = jnp.zeros((count, *one.shape), one.dtype)
    return over_chunks(write, out, count, _COLUMNS_AT_ONCE)


def _whole(column: Array, index: Array) -> Array:
    return column


def _on_diagonal(column: Array, index: Array) -> Array:
    return column[index]


def _below_diagonal(column: Array, index: Array) -> Array:
    return column[index + 1]


@eqx.filter_jit
def _map_columns(
    operator: AbstractSymmetricOperator, keep: Callable, count: int
) -> Float[Array, "count ..."]:
    """`keep(column, index)` of the first columns, by one product each."""
    n, dtype = operator.in_size(), dtype_of(operator.in_structure())

    def one(index: Array) -> Array:
        return keep(flat_mv(operator)(jax.nn.one_hot(index, n, dtype=dtype)), index)

    return map_in_chunks(one, count)


@lx.materialise.register(AbstractSymmetricOperator)
def _(operator: AbstractSymmetricOperator) -> lx.AbstractLinearOperator:
    positive = lx.is_positive_semidefinite(operator)
    tag = lx.positive_semidefinite_tag if positive else lx.symmetric_tag
    matrix = operator.as_matrix()  # First, since this refuses what cannot fit.
    leaves, treedef = jax.tree.flatten(operator.in_structure())
    cuts = list(itertools.accumulate(leaf.size for leaf in leaves))[:-1]

    def blocks(out: jax.ShapeDtypeStruct, rows: Array) -> PyTree[Array]:
        parts = zip(leaves, jnp.split(rows, cuts, axis=1), strict=True)
        return treedef.unflatten(
            x.reshape(out.shape + s.shape).astype(s.dtype) for s, x in parts
        )

    tree = treedef.unflatten(map(blocks, leaves, jnp.split(matrix, cuts), strict=True))
    return lx.PyTreeLinearOperator(tree, operator.out_structure(), tag)


@lx.tridiagonal.register(AbstractSymmetricOperator)
def _(operator: AbstractSymmetricOperator) -> tuple[Array, Array, Array]:
    off_diagonal = _map_columns(operator, _below_diagonal, operator.in_size() - 1)
    return operator._diagonal(), off_diagonal, off_diagonal


for _function, _rule in {
    lx.linearise: lambda operator: operator,
    lx.conj: lambda operator: operator,
    lx.diagonal: lambda operator: operator._diagonal(),
    lx.is_symmetric: lambda _: True,
    lx.is_positive_semidefinite: lambda operator: operator._is_positive_semidefinite(),
    lx.is_negative_semidefinite: lambda _: False,
    lx.is_diagonal: lambda _: False,
    lx.is_tridiagonal: lambda _: False,
    lx.is_lower_triangular: lambda _: False,
    lx.is_upper_triangular: lambda _: False,
    lx.has_unit_diagonal: lambda _: False,
}.items():
    _function.register(AbstractSymmetricOperator, _rule)
