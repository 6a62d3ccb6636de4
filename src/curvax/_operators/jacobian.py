"""Linearise a function once, whichever modes of differentiation it allows."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import lineax as lx
from jax.extend import core
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._checks import check_fits
from .._closures import Closed
from .._devices import Devices
from .._trees import (
    Structure,
    column_norms,
    dtype_of,
    ravel,
    size_of,
    structure_of,
    unravel,
)
from .._workarounds import chunk_entries, compiled_once, dot
from .base import check_dense_fits, conformed, map_in_chunks
from .recompute import recomputing

# The bytes that a CPU stores for a linearisation before it recomputes its loops.
_MOST_STORED = 2**28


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
        except AssertionError, NotImplementedError, TypeError, ValueError:
            return False
        return True

    def jacobian(self) -> lx.AbstractLinearOperator:
        """J with both products. If `fn` allows only one, that forms the matrix."""
        return _Jacobian(self)


class _Dense(eqx.Module):
    """v ↦ Jv by the matrix, from a reverse pass a row or a forward pass a column."""

    matrix: Float[Array, "m n"]
    outputs: Any = eqx.field(static=True)

    def __init__(self, linear: Linear):
        inputs, outputs = linear.inputs, structure_of(linear.value)
        check_fits(
            f"The dense {size_of(outputs):,} × {size_of(inputs):,} Jacobian",
            size_of(outputs) * size_of(inputs),
            dtype_of(inputs),
            "It is formed because JAX can differentiate the residual in one mode "
            "only. Use `lax.scan` for loops, and `diffrax.DirectAdjoint` for ODEs.",
        )
        by_rows = linear.reverse_only
        product, side = (linear.pull, outputs) if by_rows else (linear.push, inputs)

        def line(index: Array) -> Array:
            unit = jax.nn.one_hot(index, size_of(side), dtype=dtype_of(side))
            return ravel(product(unravel(side, unit))).astype(dtype_of(inputs))

        lines = map_in_chunks(line, size_of(side))
        self.matrix = lines if by_rows else lines.T
        leaves, treedef = jax.tree.flatten(outputs)
        self.outputs = treedef, tuple(leaves)

    def __call__(self, vector: PyTree[Array]) -> PyTree[Array]:
        outputs = jax.tree.unflatten(*self.outputs)
        return unravel(outputs, dot(self.matrix, ravel(vector)))


class _Jacobian(lx.FunctionLinearOperator):
    """J, whose dense matrix is refused if it cannot fit."""

    def __init__(self, linear: Linear):
        push = (
            Closed(linear.push, linear.inputs)
            if linear.is_two_way()
            else _Dense(linear)
        )
        super().__init__(push, linear.inputs, closure_convert=False)

    def mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        return self.fn(conformed(vector, self.in_structure()))

    def as_matrix(self) -> Float[Array, "m n"]:
        return self.fn.matrix if isinstance(self.fn, _Dense) else super().as_matrix()


class ScaledJacobian(lx.ComposedLinearOperator):
    """J times a diagonal operator, whose own n × n matrix is never formed."""

    def as_matrix(self) -> Float[Array, "m n"]:
        matrix = self.operator1.as_matrix()
        return matrix * ravel(self.operator2.diagonal).astype(matrix.dtype)[None]  # pyright: ignore


def transposed_mv(
    jacobian: lx.AbstractLinearOperator, w: PyTree[Array]
) -> PyTree[Array]:
    """Jᵀw. To compose the transposes, lineax would put traced arrays in a cache."""
    if isinstance(jacobian, ScaledJacobian):
        return jacobian.operator2.mv(transposed_mv(jacobian.operator1, w))
    return jacobian.T.mv(w)


def flat_products(jacobian: lx.AbstractLinearOperator) -> tuple[Callable, Callable]:
    """v ↦ Jv and w ↦ Jᵀw on flat vectors, which are whole on every device."""
    if isinstance(jacobian, ScaledJacobian):
        push, pull = flat_products(jacobian.operator1)
        scale = lx.diagonal(jacobian.operator2)
        return lambda v: push(scale * v), lambda w: scale * pull(w)
    whole = Devices(jacobian).replicate

    def flat(mv: Callable, structure: Structure) -> Callable[[Array], Array]:
        def product(v: Array) -> Array:
            return whole(ravel(whole(mv(unravel(structure, whole(v))))).astype(v.dtype))

        return functools.partial(compiled_once, product)

    push = flat(jacobian.mv, jacobian.in_structure())
    return push, flat(lambda w: jacobian.T.mv(w), jacobian.out_structure())


def rough_columns(
    pull: Callable[[Array], Array],
    like: Float[Array, " m"],
    count: int,
    key: PRNGKeyArray,
) -> Float[Array, " n"]:
    """The norms of J's columns, from `count` products of Jᵀ with random vectors."""
    probes = jax.random.normal(key, (count, len(like)), like.dtype)
    return column_norms(jax.lax.map(pull, probes)) / count**0.5


@lx.materialise.register(_Jacobian)
def _(operator: _Jacobian) -> lx.AbstractLinearOperator:
    # lineax pushes the whole identity through at once.
    check_dense_fits(operator, extra=operator.in_size() ** 2)
    return lx.materialise.dispatch(lx.FunctionLinearOperator)(operator)


def _has_reverse_rule(jaxpr: Any) -> bool:
    return any(eqn.primitive.name == "custom_lin" for eqn in jaxpr.eqns) or any(
        map(_has_reverse_rule, core.subjaxprs(jaxpr))
    )


def bytes_of(tree: PyTree[Array]) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _transposed(fn: Callable, inputs: Structure) -> Callable[[PyTree], PyTree]:
    # Under jit the transpose is traced once, however often it is used.
    return jax.jit(lambda v: jax.linear_transpose(fn, inputs)(v)[0])


def linearise(
    fn: Callable[[PyTree], tuple[PyTree, Any]],
    y: PyTree[Array],
    memory: int | None = None,
) -> Linear:
    """Linearise `fn`, which returns a value and an auxiliary output, at `y`.

    If that would store much, or much of `memory`, its loops over chunks of points store
    nothing, and every product evaluates them again.
    """
    value, push, aux = jax.linearize(fn, y, has_aux=True)
    most = min(chunk_entries(_MOST_STORED), (memory or math.inf) / 4)
    if bytes_of(push) > most and (lean := recomputing(fn, y)):
        value, push, aux = jax.linearize(lean, y, has_aux=True)
    inputs, stored, push = structure_of(y), jax.tree.leaves(push), jax.jit(push)
    pull = _transposed(push, inputs)
    # JAX can transpose the linearisation of a `custom_vjp`, but not evaluate it.
    reverse_only = _has_reverse_rule(push.trace(inputs).jaxpr)
    if reverse_only:
        push = _transposed(pull, structure_of(value))
    return Linear(value, aux, inputs, push, pull, reverse_only, stored)
