"""Bounds on the unknowns: the options `lower` and `upper`, as two flat vectors."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, PyTree

from ._complex import Pair
from ._trees import ravel

Vector = Float[Array, " n"]
Mask = Bool[Array, " n"]


class Box(NamedTuple):
    """The points y with `lower` ≤ y ≤ `upper`."""

    lower: Vector
    upper: Vector

    def clip(self, y: Vector) -> Vector:
        return jnp.clip(y, self.lower, self.upper)

    def around(self, y: Vector) -> Box:
        """The changes to `y` that stay inside."""
        return Box(self.lower - y, self.upper - y)

    def add(self, y: Vector, change: Vector) -> Vector:
        """y + `change`, projected. One that reaches a bound lands exactly on it."""
        room = self.around(y)
        moved = jnp.where(change >= room.upper, self.upper, self.clip(y + change))
        return jnp.where(change <= room.lower, self.lower, moved)

    def blocks(self, y: Vector, direction: Vector) -> Mask:
        """Which unknowns are on a bound that `direction` leads through."""
        below, above = y <= self.lower, y >= self.upper
        return (below & (above | (direction < 0))) | (above & (direction > 0))

    def excludes(self, y: Vector) -> Mask:
        return (y < self.lower) | (y > self.upper)

    def touches(self, y: Vector) -> Mask:
        return (y <= self.lower) | (y >= self.upper)

    def fold(self, y: Vector) -> Vector:
        """`y`, brought inside by as far as it was outside, modulo the box's width."""
        nearest, width = self.clip(y), self.upper - self.lower
        return self.clip(
            nearest - jnp.where(width > 0, jnp.fmod(y - nearest, width), 0)
        )


def bounds_in(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The options that are bounds."""
    given = (options or {}).items()
    return {k: x for k, x in given if k in ("lower", "upper") and x is not None}


def box_of(options: Mapping[str, Any] | None, y: PyTree[Array]) -> Box | None:
    """The bounds in `options` on the real unknowns `y`, if there are any."""
    if not (bounds := bounds_in(options)):
        return None
    return Box(
        ravel(_spread(bounds.get("lower"), y, "lower", ())),
        ravel(_spread(bounds.get("upper"), y, "upper", ())),
    )


def _spread(bound: Any, y: PyTree[Array], side: str, path: tuple) -> PyTree[Array]:
    """`bound` as a pytree like `y`. A number, or None, stands for a whole subtree."""
    if y is None:
        return None
    if bound is None:
        bound = -math.inf if side == "lower" else math.inf
    misfit = ValueError(
        f"The {side} bound of `y0{jax.tree_util.keystr(path)}` is "
        f"{eqx.tree_pformat(bound)}, and that unknown is {eqx.tree_pformat(y)}. Pass "
        "one number, None, or the same pytree and shapes."
    )
    if isinstance(y, Pair) or eqx.is_array(y):
        try:
            bound = jnp.asarray(bound)
        except (TypeError, ValueError) as error:
            raise misfit from error
    if eqx.is_array(y) and not isinstance(y, Pair):
        if bound.shape not in ((), y.shape) or jnp.iscomplexobj(bound):
            raise misfit
        return jnp.broadcast_to(bound.astype(y.dtype), y.shape)

    def is_child(node: object) -> bool:
        return node is not y

    children, parent = jax.tree.flatten_with_path(y, is_leaf=is_child)
    if isinstance(y, Pair):
        parts = (bound.real, bound.imag) if jnp.iscomplexobj(bound) else (bound, bound)
    elif eqx.is_array_like(bound) and jnp.ndim(bound) == 0:
        parts = [bound] * len(children)
    else:
        try:
            parts = parent.flatten_up_to(bound)
        except ValueError as error:
            raise misfit from error
    return parent.unflatten(
        _spread(part, child, side, path + step)
        for part, (step, child) in zip(parts, children, strict=True)
    )


@dataclasses.dataclass(frozen=True)
class _Messages(Sequence):
    """A message for each flattened unknown, written only when it is needed."""

    text: str
    leaves: tuple[tuple[str, tuple[int, ...]], ...]

    def __len__(self) -> int:
        return sum(math.prod(shape) for _, shape in self.leaves)

    def __getitem__(self, index: Any) -> Any:
        for name, shape in self.leaves:
            if index < math.prod(shape):
                place = ", ".join(map(str, np.unravel_index(index, shape)))
                return self.text.format(f"{name}[{place}]" if shape else name)
            index -= math.prod(shape)
        raise IndexError(index)


def checked_order[Tree](box: Box | None, y: Tree, name: str) -> Tree:
    """`y`, or an error that names an unknown whose bounds leave it no room."""
    text = (
        "The lower bound of `{}` is above its upper bound, or one of them is NaN. Pass "
        "None or an infinity for no bound."
    )
    return y if box is None else _unless(~(box.lower <= box.upper), text, y, name)


def checked_inside(box: Box | None, y: PyTree[Array], name: str) -> PyTree[Array]:
    """`y`, or an error that names an unknown whose bounds it does not keep."""
    if box is None:
        return y
    text = "`{}` is outside its bounds. Move it between them, or onto one."
    return _unless(box.excludes(ravel(y)), text, checked_order(box, y, name), name)


def _unless[Tree](bad: Mask, text: str, y: Tree, name: str) -> Tree:
    leaves = tuple(
        (name + jax.tree_util.keystr(path), x.shape)
        for path, x in jax.tree.leaves_with_path(y)
    )
    messages, first = _Messages(text, leaves), jnp.argmax(bad)
    if isinstance(bad, Tracer):
        return eqx.branched_error_if(y, jnp.any(bad), first, messages)
    if jnp.any(bad):
        raise ValueError(messages[int(first)])
    return y
