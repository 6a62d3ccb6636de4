"""A sum over the batch, taken over the points of one bucket."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .program import Operation
from .rules import Contraction, other_axes, summed_axes


class Outer(NamedTuple):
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


class Operand(eqx.Module):
    """Held as a matrix, since XLA would copy it whole to gather from more axes."""

    matrix: Float[Array, "points size"]
    shape: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, array: Float[Array, "points ..."]) -> "Operand":
        return cls(
            array.reshape(len(array), math.prod(array.shape[1:])), array.shape[1:]
        )

    def take(
        self,
        places: Int[Array, " width"],
        weights: Float[Array, " width"] | None = None,
    ) -> Float[Array, "width ..."]:
        rows = self.matrix.at[places]
        rows = rows.get(mode="fill", fill_value=0, wrap_negative_indices=False)
        rows = rows if weights is None else rows * weights.astype(rows.dtype)[:, None]
        return rows.reshape(len(places), *self.shape)


def by_point(op: Operation, sum_: Contraction, arrays: list[Array]) -> list[Array]:
    """The operands of a contraction, with the point axis first."""
    if op.name == "reduce_sum":
        rest = tuple(axis for axis in op.params["axes"] if axis != sum_.axis)
        place = sum_.axis - sum(axis < sum_.axis for axis in rest)
        return [jnp.moveaxis(jnp.sum(arrays[0], rest), place, 0)]
    if op.name == "conv_general_dilated":
        return [*map(jnp.moveaxis, arrays, summed_axes(op), (0, 0), strict=True)]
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


def contract(
    op: Operation,
    operands: list[Operand],
    places: Int[Array, " width"],
    weights: Float[Array, " width"] | None,
) -> Array | Outer:
    taken = [operands[0].take(places, weights), *(x.take(places) for x in operands[1:])]
    if len(taken) == 1:
        return jnp.sum(taken[0], axis=0)
    if op.name == "conv_general_dilated":
        return op(*map(jnp.moveaxis, taken, (0, 0), summed_axes(op), strict=True))[0]
    left, right = (
        jnp.moveaxis(x, 0, 1).reshape(x.shape[1], -1, x.shape[3]) for x in taken
    )
    settings = op.params["precision"], op.params["preferred_element_type"]
    return Outer(left, right, *settings)


def combine(op: Operation, inputs: list) -> Outer | None:
    """The result of `op` on unmultiplied products, if that can stay unmultiplied."""
    if not all(isinstance(x, Outer) for x in inputs):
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
