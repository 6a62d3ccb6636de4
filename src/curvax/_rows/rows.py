"""Run a plan: the shared operations once, then the rest for each bucket."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._trees import ravel
from .dealing import Deal
from .plan import Plan
from .program import Operation, Value
from .rules import Contraction, other_axes


class _Outer(NamedTuple):
    """leftᵀ·right, not yet multiplied, so that a sum of these costs one product."""

    left: Float[Array, "batch inner rows"]
    right: Float[Array, "batch inner columns"]
    # These two are those of the user's product, which this is a part of.
    precision: Any
    preferred_element_type: Any

    def multiplied(self) -> Float[Array, "batch rows columns"]:
        return jax.lax.dot_general(
            self.left,
            self.right,
            (((1,), (1,)), ((0,), (0,))),
            self.precision,
            self.preferred_element_type,
        )

    def signature(self) -> tuple:
        """What two of these must share to be added as one product."""
        sides = ((len(x), x.shape[2], x.dtype) for x in (self.left, self.right))
        return *sides, self.precision, self.preferred_element_type


class _Operand:
    """Held as a matrix, since XLA would copy it whole to gather from more axes."""

    def __init__(self, array: Float[Array, "points ..."]):
        self._matrix, self._shape = array.reshape(len(array), -1), array.shape[1:]

    def take(self, places: Int[Array, " width"]) -> Float[Array, "width ..."]:
        rows = self._matrix.at[places]
        rows = rows.get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return rows.reshape(len(places), *self._shape)


def _by_point(op: Operation, sum_: Contraction, arrays: list[Array]) -> list[Array]:
    """The operands of a contraction, with the point axis first."""
    if op.name == "reduce_sum":
        rest = tuple(axis for axis in op.params["axes"] if axis != sum_.axis)
        place = sum_.axis - sum(axis < sum_.axis for axis in rest)
        return [jnp.moveaxis(jnp.sum(arrays[0], rest), place, 0)]
    contracted, batch = op.params["dimension_numbers"]
    pair = list(contracted[sum_.operand]).index(sum_.axis)
    arranged = []
    for i, array in enumerate(arrays):
        inner = list(contracted[i])
        free = other_axes(op, i, *inner, *batch[i])
        groups = [[inner.pop(pair)], list(batch[i]), inner, free]
        shape = [math.prod(array.shape[axis] for axis in group) for group in groups]
        array = array.transpose([axis for group in groups for axis in group])
        arranged.append(array.reshape(shape))
    return arranged


def _contract(
    op: Operation, operands: list[_Operand], places: Int[Array, " width"]
) -> Array | _Outer:
    taken = [operand.take(places) for operand in operands]
    if len(taken) == 1:
        return jnp.sum(taken[0], axis=0)
    left, right = (
        jnp.moveaxis(x, 0, 1).reshape(x.shape[1], -1, x.shape[3]) for x in taken
    )
    settings = op.params["precision"], op.params["preferred_element_type"]
    return _Outer(left, right, *settings)


def _combine(op: Operation, inputs: list) -> _Outer | None:
    """The result of `op` on unmultiplied products, if that can stay unmultiplied."""
    if not all(isinstance(x, _Outer) for x in inputs):
        return None
    first = inputs[0]
    if op.name == "add_any" and len({x.signature() for x in inputs}) == 1:
        return first._replace(
            left=jnp.concatenate([x.left for x in inputs], axis=1),
            right=jnp.concatenate([x.right for x in inputs], axis=1),
        )
    left, right, precision, _ = first
    swaps = op.name == "transpose" and tuple(op.params["permutation"]) == (1, 0)
    if swaps and (len(left), left.shape[2], right.shape[2]) == (1, *op.inputs[0].shape):
        # A precision is one algorithm, or a setting for each side.
        precision = precision[::-1] if isinstance(precision, tuple) else precision
        return first._replace(left=right, right=left, precision=precision)
    return None


def row_function(
    plan: Plan, signs: list[Array], deal: Deal
) -> Callable[[Int[Array, ""]], Float[Array, " n"]]:
    """The function from a bucket to Jᵀ times the signs in that bucket."""
    shared = dict(zip(plan.program.inputs, signs, strict=True))

    def read_shared(value: Value) -> Array:
        return shared[value] if value.constant is None else jnp.asarray(value.constant)

    for op in plan.shared:
        shared.update(zip(op.outputs, op(*map(read_shared, op.inputs)), strict=True))
    summed = {
        op.outputs[0]: [
            *map(_Operand, _by_point(op, sum_, [*map(read_shared, op.inputs)]))
        ]
        for op, sum_ in plan.repeated
        if sum_ is not None
    }
    # Behind the barrier, XLA's slow constant folder leaves the gathers alone.
    bucket_of, tables = jax.lax.optimization_barrier(deal)

    def row(bucket: Int[Array, ""]) -> Float[Array, " n"]:
        own: dict[Value, Array | _Outer] = {}
        places = {name: table[bucket] for name, table in tables.items()}

        def read(value: Value) -> Array:
            if value.constant is not None:
                return value.constant
            if value in shared:
                mine = bucket_of[plan.labels[value]] == bucket
                return jnp.where(mine, shared[value], jnp.zeros((), value.dtype))
            if isinstance(x := own[value], _Outer):
                x = own[value] = x.multiplied().reshape(value.shape)
            return x

        for op, contraction in plan.repeated:
            if contraction is not None:
                mine = places[contraction.labels.tobytes()]
                outputs = [_contract(op, summed[op.outputs[0]], mine)]
            elif outer := _combine(op, [own.get(value) for value in op.inputs]):
                outputs = [outer]
            else:
                outputs = op(*map(read, op.inputs))
            own.update(zip(op.outputs, outputs, strict=True))
        return ravel([read(value) for value in plan.program.outputs])

    return row
