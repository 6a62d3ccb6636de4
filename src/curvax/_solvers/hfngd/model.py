"""The residual function at one iterate, on flat vectors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..._devices import Devices
from ..._operators.jacobian import linearise
from ..._trees import (
    Structure,
    dtype_of,
    norm,
    precision,
    ravel,
    size_of,
    structure_of,
)
from .footprint import working_bytes
from .fusion import split

Scalar = Float[Array, ""]
Unknowns = Float[Array, " n"]
Residuals = Float[Array, " m"]


class Shape(NamedTuple):
    """What is known of a problem before its first step."""

    unknowns: int
    residuals: int
    dtype: jnp.dtype
    memory: int  # The bytes that a whole step may hold on each device.

    @property
    def is_fit(self) -> bool:
        """Whether the problem is taken for a curve fit, and not for a network."""
        return self.unknowns <= 32


class Model:
    """A residual function and its linearisation at `y`.

    **Attributes:** `y`, `residual` and its norm `size`; `unit`, the same but never
    zero; `eps`, the precision of the coarsest leaf; `linear`, the linearisation on
    pytrees; `shape`; and `devices`.
    """

    def __init__(self, fn: Callable, y: PyTree[Array], args: Any, memory: int):
        self._fn = lambda y: fn(y, args)
        self.linear = linearise(self._fn, y)
        self.devices = Devices((self.linear.value, args, y))
        self.outputs: Structure = structure_of(self.linear.value)
        self.shape = Shape(size_of(y), size_of(self.outputs), dtype_of(y), memory)
        self.y: Unknowns = self._flat(self.devices.replicate(y))
        self.residual: Residuals = self._flat(self.linear.value)
        self.size: Scalar = norm(self.residual)
        self.unit: Scalar = jnp.where(self.size > 0, self.size, 1)
        self.eps = precision((y, self.outputs))

    def _flat(self, tree: PyTree[Array]) -> Array:
        return self.devices.replicate(ravel(tree).astype(self.shape.dtype))

    @functools.cached_property
    def footprint(self) -> int:
        """The bytes of the linearisation, with an evaluation and a product."""
        linear = self.linear
        stored = sum(x.size * x.dtype.itemsize for x in linear.stored)
        forward, backward = (linear.push, linear.inputs), (linear.pull, self.outputs)
        product = working_bytes(*(backward if linear.reverse_only else forward))
        return stored + working_bytes(self._fn, linear.inputs) + product

    def evaluate(self, step: Unknowns) -> Residuals:
        """The residual at y + `step`."""
        return self._flat(self._fn(split(self.linear.inputs, self.y + step))[0])

    def push(self, v: Unknowns) -> Residuals:
        """Jv."""
        return self._flat(self.linear.push(split(self.linear.inputs, v)))

    def pull(self, w: Residuals) -> Unknowns:
        """Jᵀw."""
        tree = self.linear.pull(split(self.outputs, self.devices.replicate(w)))
        return self._flat(self.devices.replicate(tree))

    def loss_ratio(self, residual: Residuals) -> Scalar:
        """The loss of `residual` over the loss at `y`; infinite if not finite."""
        ratio = jnp.sum((residual / self.unit) ** 2)
        return jnp.where(jnp.isnan(ratio), jnp.inf, ratio)
