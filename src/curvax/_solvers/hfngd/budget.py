"""What a step holds besides its preconditioner, and what that leaves of the budget."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from ..._checks import check_fits
from ..._footprint import working_bytes
from ..._operators.jacobian import Linear, bytes_of
from ..._trees import dtype_of, size_of, structure_of

# Vectors in the solver's loops, of the unknowns' size and of the residuals'.
_UNKNOWN_VECTORS, _RESIDUAL_VECTORS = 48, 16


class Budget(NamedTuple):
    """Counts of numbers on each device."""

    memory: int  # The whole budget, in bytes.
    dtype: jnp.dtype
    per_product: int  # The linearisation, with an evaluation and a product.
    base: int  # That and the solver's vectors.

    @classmethod
    def of(cls, fn: Callable, linear: Linear, devices: int, memory: int) -> "Budget":
        inputs, outputs = linear.inputs, structure_of(linear.value)
        product = (
            (linear.pull, outputs) if linear.reverse_only else (linear.push, inputs)
        )
        working = bytes_of(linear.stored) + working_bytes(fn, inputs)
        working += working_bytes(*product)
        per_product = working // dtype_of(inputs).itemsize // devices
        vectors = _UNKNOWN_VECTORS * size_of(inputs)
        vectors += _RESIDUAL_VECTORS * size_of(outputs)
        return cls(memory, dtype_of(inputs), per_product, per_product + vectors)

    @property
    def spare(self) -> int:
        """The numbers that a policy may hold."""
        return self.memory // self.dtype.itemsize - self.base

    def check(self, entries: int = 0, what: str = "A step") -> None:
        """Refuse a step whose policy holds `entries` numbers, if that is too many."""
        cure = "Raise `HFNGD(memory=...)`, or use fewer points or more devices."
        check_fits(what, self.base + entries, self.dtype, cure, self.memory)
