"""A linear function as a flat list of primitive operations."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, PyTree

from .._trees import Structure

# Calls to step into, with the parameter that holds the callee.
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "remat2": "jaxpr",
}
# A scan within these limits, such as one over layers, is unrolled to show its batch.
_MAX_TRIPS, _MAX_UNROLLED_OPERATIONS = 16, 2000


class Value:
    """An array in the program. `constant` is None if it depends on the input.

    A constant may hold anything, unless the program itself shows that it `is_zero`.
    """

    def __init__(self, like: Any, constant: Array | None = None):
        self.shape: tuple[int, ...] = tuple(getattr(like, "shape", ()))
        self.dtype: Any = getattr(like, "dtype", None)
        self.size = math.prod(self.shape)
        self.constant, self.is_zero = constant, False


class Operation(NamedTuple):
    primitive: core.Primitive
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]

    @property
    def name(self) -> str:
        return self.primitive.name

    def varying(self) -> dict[int, Value]:
        """The inputs that depend on the program's input, by position."""
        return {i: x for i, x in enumerate(self.inputs) if x.constant is None}

    def __call__(self, *arrays: Array) -> list[Array]:
        params = self.primitive.get_bind_params(self.params)
        out = self.primitive.bind(*arrays, **params)  # pyright: ignore
        return out if self.primitive.multiple_results else [out]

    def _inner(self) -> Iterator["Operation"]:
        """The operations in a loop's body or a conditional's branches."""
        for jaxpr in core.jaxprs_in_params(self.params):
            for eqn in jaxpr.eqns:
                sides = (
                    [Value(x.aval) for x in xs] for xs in (eqn.invars, eqn.outvars)
                )
                yield Operation(eqn.primitive, eqn.params, *sides)

    def work(self) -> int:
        """Roughly the number of multiply-adds or array entries touched."""
        work = max((value.size for value in self.inputs + self.outputs), default=0)
        if self.name == "dot_general":
            (contracted, _), _ = self.params["dimension_numbers"]
            inner = math.prod(self.inputs[0].shape[axis] for axis in contracted)
            return max(work, inner * self.outputs[0].size)
        trips = self.params["length"] if self.name == "scan" else 1
        return work + trips * sum(op.work() for op in self._inner())

    def entries(self) -> int:
        """Roughly the numbers that it writes, inner operations included."""
        inner = sum(op.entries() for op in self._inner())
        return inner + sum(value.size for value in self.outputs)


class Program(NamedTuple):
    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]

    def input_structure(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.inputs]

    def input_labels(self) -> dict[Value, np.ndarray]:
        """The number of each entry of the inputs, once they are flattened."""
        ends = np.cumsum([value.size for value in self.inputs])
        return {
            value: np.arange(end - value.size, end).reshape(value.shape)
            for value, end in zip(self.inputs, ends, strict=True)
        }

    def constants(self) -> list[Array]:
        values = (x for op in self.operations for x in op.inputs)
        return [x.constant for x in values if x.constant is not None]


def _is_short(scan: Operation) -> bool:
    trips, size = scan.params["length"], len(scan.params["jaxpr"].eqns)
    return 0 < trips <= _MAX_TRIPS and trips * size <= _MAX_UNROLLED_OPERATIONS


def _unrolled(scan: Operation) -> Callable[..., list[Array]]:
    body, trips = scan.params["jaxpr"], range(scan.params["length"])

    def unstacked(outer: list[Value], inner: list) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(len(value.shape) == aval.ndim for value, aval in pairs)

    # The inputs are constants, carries and stacks; the outputs carries and stacks.
    whole = unstacked(scan.inputs, body.in_avals)
    carries = unstacked(scan.outputs, body.out_avals)

    def run(*arrays: Array) -> list[Array]:
        fixed, carry = arrays[: whole - carries], arrays[whole - carries : whole]
        stacks, produced = [jnp.unstack(x) for x in arrays[whole:]], {}
        for trip in trips[::-1] if scan.params["reverse"] else trips:
            out = core.jaxpr_as_fun(body)(*fixed, *carry, *(x[trip] for x in stacks))
            carry, produced[trip] = out[:carries], out[carries:]
        columns = zip(*(produced[trip] for trip in trips), strict=True)
        return [*carry, *map(jnp.stack, columns)]

    return run


def record(
    fn: Callable[[PyTree], PyTree],
    structure: Structure,
    gives_zero: Callable[[Operation], bool],
) -> Program:
    """The operations of `fn` that depend on its input; the others are run here.

    `gives_zero` says whether one of those others is sure to return zeros.
    """
    operations = []

    def walk(closed: Any, arguments: list[Value]) -> list[Value]:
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
            operation = Operation(eqn.primitive, eqn.params, inputs, outputs)
            constants = [x.constant for x in inputs if x.constant is not None]
            varies = len(constants) < len(inputs)
            # Zeros are followed into calls too, unless that would lose a derivative.
            enter = varies or (
                any(x.is_zero for x in inputs) and operation.name != "custom_jvp_call"
            )
            if enter and operation.name in _CALLS:
                outputs = walk(eqn.params[_CALLS[operation.name]], inputs)
            elif enter and operation.name == "scan" and _is_short(operation):
                avals = (atom.aval for atom in eqn.invars)
                outputs = walk(jax.make_jaxpr(_unrolled(operation))(*avals), inputs)
            elif varies:
                operations.append(operation)
            else:
                for value, array in zip(outputs, operation(*constants), strict=True):
                    value.constant, value.is_zero = array, gives_zero(operation)
            values.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    inputs = [Value(leaf) for leaf in jax.tree.leaves(structure)]
    return Program(inputs, operations, walk(jax.make_jaxpr(fn)(structure), inputs))
