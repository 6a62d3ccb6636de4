"""Operators of low rank: VΛVᵀ and YᵀY."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from .._checks import error_if, real_arrays
from .._trees import Structure, ravel, root, structure_of, unravel
from .._workarounds import dot
from .base import AbstractSymmetricOperator


class AbstractLowRankOperator(AbstractSymmetricOperator):
    """A positive semidefinite operator held as k vectors."""

    @abc.abstractmethod
    def _factor(self) -> Float[Array, "k n"]:
        """A matrix Y with YᵀY equal to this operator."""

    @abc.abstractmethod
    def _rank(self) -> int:
        """k."""


def _check_axis(vectors: PyTree[Array], axis: int, size: int, message: str) -> None:
    for leaf in jax.tree.leaves(vectors):
        if leaf.ndim == 0 or leaf.shape[axis] != size:
            raise ValueError(f"A leaf has shape {leaf.shape}, but {message}")


class TruncatedEigenLinearOperator(AbstractLowRankOperator):
    """VΛVᵀ. A product costs 4kn operations.

    **Arguments:**

    - `eigenvalues`: k numbers ≥ 0. Those that rounding has left just below zero
        count as zero.
    - `eigenvectors`: the columns of V: an n × k array, or a pytree whose leaves
        have a last axis of length k.
    """

    eigenvalues: Float[Array, " k"]
    eigenvectors: PyTree[Float[Array, "... k"]]

    def __init__(self, eigenvalues: ArrayLike, eigenvectors: PyTree[ArrayLike]):
        self.eigenvectors = real_arrays(eigenvectors, "eigenvectors")
        values = real_arrays(jnp.asarray(eigenvalues), "eigenvalues")
        if values.ndim != 1:
            raise ValueError(f"`eigenvalues` has shape {values.shape}. Pass a vector.")
        _check_axis(
            self.eigenvectors,
            -1,
            values.size,
            f"there are {values.size} eigenvalues. Pass the eigenvectors as columns, "
            "along the last axis of every leaf.",
        )
        slack = jnp.finfo(values.dtype).eps ** 0.5 * jnp.max(values, initial=0)
        values = error_if(
            values,
            jnp.any(values < -slack),
            "An eigenvalue is negative, and this operator is positive semidefinite. "
            "Drop the negative pairs, or pass their absolute values.",
        )
        self.eigenvalues = jnp.where(values < 0, 0, values)

    def _rank(self) -> int:
        return len(self.eigenvalues)

    def _rows(self) -> Float[Array, "k n"]:
        return jax.vmap(ravel, in_axes=-1)(self.eigenvectors)

    def _factor(self) -> Float[Array, "k n"]:
        rows = self._rows()
        return root(self.eigenvalues.astype(rows.dtype))[:, None] * rows

    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        rows = self._rows()
        weights = self.eigenvalues.astype(rows.dtype) * dot(rows, ravel(vector))
        return unravel(self.in_structure(), dot(weights, rows))

    def _diagonal(self) -> Float[Array, " n"]:
        rows = self._rows()
        return dot(self.eigenvalues.astype(rows.dtype), rows**2)

    def in_structure(self) -> Structure:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), self.eigenvectors
        )


class GramLinearOperator(AbstractLowRankOperator):
    """YᵀY. A product costs 4kn operations.

    **Arguments:**

    - `factor`: the rows of Y: a k × n array, or a pytree whose leaves have a first
        axis of length k.
    - `structure`: for a k × n array, the pytree of `jax.ShapeDtypeStruct` that its
        rows are the flattening of.

    **Attributes:** `factor` is Y as a k × n array.
    """

    factor: Float[Array, "k n"]
    _structure: tuple = eqx.field(static=True)

    def __init__(self, factor: PyTree[ArrayLike], structure: Structure | None = None):
        factor = real_arrays(factor, "factor")
        rank = (*jax.tree.leaves(factor)[0].shape, 0)[0]
        _check_axis(
            factor, 0, rank, "every leaf needs the same first axis: the rows of Y."
        )
        self.factor = jax.vmap(ravel)(factor)
        if structure is None:
            structure = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), factor
            )
        leaves, treedef = jax.tree.flatten(structure_of(structure))
        self._structure = treedef, tuple(leaves)
        if self.in_size() != self.factor.shape[1]:
            raise ValueError(
                f"`factor` has {self.factor.shape[1]} columns, but `structure` has "
                f"{self.in_size()} entries. Pass the structure of one row."
            )

    def _factor(self) -> Float[Array, "k n"]:
        return self.factor

    def _rank(self) -> int:
        return len(self.factor)

    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        product = dot(dot(self.factor, ravel(vector)), self.factor)
        return unravel(self.in_structure(), product)

    def _diagonal(self) -> Float[Array, " n"]:
        return jnp.sum(self.factor**2, axis=0)

    def in_structure(self) -> Structure:
        return jax.tree.unflatten(*self._structure)
