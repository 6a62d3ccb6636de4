"""Checks on users' input, whose errors name the cause and the cure."""

from numbers import Integral

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from ._devices import default_memory
from ._trees import Structure, ravel, structure_of


def error_if(value: PyTree, bad: Bool[ArrayLike, ""], message: str) -> PyTree:
    """Raise at once if `bad` is known, or else when `value` is computed."""
    if not isinstance(bad, Tracer):
        if bad:
            raise ValueError(message)
    else:
        value = eqx.error_if(value, bad, message)
    return value


def real_arrays(tree: PyTree, name: str) -> PyTree[Array]:
    """`tree` with floating-point arrays for leaves; integers are converted."""
    if not jax.tree.leaves(tree):
        raise ValueError(f"`{name}` holds no arrays. Pass at least one.")

    def convert(path: tuple, leaf: object) -> Array:
        where = f"`{name}{jax.tree_util.keystr(path)}`"
        if not eqx.is_array_like(leaf):
            raise TypeError(
                f"{where} is a {type(leaf).__name__}, not an array. Split a model "
                "with `params, static = equinox.partition(model, "
                "equinox.is_inexact_array)`, pass `params`, and rebuild the model "
                "with `equinox.combine` inside the function."
            )
        array = jnp.asarray(leaf)
        if jnp.iscomplexobj(array):
            raise TypeError(
                f"{where} is complex, and curvax works on real numbers. Pass the "
                "real and imaginary parts as separate arrays."
            )
        floating = jnp.issubdtype(array.dtype, jnp.floating)
        return jnp.asarray(array, array.dtype if floating else float)

    return jax.tree.map_with_path(convert, tree)


def checked_damping(
    damping: ArrayLike,
    dtype: DTypeLike,
    name: str = "damping",
    at_run_time: bool = True,
) -> Float[Array, ""]:
    """`damping` as a scalar ≥ 0. A traced one is checked only `at_run_time`."""
    if jnp.ndim(damping) != 0:
        raise ValueError(f"`{name}` has shape {jnp.shape(damping)}. Pass one number.")
    message = f"`{name}` is negative or not finite. Pass a number ≥ 0."
    if not isinstance(damping, Tracer):
        error_if(None, not 0 <= np.asarray(damping, dtype) < np.inf, message)
        return jnp.asarray(damping, dtype)
    damping = jnp.asarray(damping, dtype)
    if not at_run_time:
        return damping
    return error_if(damping, ~((damping >= 0) & jnp.isfinite(damping)), message)


def finite_residual(value: PyTree, residual: PyTree[Array]) -> PyTree:
    """`value`, unless the residual holds a NaN or an infinity."""
    return error_if(
        value,
        ~jnp.all(jnp.isfinite(ravel(residual))),
        "The residual is not finite at `y`. Look for NaN or inf in the data and in "
        "`y`, and start inside the function's domain.",
    )


def check_count(count: object, name: str) -> None:
    if not isinstance(count, Integral) or int(count) < 1:
        raise ValueError(f"`{name}` is {count!r}. Pass a Python integer ≥ 1.")


def check_setting(name: str, value: object, sound: ArrayLike, wanted: str) -> None:
    """Refuse a value that is known not to be `sound`. A traced one passes."""
    if not isinstance(sound, Tracer) and not sound:
        raise ValueError(f"`{name}` is {value}. Pass {wanted}.")


def check_tolerances(**tolerances: float) -> None:
    for name, value in tolerances.items():
        check_setting(name, value, value >= 0, "a tolerance ≥ 0")


def check_shapes(tree: PyTree, expected: Structure, name: str) -> None:
    def shapes(x: PyTree) -> tuple:
        return jax.tree.structure(x), [jnp.shape(leaf) for leaf in jax.tree.leaves(x)]

    if shapes(tree) != shapes(expected):
        raise ValueError(
            f"The shape of {name} is {eqx.tree_pformat(structure_of(tree))}, but "
            f"{eqx.tree_pformat(expected)} is needed. Pass that pytree and shape."
        )


def check_real_operator(operator: object, name: str) -> None:
    if not isinstance(operator, lx.AbstractLinearOperator):
        raise TypeError(
            f"`{name}` is a {type(operator).__name__}. Pass a lineax operator, such "
            "as `lineax.MatrixLinearOperator(matrix)`."
        )
    leaves = jax.tree.leaves((operator.in_structure(), operator.out_structure()))
    if any(jnp.iscomplexobj(leaf) for leaf in leaves):
        raise TypeError(
            f"`{name}` is complex, and curvax works on real numbers. Pass the real "
            "and imaginary parts as separate arrays."
        )


def check_fits(
    what: str,
    entries: int,
    dtype: DTypeLike,
    cure: str,
    limit: int | None = None,
    *,
    data: PyTree = None,
) -> None:
    """Refuse an allocation past `limit` bytes, by default the budget for `data`."""
    limit = default_memory(data) if limit is None else limit
    needed = entries * jnp.dtype(dtype).itemsize
    if needed > limit:
        raise ValueError(
            f"{what} needs {needed:,} bytes ({needed / 2**30:.3g} GiB), and the limit "
            f"is {limit:,}. {cure}"
        )
