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

from .._linalg.hessian import HessianSolver
from .._trees import dtype_of, ravel


@eqx.filter_custom_jvp
def as_minimum(y: PyTree[Array], fn: Callable, args: Any) -> PyTree[Array]:
    """`y`, with the derivative of a stationary point of ½‖fn(y, args)[0]‖².

    `fn` must hold its traced arrays as leaves, as `filter_closure_convert` has it.
    """
    return y


def loss_of(y: PyTree[Array], problem: tuple[Callable, Any]) -> Float[Array, ""]:
    """½‖fn(y, args)[0]‖², for the pair of `fn` and `args`."""
    fn, args = problem
    return jnp.sum(ravel(fn(y, args)[0]).astype(dtype_of(y)) ** 2) / 2


def _gradient(y: PyTree[Array], problem: tuple[Callable, Any]) -> PyTree[Array]:
    return jax.grad(loss_of)(y, problem)


@as_minimum.def_jvp
def _implicit_derivative(primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    y, problem = as_minimum(*primals), tuple(primals[1:])
    if not jax.tree.leaves(tangents[1:]):
        return y, jax.tree.map(jnp.zeros_like, y)
    _, pushed = eqx.filter_jvp(
        lambda problem: _gradient(y, problem), (problem,), (tuple(tangents[1:]),)
    )
    pushed = jax.tree.map(
        lambda y, t: jnp.zeros_like(y) if t is None else -t, y, pushed
    )
    hessian = lx.JacobianLinearOperator(_gradient, y, problem, lx.symmetric_tag)
    return y, lx.linear_solve(hessian, pushed, HessianSolver()).value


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
