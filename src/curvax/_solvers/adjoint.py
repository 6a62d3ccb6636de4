"""Derivatives of a solver's steps, whose loops reverse mode cannot pass through.

A step runs on `detached` inputs, and hands its new iterate to `as_minimum`. Then
`optimistix.RecursiveCheckpointAdjoint` gives the derivative of the minimum, also
inside wrappers that never call the solver's `postprocess`.
"""

import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, PyTree

from .._bounds import Box
from .._linalg.hessian import HessianSolver
from .._trees import dtype_of, ravel, structure_of, unravel


def as_minimum(
    y: PyTree[Array],
    fn: Callable,
    args: Any,
    box: Box | None = None,
    solver: lx.AbstractLinearSolver | None = None,
) -> PyTree[Array]:
    """`y`, with the derivative of a stationary point of ½‖fn(y, args)[0]‖² in `box`.

    `fn` must hold its traced arrays as leaves, as `filter_closure_convert` has it.
    """
    return _as_minimum(y, (fn, args, box), solver or HessianSolver())


def loss_of(y: PyTree[Array], problem: tuple[Callable, Any]) -> Float[Array, ""]:
    """½‖fn(y, args)[0]‖², for the pair of `fn` and `args`."""
    fn, args = problem
    return jnp.sum(ravel(fn(y, args)[0]).astype(dtype_of(y)) ** 2) / 2


def _optimality(y: PyTree[Array], problem: tuple) -> PyTree[Array]:
    """The gradient, but for an unknown on a bound, its distance from that bound.

    The gradient is taken with such unknowns held, so the Jacobian is symmetric.
    """
    fn, args, box = problem
    if box is None:
        return jax.grad(loss_of)(y, (fn, args))
    flat, structure = ravel(y), structure_of(y)
    active, bound = box.touches(flat), jnp.where(flat <= box.lower, *box)
    held = unravel(structure, jnp.where(active, bound, flat))
    gradient = ravel(jax.grad(loss_of)(held, (fn, args)))
    return unravel(structure, jnp.where(active, flat - bound, gradient))


@eqx.filter_custom_jvp
def _as_minimum(
    y: PyTree[Array], problem: tuple, solver: lx.AbstractLinearSolver
) -> PyTree[Array]:
    return y


@_as_minimum.def_jvp
def _implicit_derivative(primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    y, (_, problem, solver) = _as_minimum(*primals), primals
    if not jax.tree.leaves(tangents[1]):
        return y, jax.tree.map(jnp.zeros_like, y)
    _, pushed = eqx.filter_jvp(
        lambda problem: _optimality(y, problem), (problem,), (tangents[1],)
    )
    pushed = jax.tree.map(
        lambda y, t: jnp.zeros_like(y) if t is None else -t, y, pushed
    )
    hessian = lx.JacobianLinearOperator(_optimality, y, problem, lx.symmetric_tag)
    return y, lx.linear_solve(hessian, pushed, solver).value


@eqx.filter_custom_jvp
def as_value_of[Tree](value: Tree, fn: Callable, *args: Any) -> Tree:
    """`value`, which equals `fn(*args)`, with the derivative of that call."""
    return value


@as_value_of.def_jvp
def _call_derivative(primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    value, slopes = as_value_of(*primals), None
    if jax.tree.leaves(tangents[1:]):
        _, slopes = eqx.filter_jvp(operator.call, primals[1:], tangents[1:])
    none = jax.tree.map(lambda _: None, value)
    return value, slopes if jax.tree.leaves(slopes) else none
