"""A linear function as a flat list of primitive operations."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array


class Value:
    """An array in the program, which `varies` if it depends on the input.

    Any other is a `constant`, or is supplied when the program runs, as a loop's slices
    are. It may hold anything, unless the program itself shows that it `is_zero`.
    """

    def __init__(self, like: Any, constant: Array | None = None, varies: bool = True):
        self.shape: tuple[int, ...] = tuple(getattr(like, "shape", ()))
        self.dtype: Any = getattr(like, "dtype", None)
        self.size = math.prod(self.shape)
        self.constant, self.is_zero = constant, False
        self.varies = varies and constant is None

    @classmethod
    def zero(cls, like: Any) -> "Value":
        value = cls(like, varies=False)
        value.is_zero = True
        return value

    @property
    def is_known(self) -> bool:
        return self.constant is not None or self.is_zero

    def read(self, arrays: Mapping["Value", Array]) -> Array:
        if self.constant is not None:
            return self.constant
        return jnp.zeros(self.shape, self.dtype) if self.is_zero else arrays[self]


def total_size(values: Iterable[Value]) -> int:
    return sum(value.size for value in values)


class Operation(NamedTuple):
    primitive: core.Primitive
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    # Where it was written: its own traceback, then those of the calls around it.
    source: tuple = ()

    @property
    def name(self) -> str:
        return self.primitive.name

    def varying(self) -> dict[int, Value]:
        """The inputs that depend on the program's input, by position."""
        return {i: x for i, x in enumerate(self.inputs) if x.varies}

    def __call__(self, *arrays: Array) -> list[Array]:
        params = self.primitive.get_bind_params(self.params)
        out = self.primitive.bind(*arrays, **params)  # pyright: ignore
        return out if self.primitive.multiple_results else [out]

    def run(self, arrays: dict[Value, Array]) -> None:
        """Add its outputs to `arrays`."""
        outputs = self(*(x.read(arrays) for x in self.inputs))
        arrays.update(zip(self.outputs, outputs, strict=True))

    def _inner(self) -> Iterator["Operation"]:
        """The operations in a loop's body or a conditional's branches."""
        for jaxpr in core.jaxprs_in_params(self.params):
            for eqn in jaxpr.eqns:
                sides = (
                    [Value(x.aval) for x in xs] for xs in (eqn.invars, eqn.outvars)
                )
                yield Operation(eqn.primitive, eqn.params, *sides)  # pyright: ignore

    def work(self) -> int:
        """Roughly the number of multiply-adds or array entries touched."""
        work = max((value.size for value in self.inputs + self.outputs), default=0)
        if self.name == "dot_general":
            (contracted, _), _ = self.params["dimension_numbers"]
            inner = math.prod(self.inputs[0].shape[axis] for axis in contracted)
            return max(work, inner * self.outputs[0].size)
        if self.name == "conv_general_dilated":
            inner_axes = self.params["dimension_numbers"].rhs_spec[1:]
            inner = math.prod(self.inputs[1].shape[axis] for axis in inner_axes)
            return max(work, inner * self.outputs[0].size)
        trips = self.params["length"] if self.name == "scan" else 1
        return work + trips * sum(op.work() for op in self._inner())

    def entries(self) -> int:
        """Roughly the numbers that it writes, inner operations included."""
        return total_size(self.outputs) + sum(op.entries() for op in self._inner())


class Program(NamedTuple):
    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]
    # What comes first, and computes from supplied values alone.
    setup: Sequence[Operation] = ()

    def input_structure(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.inputs]

    def input_labels(self) -> dict[Value, np.ndarray]:
        """The number of each entry of the inputs, once they are flattened."""
        ends = np.cumsum([value.size for value in self.inputs], dtype=np.intp)
        return {
            value: np.arange(end - value.size, end).reshape(value.shape)
            for value, end in zip(self.inputs, ends, strict=True)
        }

    def constants(self) -> list[Array]:
        values = (x for op in self.operations for x in op.inputs)
        return [x.constant for x in values if x.constant is not None]

    def values(self) -> list[Value]:
        """All that vary, in the order in which they are made."""
        return [*self.inputs, *(x for op in self.operations for x in op.outputs)]

    def readers(self) -> dict[Value, list[Operation | None]]:
        """For each value, the operations that read it, and None for each output."""
        readers: dict[Value, list[Operation | None]] = {}
        for reader in (*self.operations, None):
            for value in self.outputs if reader is None else reader.inputs:
                readers.setdefault(value, []).append(reader)
        return readers

    def work(self) -> int:
        return sum(op.work() for op in self.operations)

    def peak_entries(self) -> int:
        """The most numbers that are alive at once while it runs."""
        alive, peak = set(self.outputs), total_size(self.outputs)
        for op in reversed([*self.setup, *self.operations]):
            alive.difference_update(op.outputs)
            alive.update(x for x in op.inputs if not x.is_known)
            peak = max(peak, total_size(alive) + op.entries())
        return peak

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        arrays = dict(zip(self.inputs, inputs, strict=True))
        for op in self.operations:
            op.run(arrays)
        return [x.read(arrays) for x in self.outputs]
