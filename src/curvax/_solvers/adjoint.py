"""Derivatives of a solver's steps, whose loops reverse mode cannot pass through.

A step runs on `detached` inputs, and hands its new iterate to `as_minimum`. Then
`optimistix.RecursiveCheckpointAdjoint` gives the derivative of the minimum, also
inside wrappers that never call the solver's `postprocess`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, PyTree

from .._linalg.hessian import HessianSolver
from .._trees import ravel

_Tree = TypeVar("_Tree")


def detached(tree: _Tree) -> _Tree:
    """`tree`, with no derivative flowing through its arrays."""
    arrays, rest = eqx.partition(tree, eqx.is_inexact_array)
    return eqx.combine(jax.lax.stop_gradient(arrays), rest)


@eqx.filter_custom_jvp
def as_minimum(y: PyTree[Array], fn: Callable, args: Any) -> PyTree[Array]:
    """`y`, with the derivative of a stationary point of ½‖fn(y, args)[0]‖².

    `fn` must hold its traced arrays as leaves, as `filter_closure_convert` has it.
    """
    return y


def _gradient(y: PyTree[Array], problem: tuple[Callable, Any]) -> PyTree[Array]:
    fn, args = problem
    return jax.grad(lambda y: jnp.sum(ravel(fn(y, args)[0]) ** 2) / 2)(y)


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
