"""Read a jaxpr as a `Program`, stepping into its calls and its loops."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, PyTree

from .._trees import Structure
from .._workarounds import chunk_entries
from .program import Operation, Program, Value
from .rules import RULES, SUMS, gives_zero, is_affine

# Calls to step into, with the parameter that holds the callee.
CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "remat2": "jaxpr",
}
# A scan within these limits, such as one over layers, is unrolled to show its batch.
_MAX_TRIPS, _MAX_UNROLLED_OPERATIONS = 16, 2000
# The most numbers that a CPU holds for the trips of a loop that it runs side by side.
LOOP_ENTRIES = 2**25
# A filter of one signal, with no more weights than this, is read as a stencil.
_MAX_TAPS = 9


def record(fn: Callable[[PyTree], PyTree], structure: Structure) -> Program:
    """The operations of `fn` that depend on its input; the others are run here."""
    inputs = [Value(leaf) for leaf in jax.tree.leaves(structure)]
    return _read(jax.make_jaxpr(fn)(structure), inputs)


def _read(closed: Any, arguments: list[Value], source: tuple = ()) -> Program:
    operations, setup = [], []

    def walk(closed: Any, arguments: list[Value], source: tuple) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        consts = getattr(closed, "consts", ())
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            values[var] = Value(var.aval, const)

        def read(atom: Any) -> Value:
            if not isinstance(atom, core.Literal):
                return values[atom]
            value = Value(atom.aval, atom.val)
            is_number = not value.shape and jnp.issubdtype(value.dtype, jnp.number)
            value.is_zero = is_number and not np.asarray(atom.val)
            return value

        for eqn in jaxpr.eqns:
            inputs = [read(atom) for atom in eqn.invars]
            outputs = [Value(var.aval) for var in eqn.outvars]
            here = eqn.source_info.traceback, *source
            op = Operation(eqn.primitive, eqn.params, inputs, outputs, here)
            if (inner := _expansion(op, eqn)) is not None:
                outputs = walk(inner, inputs, here)
            elif not op.varying():
                outputs = settled(op, setup)
            elif kept := only_term(op):
                outputs = [kept]
            else:
                operations.append(op)
            values.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    outputs = walk(closed, arguments, source)
    inputs = [*dict.fromkeys(x for x in arguments if x.varies)]
    return Program(inputs, operations, outputs, setup)


def settled(op: Operation, setup: list[Operation]) -> list[Value]:
    """The outputs of `op`, whose inputs do not vary. It runs now, or in `setup`."""
    if all(x.is_known for x in op.inputs):
        arrays = op(*(x.read({}) for x in op.inputs))
        outputs = [Value(*pair) for pair in zip(op.outputs, arrays, strict=True)]
    else:
        outputs = [Value(x, varies=False) for x in op.outputs]
        setup.append(op._replace(outputs=outputs))
    for value in outputs:
        value.is_zero = gives_zero(op)
    return outputs


def only_term(op: Operation) -> Value | None:
    """What `op` returns unchanged, if it merely adds zeros or changes a weak type."""
    terms = [x for x in op.inputs if not x.is_zero]
    if op.name not in {*SUMS, "convert_element_type"} or len(terms) != 1:
        return None
    (term,), (out,) = terms, op.outputs
    return term if (term.shape, term.dtype) == (out.shape, out.dtype) else None


def _expansion(op: Operation, eqn: Any) -> Any:
    """A jaxpr of simpler operations that does what `op` does, if that is of use."""
    # Zeros are followed into calls too, unless that would lose a derivative.
    zeros = any(x.is_zero for x in op.inputs) and op.name != "custom_jvp_call"
    if not (op.varying() or zeros):
        return None
    if op.name in CALLS:
        return op.params[CALLS[op.name]]
    avals = (atom.aval for atom in eqn.invars)
    if op.name == "scan" and _is_short(op):
        return jax.make_jaxpr(functools.partial(_unrolled, op))(*avals)
    if op.name == "conv_general_dilated" and _is_stencil(op):
        return jax.make_jaxpr(functools.partial(_by_taps, op))(*avals)
    return None


def scan_parts(scan: Any) -> tuple[slice, slice, slice]:
    """Where a scan's inputs are fixed, carried and stacked.

    `scan` is an `Operation`, or an equation. Its outputs are the carries, then stacks.
    """
    body = scan.params["jaxpr"]
    if isinstance(scan, Operation):
        sides = scan.inputs, scan.outputs
    else:
        sides = ([x.aval for x in xs] for xs in (scan.invars, scan.outvars))
    whole, carries = (
        sum(len(x.shape) == aval.ndim for x, aval in zip(outer, inner, strict=True))
        for outer, inner in zip(sides, (body.in_avals, body.out_avals), strict=True)
    )
    return slice(whole - carries), slice(whole - carries, whole), slice(whole, None)


def _is_short(scan: Operation) -> bool:
    trips, size = scan.params["length"], len(scan.params["jaxpr"].eqns)
    if not (0 < trips <= _MAX_TRIPS and trips * size <= _MAX_UNROLLED_OPERATIONS):
        return False
    # Unrolled, a few large chunks would all be held at once.
    large = trips * scan.entries() > 4 * chunk_entries(LOOP_ENTRIES)
    return not (large and scan.varying() and independent_trip(scan))


def _unrolled(scan: Operation, *arrays: Array) -> list[Array]:
    body, trips = scan.params["jaxpr"], range(scan.params["length"])
    fixed, carry, stacks = (arrays[part] for part in scan_parts(scan))
    stacks, produced = [jnp.unstack(x) for x in stacks], {}
    for trip in trips[::-1] if scan.params["reverse"] else trips:
        out = core.jaxpr_as_fun(body)(*fixed, *carry, *(x[trip] for x in stacks))
        carry, produced[trip] = out[: len(carry)], out[len(carry) :]
    columns = zip(*(produced[trip] for trip in trips), strict=True)
    return [*carry, *map(jnp.stack, columns)]


def _is_stencil(conv: Operation) -> bool:
    signal, weights = conv.inputs
    specs = conv.params["dimension_numbers"]
    counts = [
        x.shape[a] for x, s in zip(conv.inputs, specs, strict=False) for a in s[:2]
    ]
    few = 0 < weights.size <= _MAX_TAPS and signal.size and conv.outputs[0].size
    return bool(few) and set(counts) == {1} and not weights.varies


def _by_taps(conv: Operation, signal: Array, weights: Array) -> list[Array]:
    """The convolution as a sum of shifted copies of its one signal."""
    params, out = conv.params, conv.outputs[0]
    of_signal, of_weights, of_out = params["dimension_numbers"]
    signal = signal.astype(out.dtype).transpose(of_signal)[0, 0]
    weights = weights.astype(out.dtype).transpose(of_weights)[0, 0]
    pads = zip(params["padding"], params["lhs_dilation"], strict=True)
    config = [(*ends, step - 1) for ends, step in pads]
    signal = jax.lax.pad(signal, np.zeros((), out.dtype), config)
    strides = np.array(params["window_strides"])
    span = (np.array([out.shape[axis] for axis in of_out[2:]]) - 1) * strides + 1

    def term(tap: tuple[int, ...]) -> Array:
        start = np.array(tap) * params["rhs_dilation"]
        bounds = (x.tolist() for x in (start, start + span, strides))
        return weights[tap] * jax.lax.slice(signal, *bounds)

    total = functools.reduce(operator.add, map(term, np.ndindex(weights.shape)))
    return [total[None, None].transpose(np.argsort(of_out).tolist())]


class Trip(NamedTuple):
    """One trip of a scan that needs no other, as those of `lax.map` do.

    The program returns what the trip adds to each carry, and then a slice of each
    stacked output. It reads the scan's other inputs, and the `slices` of its stacks.
    """

    program: Program
    slices: dict[Value, Value]  # To the stack from each slice.
    starts: list[Value]  # The first values of the carries.


def _body(scan: Operation, carried: list[Value]) -> Trip:
    fixed, carries, stacks = scan_parts(scan)
    body, slices = scan.params["jaxpr"], {}
    for stack, aval in zip(scan.inputs[stacks], body.in_avals[stacks], strict=True):
        own = Value.zero(aval) if stack.is_zero else Value(aval, varies=stack.varies)
        slices[own] = stack
    program = _read(body, [*scan.inputs[fixed], *carried, *slices], scan.source)
    return Trip(program, slices, scan.inputs[carries])


def _free_body(scan: Operation) -> tuple[Trip, list[Value]]:
    """The body with carries that vary, and those carries."""
    carried = [Value(x) for x in scan.inputs[scan_parts(scan)[1]]]
    return _body(scan, carried), carried


def independent_trip(scan: Operation) -> Trip | None:
    """The trip of a scan that only adds to each carry, or leaves it as it is."""
    (program, _, starts), carried = _free_body(scan)
    readers, firsts = program.readers(), []
    for value, last, start in zip(carried, program.outputs, starts, strict=False):
        if value is last:
            firsts.append(start)
            continue
        while (
            len(ops := readers.get(value, ())) == 1 and ops[0] and ops[0].name in SUMS
        ):
            value = ops[0].outputs[0]
        if value is not last or len(ops) != 1:
            return None
        firsts.append(Value.zero(start))
    trip = _body(scan, firsts)
    added = (
        Value.zero(x) if first is start else x
        for x, first, start in zip(trip.program.outputs, firsts, starts, strict=False)
    )
    outputs = [*added, *trip.program.outputs[len(starts) :]]
    return trip._replace(program=trip.program._replace(outputs=outputs))


def is_linear(op: Operation) -> bool:
    """Whether `op` is sure to be linear in its varying inputs.

    A reverse pass is linear as a whole, but the steps of a custom rule need not be.
    """
    if op.name == "scan":
        trip, _ = _free_body(op)
        return _vanish(trip.starts) and is_linear_program(trip.program)
    if op.name == "cond":
        index, *operands = op.inputs
        branches = (_read(x, _stand_ins(operands)) for x in op.params["branches"])
        return not index.varies and all(map(is_linear_program, branches))
    return op.name in RULES and is_affine(op) and gives_zero(op)


def is_linear_program(program: Program) -> bool:
    return _vanish(program.outputs) and all(map(is_linear, program.operations))


def _vanish(values: list[Value]) -> bool:
    return all(x.varies or x.is_zero for x in values)


def _stand_ins(values: list[Value]) -> list[Value]:
    """Values like these, on which nothing is run."""
    return [Value.zero(x) if x.is_zero else Value(x, varies=x.varies) for x in values]
