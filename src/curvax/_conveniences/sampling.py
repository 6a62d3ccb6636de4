"""New points from the user's `resample`."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import Array, PRNGKeyArray, PyTree

from .._checks import check_count, check_shapes
from .stepping import CARRY_OVER, Solver

Resample = Callable[[PRNGKeyArray], PyTree] | Callable[[PRNGKeyArray, Any], PyTree]

# The steps on one draw for a solver that starts afresh on each.
_LEAST_SQUARES_STEPS, _MINIMISER_STEPS = 10, 100


def interval(solver: Solver, resample_every: int | None) -> int:
    """The steps on one draw: `resample_every`, checked, or the solver's default."""
    carries_over = isinstance(solver, CARRY_OVER)
    if resample_every is None:
        minimises = isinstance(solver, optx.AbstractMinimiser)
        afresh = _MINIMISER_STEPS if minimises else _LEAST_SQUARES_STEPS
        return 1 if carries_over else afresh
    check_count(resample_every, "resample_every")
    if resample_every == 1 and not carries_over:
        raise ValueError(
            f"{type(solver).__name__} starts afresh on new points, and its first step "
            "only evaluates them. Raise `resample_every`, or leave it out."
        )
    return resample_every


def takes_model(resample: Resample) -> bool:
    """Whether `resample` needs a second argument after the key."""
    if not callable(resample):
        raise TypeError(
            f"`resample` is a {type(resample).__name__}. Pass a function from a key to "
            "new `args`."
        )
    try:
        inspect.signature(resample).bind(None)
    except TypeError:
        return True
    return False


def draw(
    resample: Callable, key: PRNGKeyArray | None, step: int | Array, y: PyTree[Array]
) -> PyTree:
    """The points for the step after so many, which starts from `y`."""
    key = jax.random.fold_in(jax.random.key(0) if key is None else key, step)
    return resample(key, y) if takes_model(resample) else resample(key)


def conformed(args: PyTree, new: PyTree) -> PyTree:
    """`new`, checked against the shapes of `args` and with their precision."""
    check_shapes(new, args, "what `resample` returns")

    def cast(old: Any, new: Any) -> Any:
        strong = eqx.is_inexact_array(old) and not jax.typeof(old).weak_type
        return jnp.asarray(new, old.dtype) if strong else new

    return jax.tree.map(cast, args, new)
