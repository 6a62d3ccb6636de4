"""What lineax asks of an operator, supplied once for all of ours."""

import abc
import itertools
from typing import Self

import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, PyTree

from .._checks import check_fits, check_shapes
from .._trees import Structure, dtype_of, flat_mv

# Unit vectors pushed through an operator at a time, which bounds the working memory.
_COLUMNS_AT_ONCE = 32


class AbstractSymmetricOperator(lx.AbstractLinearOperator):
    """A real symmetric operator. Subclasses give `_mv` and `in_structure`."""

    @abc.abstractmethod
    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        """The product with a vector whose shapes and dtypes are the operator's."""

    def mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        structure = self.in_structure()
        check_shapes(vector, structure, "the vector")
        return self._mv(
            jax.tree.map(lambda x, s: jnp.asarray(x, s.dtype), vector, structure)
        )

    def as_matrix(self) -> Float[Array, "n n"]:
        check_fits(
            "The dense matrix",
            self.in_size() ** 2,
            dtype_of(self.in_structure()),
            "Use `mv` and an iterative solver such as `curvax.PCG`.",
        )
        return jax.lax.map(
            self._column, jnp.arange(self.in_size()), batch_size=_COLUMNS_AT_ONCE
        )

    def transpose(self) -> Self:
        return self

    def out_structure(self) -> Structure:
        return self.in_structure()

    def _column(self, index: Array) -> Float[Array, " n"]:
        dtype = dtype_of(self.in_structure())
        return flat_mv(self)(jax.nn.one_hot(index, self.in_size(), dtype=dtype))

    def _band(self, offset: int) -> Float[Array, " n-offset"]:
        """A diagonal of the matrix, by one product an entry and in O(n) memory."""
        return jax.lax.map(
            lambda i: self._column(i)[i + offset],
            jnp.arange(self.in_size() - offset),
            batch_size=_COLUMNS_AT_ONCE,
        )

    def _diagonal(self) -> Float[Array, " n"]:
        return self._band(0)

    def _is_positive_semidefinite(self) -> bool:
        return True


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

    tree = treedef.unflatten(map(blocks, leaves, jnp.split(matrix, cuts)))
    return lx.PyTreeLinearOperator(tree, operator.out_structure(), tag)


@lx.tridiagonal.register(AbstractSymmetricOperator)
def _(operator: AbstractSymmetricOperator) -> tuple[Array, Array, Array]:
    off_diagonal = operator._band(1)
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
