"""How each primitive moves labels. A missing rule costs time, never correctness."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from .labels import Labels, Points
from .program import Operation, Value


class Contraction(NamedTuple):
    """A sum over points: `axis` of input number `operand`, labelled by `labels`."""

    operand: int
    axis: int
    labels: Labels


# The labels of the inputs that depend on the signs, by position.
Known = dict[int, Labels]
# The outputs' labels, a sum over points, or None where points mix in another way.
Outcome = list[Labels] | Contraction | None


def _widen(labels: Labels, shape: tuple[int, ...], axes: list[int]) -> Labels:
    """`labels` at full length along `axes`."""
    full = [shape[a] if a in axes else n for a, n in enumerate(labels.shape)]
    return np.broadcast_to(labels, full)


def _move(
    points: Points, labels: Labels, kept: dict[int, int], ndim: int
) -> Labels | None:
    """Carry axis a to `kept[a]` and mix the rest, unless that mixes the points."""
    mixed = [axis for axis in range(labels.ndim) if axis not in kept]
    if points.axis(labels) in mixed:
        return None
    shape = [1] * ndim
    for source, target in kept.items():
        shape[target] = labels.shape[source]
    order = sorted(kept, key=kept.__getitem__) + mixed
    return points.collapse(labels, mixed).transpose(order).reshape(shape)


def _by_axes(kept: Callable[[Operation, int], dict[int, int]]) -> Callable:
    """The rule for a sum of inputs, each of which keeps some axes whole."""

    def rule(points: Points, op: Operation, known: Known) -> Outcome:
        ndim = len(op.outputs[0].shape)
        moved = [_move(points, x, kept(op, i), ndim) for i, x in known.items()]
        parts = [part for part in moved if part is not None]
        joined = points.join(parts) if len(parts) == len(moved) else None
        return None if joined is None else [joined]

    return rule


def _summing(kept: Callable[[Operation, int], dict[int, int]]) -> Callable:
    """The rule for an operation that sums over the axes that it does not keep."""

    def rule(points: Points, op: Operation, known: Known) -> Outcome:
        ((operand, labels),) = known.items()
        axis = points.axis(labels)
        if axis is None or axis in kept(op, operand):
            return _by_axes(kept)(points, op, known)
        others = (a for a in range(labels.ndim) if a != axis)
        return Contraction(operand, axis, points.collapse(labels, others).ravel())

    return rule


def _in_order(axes: list[int]) -> dict[int, int]:
    return {axis: place for place, axis in enumerate(axes)}


def other_axes(op: Operation, operand: int, *dropped: int) -> list[int]:
    return [a for a in range(len(op.inputs[operand].shape)) if a not in dropped]


def _all_axes(op: Operation, operand: int) -> dict[int, int]:
    return _in_order(other_axes(op, operand))


def _whole_axes(op: Operation, operand: int) -> dict[int, int]:
    sizes = zip(op.inputs[operand].shape, op.outputs[0].shape, strict=True)
    return {axis: axis for axis, (m, n) in enumerate(sizes) if m == n}


def _dot_axes(op: Operation, operand: int) -> dict[int, int]:
    contracted, batch = op.params["dimension_numbers"]
    free = [other_axes(op, i, *contracted[i], *batch[i]) for i in (0, 1)]
    start = len(batch[0]) + operand * len(free[0])
    return _in_order(batch[operand]) | {
        axis: start + place for place, axis in enumerate(free[operand])
    }


def _indexed_axes(op: Operation, dims: tuple, window: tuple[int, ...]) -> dict:
    """Operand axis -> axis of the windows, for what a gather or scatter takes whole."""
    window_dims, dropped, indexed, operand_batch, index_batch = dims
    pairs = zip(other_axes(op, 0, *dropped, *operand_batch), window_dims, strict=True)
    outer = [axis for axis in range(len(window)) if axis not in window_dims]
    return {
        a: b
        for a, b in pairs
        if a not in indexed and op.inputs[0].shape[a] == window[b]
    } | {a: outer[b] for a, b in zip(operand_batch, index_batch, strict=True)}


def _gather_axes(op: Operation, _: int) -> dict[int, int]:
    return _indexed_axes(op, op.params["dimension_numbers"], op.outputs[0].shape)


def _scatter_axes(op: Operation, operand: int) -> dict[int, int]:
    if operand == 0:
        return _all_axes(op, 0)
    whole = _indexed_axes(op, op.params["dimension_numbers"], op.inputs[2].shape)
    return {b: a for a, b in whole.items()}


def _pooling(points: Points, op: Operation, known: Known) -> Outcome:
    """Windows mix the pixels of an image, even along a side longer than the batch."""
    pads = op.params["padding"]
    names = "window_dimensions", "window_strides", "base_dilation"
    steps = zip(*(op.params.get(name, [1] * len(pads)) for name in names), strict=True)
    mixed = [a for a, each in enumerate(steps) if any(pads[a]) or set(each) != {1}]
    return [points.collapse(known[0], mixed)]


def summed_axes(conv: Operation) -> tuple[int, int]:
    """The axis of each input along which a convolution is a plain sum."""
    signals, weights, _ = conv.params["dimension_numbers"]
    return signals[1], weights[1]


def _convolution(points: Points, op: Operation, known: Known) -> Outcome:
    """A reverse pass has the cotangent as the signals, or else as the weights.

    The first goes on to the layer before. The second sums over the batch, and gives
    the gradient of the layer's own weights.
    """
    ((operand, labels),) = known.items()
    signals, _, out = op.params["dimension_numbers"]
    batch = summed_axes(op)[1] if operand else signals[0]
    shape = [1] * labels.ndim
    if labels.size == 1:
        return [labels]
    groups = op.params["feature_group_count" if operand else "batch_group_count"]
    if labels.shape[batch] == 1 or groups > 1:
        return None
    labels = points.collapse(labels, other_axes(op, operand, batch)).ravel()
    if operand and points.axis(labels) is not None:
        return Contraction(operand, batch, labels)
    shape[out[0]] = len(labels)
    return None if operand else [labels.reshape(shape)]


def _each(_: Points, op: Operation, known: Known) -> Outcome:
    """The rule for an operation that returns each of its inputs."""
    return [*known.values()] if len(known) == len(op.outputs) else None


def _reshape(_: Points, op: Operation, known: Known) -> Outcome:
    labels, old, new = known[0], op.inputs[0].shape, op.outputs[0].shape
    if op.params["dimensions"] is not None:
        labels = labels.transpose(op.params["dimensions"])
        old = tuple(old[axis] for axis in op.params["dimensions"])
    # The two shapes split into runs of equal size, and each run is reshaped alone.
    before = [math.prod(old[:axis]) for axis in range(len(old) + 1)]
    after = [math.prod(new[:axis]) for axis in range(len(new) + 1)]
    cuts = sorted(set(before) & set(after))
    old_run = np.searchsorted(cuts, before[:-1], side="right")
    new_run = np.searchsorted(cuts, after[:-1], side="right")
    varied = {run for run, n in zip(old_run, labels.shape, strict=True) if n > 1}
    labels = _widen(labels, old, [a for a, run in enumerate(old_run) if run in varied])
    shape = [n if run in varied else 1 for run, n in zip(new_run, new, strict=True)]
    return [labels.reshape(shape)]


def _take(labels: Labels, cuts: dict[int, slice]) -> Labels:
    whole = slice(None)
    index = (cuts.get(a, whole) if n > 1 else whole for a, n in enumerate(labels.shape))
    return np.asarray(labels[tuple(index)])


def _slice(_: Points, op: Operation, known: Known) -> Outcome:
    strides = op.params["strides"] or [1] * known[0].ndim
    cuts = map(
        slice,
        op.params["start_indices"],
        op.params["limit_indices"],
        strides,
        strict=True,
    )
    return [_take(known[0], dict(enumerate(cuts)))]


def _split(_: Points, op: Operation, known: Known) -> Outcome:
    ends = np.cumsum(op.params["sizes"])
    cuts = map(slice, ends - op.params["sizes"], ends, strict=True)
    return [_take(known[0], {op.params["axis"]: cut}) for cut in cuts]


def _unstack(_: Points, op: Operation, known: Known) -> Outcome:
    axis = op.params["axis"]
    cuts = (slice(i, i + 1) for i in range(len(op.outputs)))
    return [_take(known[0], {axis: cut}).squeeze(axis) for cut in cuts]


def _concatenate(points: Points, op: Operation, known: Known) -> Outcome:
    zeros = np.full([1] * len(op.inputs[0].shape), points.nothing)
    parts = [known.get(i, zeros) for i in range(len(op.inputs))]
    if op.name == "stack":
        axis, lengths = op.params["axis"], [1] * len(parts)
        parts = [np.expand_dims(part, axis) for part in parts]
    else:
        axis = op.params["dimension"]
        lengths = [value.shape[axis] for value in op.inputs]
    shape = [max(sizes) for sizes in zip(*(x.shape for x in parts), strict=True)]
    wide = [
        np.broadcast_to(part, (*shape[:axis], length, *shape[axis + 1 :]))
        for part, length in zip(parts, lengths, strict=True)
    ]
    return [np.concatenate(wide, axis)]


def _pad(points: Points, op: Operation, known: Known) -> Outcome:
    if 1 in known:
        return None
    labels, shape = known[0], op.inputs[0].shape
    for axis, (low, high, gap) in enumerate(op.params["padding_config"]):
        if low or high or gap:
            places = low + (gap + 1) * np.arange(shape[axis])
            inside = (places >= 0) & (places < op.outputs[0].shape[axis])
            source = np.moveaxis(_widen(labels, shape, [axis]), axis, 0)
            size = op.outputs[0].shape[axis], *source.shape[1:]
            padded = np.full(size, points.nothing)
            padded[places[inside]] = source[inside]
            labels = np.moveaxis(padded, 0, axis)
    return [labels]


_entrywise = _by_axes(_all_axes)

# Operations that cost no more than a copy of their input.
LIGHT: dict[str, Callable[[Points, Operation, Known], Outcome]] = {
    "add": _entrywise,
    "add_any": _entrywise,
    "sub": _entrywise,
    "neg": _entrywise,
    "select_n": _entrywise,
    "convert_element_type": _entrywise,
    "copy": _entrywise,
    "name": _entrywise,
    "pvary": _entrywise,
    "sharding_constraint": _entrywise,
    "layout_constraint": _entrywise,
    "device_put": _each,
    "optimization_barrier": _each,
    "real": _entrywise,
    "imag": _entrywise,
    "conj": _entrywise,
    "complex": _entrywise,
    "mul": _entrywise,
    "div": _entrywise,
    "broadcast_in_dim": _by_axes(
        lambda op, _: dict(enumerate(op.params["broadcast_dimensions"]))
    ),
    "transpose": _by_axes(lambda op, _: _in_order(op.params["permutation"])),
    "squeeze": _by_axes(
        lambda op, _: _in_order(other_axes(op, 0, *op.params["dimensions"]))
    ),
    "tile": _by_axes(_whole_axes),
    "rev": lambda _, op, known: [np.flip(known[0], op.params["dimensions"])],
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "concatenate": _concatenate,
    "stack": _concatenate,
    "pad": _pad,
}

RULES = LIGHT | {
    "dot_general": _summing(_dot_axes),
    "reduce_sum": _summing(
        lambda op, _: _in_order(other_axes(op, 0, *op.params["axes"]))
    ),
    "cumsum": _by_axes(
        lambda op, _: {a: a for a in other_axes(op, 0, op.params["axis"])}
    ),
    "fft": _by_axes(
        lambda op, _: _in_order(other_axes(op, 0)[: -len(op.params["fft_lengths"])])
    ),
    "conv_general_dilated": _convolution,
    "reduce_window_sum": _pooling,
    "select_and_scatter_add": _pooling,
    "dynamic_slice": _by_axes(_whole_axes),
    "dynamic_update_slice": _by_axes(_whole_axes),
    "gather": _by_axes(_gather_axes),
    "scatter": _by_axes(_scatter_axes),
    "scatter-add": _by_axes(_scatter_axes),
}

SUMS = {"add", "add_any"}
# These put one input, whose position this is, at places that are known at run time.
PLACINGS = {"scatter-add": 2, "dynamic_update_slice": 1}
# These are linear in either input, given the other.
_PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
# Any other operation with a rule moves or adds up its *terms*. They are all of its
# inputs, but for the divisors, conditions and indices that are left out here.
_TERMS = {
    "div": slice(1),
    "select_n": slice(1, None),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "gather": slice(1),
    "select_and_scatter_add": slice(1),
    "scatter": slice(None, None, 2),
    "scatter-add": slice(None, None, 2),
}


def _terms(op: Operation) -> range:
    return range(len(op.inputs))[_TERMS.get(op.name, slice(None))]


def gives_zero(op: Operation) -> bool:
    """Whether `op` is sure to return zeros when its varying inputs are zeros."""
    zero = [x.is_zero or x.varies for x in op.inputs]
    if op.name in _PRODUCTS:
        return any(zero)
    fills = op.params.get("mode") is jax.lax.GatherScatterMode.FILL_OR_DROP
    if op.name == "gather" and fills and op.params["fill_value"] != 0:
        return False
    return op.name in RULES and all(zero[i] for i in _terms(op))


def is_affine(op: Operation) -> bool:
    """Whether an operation that has a rule is affine in its varying inputs."""
    varying = op.varying()
    return len(varying) == 1 if op.name in _PRODUCTS else {*varying} <= {*_terms(op)}


def propagate(points: Points, op: Operation, labels: dict[Value, Labels]) -> Outcome:
    """Apply the rule of `op`, if it is affine in inputs that all have `labels`."""
    varying = op.varying()
    if not (
        op.name in RULES
        and is_affine(op)
        and all(x in labels for x in varying.values())
        and all(x.size for x in op.inputs + op.outputs)
    ):
        return None
    known = {i: points.tidy(labels[x]) for i, x in varying.items()}
    outcome = RULES[op.name](points, op, known)
    return [*map(points.tidy, outcome)] if isinstance(outcome, list) else outcome
