"""Linearise a function once, whichever modes of differentiation it allows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.core
import lineax as lx
from jax.extend import core
from jaxtyping import Array, PyTree

from .._trees import Structure, structure_of
from .base import check_dense_fits, conformed


class Linear(NamedTuple):
    value: PyTree[Array]
    aux: Any
    inputs: Structure
    push: Callable[[PyTree], PyTree]  # The product with J.
    pull: Callable[[PyTree], PyTree]  # The product with Jᵀ.
    reverse_only: bool  # Whether `push` is the transpose of a custom reverse rule.
    stored: list[Array]  # What the products keep of the evaluation.

    def is_two_way(self) -> bool:
        """Whether both products exist. That through a `while_loop` has no transpose."""
        try:
            jax.eval_shape(self.push, self.inputs)
            jax.eval_shape(self.pull, structure_of(self.value))
        # Each primitive that JAX cannot transpose has an error of its own.
        except (AssertionError, NotImplementedError, TypeError, ValueError):
            return False
        return True

    def jacobian(self) -> lx.AbstractLinearOperator:
        return _Jacobian(self)


class _Push(eqx.Module):
    """v ↦ Jv, with every array that it uses as a leaf.

    Since JAX 0.11, what `equinox.filter_closure_convert` returns also keeps them inside
    its jaxpr, where they would outlive their trace.
    """

    jaxpr: core.Jaxpr
    stored: list[Array]
    outputs: Any = eqx.field(static=True)

    def __init__(self, linear: Linear):
        closed = jax.make_jaxpr(linear.push)(linear.inputs)
        arguments = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
        self.jaxpr = closed.jaxpr.replace(constvars=[], invars=arguments)
        self.stored, self.outputs = closed.consts, jax.tree.structure(linear.value)

    def __call__(self, vector: PyTree[Array]) -> PyTree[Array]:
        arguments = *self.stored, *jax.tree.leaves(vector)
        return self.outputs.unflatten(jax.core.eval_jaxpr(self.jaxpr, (), *arguments))


class _Jacobian(lx.FunctionLinearOperator):
    """J, whose dense matrix is refused if it cannot fit."""

    def __init__(self, linear: Linear):
        super().__init__(_Push(linear), linear.inputs, closure_convert=False)

    def mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        return self.fn(conformed(vector, self.in_structure()))


@lx.materialise.register(_Jacobian)
def _(operator: _Jacobian) -> lx.AbstractLinearOperator:
    # lineax pushes the whole identity through at once.
    check_dense_fits(operator, extra=operator.in_size() ** 2)
    return lx.materialise.dispatch(lx.FunctionLinearOperator)(operator)


def _has_reverse_rule(jaxpr: Any) -> bool:
    return any(eqn.primitive.name == "custom_lin" for eqn in jaxpr.eqns) or any(
        map(_has_reverse_rule, core.subjaxprs(jaxpr))
    )


def _transposed(fn: Callable, inputs: Structure) -> Callable[[PyTree], PyTree]:
    # Under jit the transpose is traced once, however often it is used.
    return jax.jit(lambda v: jax.linear_transpose(fn, inputs)(v)[0])


def linearise(fn: Callable[[PyTree], tuple[PyTree, Any]], y: PyTree[Array]) -> Linear:
    """Linearise `fn`, which returns a value and an auxiliary output, at `y`."""
    value, push, aux = jax.linearize(fn, y, has_aux=True)
    inputs, stored, push = structure_of(y), jax.tree.leaves(push), jax.jit(push)
    pull = _transposed(push, inputs)
    # JAX can transpose the linearisation of a `custom_vjp`, but not evaluate it.
    reverse_only = _has_reverse_rule(push.trace(inputs).jaxpr.jaxpr)
    if reverse_only:
        push = _transposed(pull, structure_of(value))
    return Linear(value, aux, inputs, push, pull, reverse_only, stored)
