"""The damped linear problem of a step within bounds, by an active-set method."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..._bounds import Box, Mask
from ..._trees import reciprocal
from ..._workarounds import dot
from .model import Count, Flag, Residuals, Scalar, Unknowns

# The most solves on smaller faces of the box. The next step carries on from the last.
_FACES = 64
# A projected search shortens its step by this factor, until it is below `_SHORTEST`.
_SHRINK, _SHORTEST = 4, 1e-3


class Point(NamedTuple):
    change: Unknowns
    gain: Scalar  # ‖b‖² − ‖b + J·change‖², for a unit vector b.
    value: Scalar  # The damped objective, less its value at zero.


class _Face(NamedTuple):
    point: Point
    target: Unknowns  # The minimum on this face, if there were no other bounds.
    pinned: Mask
    solves: Count
    cg_steps: Count


def within_bounds(
    room: Box,
    b: Residuals,
    size: Scalar,
    first: Unknowns,
    weights: Unknowns,
    push: Callable[[Unknowns], Residuals],
    solve: Callable[[Residuals, Mask, Unknowns], tuple[Unknowns, Count]],
) -> tuple[Point, Count]:
    """A δ in `room` that lowers ‖Jδ + b‖² + ‖`weights`·δ‖², and the steps of CG.

    This is the minor iteration of Lin and Moré's TRON. From zero it searches along the
    projected path towards `first`, the minimum without bounds. It pins the unknowns
    that reach a bound, and has `solve` find the minimum over the others from there.
    Each round lowers the objective, and they end once that minimum is inside.
    `size` is ‖b‖.
    """
    unit = reciprocal(size)

    def at(change: Unknowns) -> Point:
        image, penalty = push(change), weights * change * unit
        gain = -dot(image * unit, (2 * b + image) * unit)
        return Point(change, gain, dot(penalty, penalty) - gain)

    def projected_search(start: Point, target: Unknowns) -> Point:
        way = target - start.change
        bound = jnp.where(way < 0, room.lower, room.upper)
        reach = jnp.where(room.excludes(target), (bound - start.change) / way, 1)
        # As far as the first bound, the objective is sure to fall.
        safe = jnp.min(reach)

        def shorter(carry: tuple[Scalar, Point]) -> tuple[Scalar, Point]:
            length = carry[0] / _SHRINK
            length = jnp.where(length < _SHORTEST, safe, jnp.maximum(length, safe))
            change = jnp.where(length == 1, target, start.change + length * way)
            landed = (reach < 1) & (reach <= length)
            return length, at(jnp.where(landed, bound, room.clip(change)))

        def too_long(carry: tuple[Scalar, Point]) -> Flag:
            return (carry[0] > safe) & ~(carry[1].value < start.value)

        begin = jnp.full_like(safe, _SHRINK), start
        return jax.lax.while_loop(too_long, shorter, begin)[1]

    def next_face(face: _Face) -> _Face:
        point = projected_search(face.point, face.target)
        pinned = face.pinned | room.blocks(point.change, face.target - point.change)

        def minimum() -> tuple[Unknowns, Count]:
            held = jnp.where(pinned, point.change, 0)
            change, cg_steps = solve(b + push(held), ~pinned, point.change - held)
            return jnp.where(pinned, held, change), cg_steps

        goes_on = jnp.any(pinned != face.pinned) & (face.solves < _FACES)
        target, cg_steps = jax.lax.cond(
            goes_on, minimum, lambda: (point.change, jnp.int32(0))
        )
        solves = jnp.where(goes_on, face.solves + 1, -1)
        return _Face(point, target, pinned, solves, face.cg_steps + cg_steps)

    zero, none = jnp.zeros_like(size), jnp.int32(0)
    origin = Point(jnp.zeros_like(first), zero, zero)
    solves = jnp.where(jnp.any(room.excludes(first)), none, -1)
    start = _Face(origin, first, jnp.zeros(len(first), bool), solves, none)
    end = jax.lax.while_loop(lambda face: face.solves >= 0, next_face, start)
    return end.point, end.cg_steps
