"""Derivatives of converged eigenpairs, by the implicit function theorem."""

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, PyTree

from ..._trees import binary_scale, flat_mv, reciprocal
from ..._workarounds import dot
from ..pcg import conjugate_gradients
from .recurrence import Product


def product_tangent(
    operator: lx.AbstractLinearOperator, tangent: PyTree, vector: Float[Array, " n"]
) -> Float[Array, " n"]:
    """dA·`vector`, where `tangent` is the change in the operator's leaves."""

    @jax.checkpoint  # Or reverse mode would store the inside of every such product.
    def change(vector: Array) -> Array:
        product = lambda operator: flat_mv(operator)(vector)  # noqa: E731
        _, image = eqx.filter_jvp(product, (operator,), (tangent,))
        return jnp.zeros_like(vector) if image is None else image

    return change(vector)


@eqx.filter_custom_jvp
def with_derivatives(
    operator: lx.AbstractLinearOperator,
    values: Float[Array, " k"],
    rows: Float[Array, "k n"],
    blur: Float[Array, " k"],
    *,
    which: str = "largest",
    complete: bool = False,
) -> tuple[Float[Array, " k"], Float[Array, "k n"]]:
    """`values` and `rows`, extreme eigenpairs of `operator`, made to follow it.

    dλᵢ = vᵢᵀ dA vᵢ. Along the other vectors, dvᵢ is the usual sum over 1/(λᵢ − λⱼ),
    less the terms whose eigenvalues agree to within `blur`. On their complement it
    solves (λᵢ − A) dvᵢ = dA vᵢ, which is definite there. If the pairs are `complete`,
    A is zero there.
    """
    return values, rows


@with_derivatives.def_jvp
def _(
    primals: tuple, tangents: tuple, *, which: str = "largest", complete: bool = False
) -> tuple[tuple, tuple]:
    operator, *_, blur = primals
    values, rows = with_derivatives(*primals, which=which, complete=complete)

    changes = jax.lax.map(lambda row: product_tangent(operator, tangents[0], row), rows)
    inside = dot(changes, rows.T)
    gaps = values[:, None] - values[None, :]
    apart = jnp.abs(gaps) > blur[:, None] + blur[None, :]
    row_tangents = dot(
        inside * jnp.where(apart, 1 / jnp.where(apart, gaps, 1), 0), rows
    )

    def within(v: Array) -> Array:
        return dot(dot(v, rows.T), rows)

    def outside(pair: tuple[Array, Array]) -> Array:
        value, vector = pair
        scale = binary_scale(jnp.stack([value, blur[0]]))
        below = (value < 0) if which == "magnitude" else which == "smallest"
        scale = jnp.where(below, -scale, scale)

        def shifted(v: Array) -> Array:
            along = within(v)
            image = (value * (v - along) - flat_mv(operator)(v - along)) / scale
            return image - within(image) + along

        return jax.lax.custom_linear_solve(
            shifted, vector / scale, _solve, symmetric=True
        )

    if complete:
        row_tangents += reciprocal(values)[:, None] * (changes - dot(inside, rows))
    elif len(rows) < rows.shape[1]:
        beyond = jax.lax.map(outside, (values, changes - dot(inside, rows)))
        row_tangents += beyond - within(beyond)
    return (values, rows), (jnp.diagonal(inside), row_tangents)


def _solve(mv: Product, vector: Float[Array, " n"]) -> Float[Array, " n"]:
    """Conjugate gradients, giving NaN where the derivative does not exist."""
    scale, eps = binary_scale(vector), jnp.finfo(vector.dtype).eps
    size = jnp.linalg.norm(vector / scale)
    run = conjugate_gradients(
        mv,
        lambda v: v,
        vector / scale,
        min(10 * vector.size + 100, 2**30),
        lambda run: jnp.linalg.norm(run.residual) <= eps**0.75 * size,
    )
    solved = jnp.linalg.norm(run.residual) <= eps**0.5 * size
    return jnp.where(solved, scale * run.x, jnp.nan)
