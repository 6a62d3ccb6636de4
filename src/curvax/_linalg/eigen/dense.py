"""The whole spectrum, for an operator so small that n products are the fewest."""

import functools
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, PyTree

from ..._operators.products import products
from ..._trees import dtype_of, precision
from ..._workarounds import dot
from .derivative import with_derivatives
from .quadrature import Function, rounding_of
from .ritz import leading_eigh


def columns_of(operator: lx.AbstractLinearOperator) -> Float[Array, "n n"]:
    """The operator's columns as rows."""
    identity = jnp.eye(operator.in_size(), dtype=dtype_of(operator.in_structure()))
    return products(operator, identity)


def asymmetry_of(matrix: Float[Array, "n n"]) -> Float[Array, ""]:
    return jnp.max(jnp.abs(matrix - matrix.T))


class Spectrum(NamedTuple):
    """A matrix and all its eigenpairs. Derivatives flow through the matrix alone."""

    matrix: Float[Array, "n n"]
    nodes: Float[Array, " n"]  # the eigenvalues, descending
    rows: Float[Array, "n n"]
    asymmetry: Float[Array, ""]
    rounding: Float[Array, ""]

    @classmethod
    def of(cls, operator: lx.AbstractLinearOperator) -> Self:
        matrix = columns_of(operator)
        fixed = jax.lax.stop_gradient(matrix)
        values, rows = leading_eigh(fixed / 2 + fixed.T / 2, len(fixed))
        rounding = rounding_of(values, precision(operator.in_structure()))
        return cls(matrix, values, rows, asymmetry_of(fixed), rounding)

    def trace(self, f: Function, parameters: PyTree) -> tuple[Array, Array]:
        """tr f(A), and its rounding error."""
        terms = _each(f, self.nodes, parameters)
        moved = _each(f, self.nodes + self.rounding, parameters)
        error = jnp.abs(moved - terms) + jnp.finfo(terms.dtype).eps * jnp.abs(terms)
        value = _trace(self, parameters, f=f)
        error = jnp.where(jnp.isinf(value), jnp.inf, jnp.sum(error, axis=0))
        return value, jax.lax.stop_gradient(error)


def _each(f: Function, values: Float[Array, " n"], parameters: PyTree) -> Array:
    return jax.vmap(f, (0, None))(values, parameters)


@eqx.filter_custom_jvp
def _trace(spectrum: Spectrum, parameters: PyTree, *, f: Function) -> Array:
    """tr f(A). Its derivative in A is Σ f′(λ)·vᵀ dA v."""
    return jnp.sum(_each(f, spectrum.nodes, parameters), axis=0)


@_trace.def_jvp
def _(primals: tuple, tangents: tuple, *, f: Function) -> tuple[Array, Array]:
    (matrix, values, rows, _, rounding), parameters = primals
    value, change = _trace(*primals, f=f), tangents[0].matrix
    operator, blur = (
        lx.MatrixLinearOperator(matrix),
        jnp.full_like(values, 2 * rounding),
    )
    values, rows = with_derivatives(operator, values, rows, blur)

    tangent = jnp.zeros_like(value)
    if jax.tree.leaves(tangents[1]):
        terms = functools.partial(_each, f, values)
        tangent += jnp.sum(eqx.filter_jvp(terms, primals[1:], tangents[1:])[1], axis=0)
    if change is not None:
        change, coupling = (dot(dot(rows, x), rows.T) for x in (change, matrix))
        # The copies of an eigenvalue do not follow A one by one. What couples them is
        # zero here, and supplies the rest of the second derivative.
        coupling -= jax.lax.stop_gradient(coupling)
        copies = jnp.abs(values[:, None] - values[None]) <= 4 * rounding
        copies &= ~jnp.eye(len(values), dtype=bool)
        mixing = jnp.sum(jnp.where(copies, coupling * change, 0), axis=1)

        slopes = _each(jax.jacfwd(f), values, parameters)
        bends = _each(jax.jacfwd(jax.jacfwd(f)), values, parameters)
        bends = jnp.where(jnp.isfinite(bends), bends, 0)  # They overflow before slopes.
        factors = jnp.moveaxis(jnp.concatenate([slopes, bends]), 0, -1)
        tangent += dot(factors, jnp.concatenate([jnp.diagonal(change), mixing]))
    return value, tangent
