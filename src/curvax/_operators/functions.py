"""Functions of a small symmetric matrix, with derivatives at equal eigenvalues."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .._closures import Closed, opened
from .._workarounds import dot, eigh

# A function that acts on each entry of an array, as a pytree.
Elementwise = Callable[[Float[Array, " m"]], Float[Array, " m"]]


def checked_elementwise(f: Callable, dtype: DTypeLike) -> Elementwise:
    """`f`, as it is now, with the arrays that it closes over as leaves."""
    if not callable(f):
        raise TypeError(f"`f` is {f!r}. Pass a function, such as `jnp.exp`.")
    like = jax.ShapeDtypeStruct((3,), dtype)
    out = jax.eval_shape(lambda x: f(x), like)
    if getattr(out, "shape", None) != like.shape or jnp.iscomplexobj(out):
        raise ValueError(
            f"`f` turns three eigenvalues into {eqx.tree_pformat(out)}. Pass a real "
            "function that acts on each entry of an array."
        )
    one, like = lambda x: f(x[None])[0].astype(dtype), jax.ShapeDtypeStruct((), dtype)
    closed = Closed(one, like)
    traced = any(isinstance(x, Tracer) for x in closed.stored)
    return eqx.Partial(_on_each, closed if traced else opened(one, like))


def _on_each(one: Callable, values: Array) -> Array:
    return jax.vmap(lambda x: one(x))(values)


def divided_differences(
    f: Elementwise, x: Float[Array, " m"], node: Float[Array, ""]
) -> Float[Array, " m"]:
    """f[x, node], or f′ halfway where rounding cannot tell that from the quotient."""
    values, other, gap = f(x), f(jnp.full_like(x, node)), x - node
    _, slope = jax.jvp(f, (node + gap / 2,), (jnp.ones_like(x),))
    rounding = 4 * jnp.finfo(x.dtype).eps * (jnp.abs(values) + jnp.abs(other))
    close = (gap == 0) | (jnp.abs(slope * gap - (values - other)) <= rounding)
    return jnp.where(close, slope, (values - other) / jnp.where(close, 1, gap))


def parameter_tangent(f: Elementwise, tangent: object, x: Array) -> Array:
    """The change in f(x) for a `tangent` of f's own leaves."""
    _, change = eqx.filter_jvp(lambda f: f(x), (f,), (tangent,))
    return jnp.zeros_like(x) if change is None else change


@eqx.filter_custom_jvp
def small_function(matrix: Float[Array, "k k"], f: Elementwise) -> Float[Array, "k k"]:
    """f(A), by the eigenvalues. Its derivative is Daleckii and Krein's."""
    values, vectors = eigh(matrix)
    return dot(vectors * f(values)[None], vectors.T)


@small_function.def_jvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (matrix, f), (change, f_change) = primals, tangents
    values, vectors = eigh(matrix)
    inner = jnp.zeros_like(matrix)
    if change is not None:
        table = jax.vmap(lambda node: divided_differences(f, values, node))(values)
        inner += table * dot(vectors.T, dot((change + change.T) / 2, vectors))
    if jax.tree.leaves(f_change):
        inner += jnp.diag(parameter_tangent(f, f_change, values))
    value = dot(vectors * f(values)[None], vectors.T)
    return value, dot(vectors, dot(inner, vectors.T))
