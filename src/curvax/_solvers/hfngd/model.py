"""The residual function at one iterate, on flat vectors."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._bounds import Box, Mask
from ..._devices import Devices
from ..._operators.gauss_newton import GaussNewtonLinearOperator
from ..._operators.jacobian import flat_products, linearise
from ..._trees import dtype_of, norm, precision, ravel, unravel
from ..._workarounds import compiled_once
from .budget import Budget

Scalar = Float[Array, ""]
Flag = Bool[Array, ""]
Count = Int[Array, ""]
Unknowns = Float[Array, " n"]
Residuals = Float[Array, " m"]


class Model(eqx.Module):
    """A residual function, linearised at one iterate. Its vectors are flat.

    **Attributes:**

    - `operator`: the `GaussNewtonLinearOperator`, on your pytrees and undamped.
    - `y`, `start`: the iterate, and the first one.
    - `residual`, `size`: r and ‖r‖.
    - `eps`: the precision of the coarsest unknown or residual.
    - `box`: the bounds, as flat `lower` and `upper`, or None.
    - `binding`: which unknowns are fixed, or pressed against a bound by the gradient.
        This step leaves them alone.
    """

    operator: GaussNewtonLinearOperator
    y: Unknowns
    start: Unknowns
    residual: Residuals
    size: Scalar
    eps: float = eqx.field(static=True)
    box: Box | None
    binding: Mask
    _aux: Any
    _fn: eqx.Partial
    _budget: Budget = eqx.field(static=True)
    _devices: Devices = eqx.field(static=True)
    _two_way: bool = eqx.field(static=True)

    def __init__(
        self,
        fn: Callable,
        y: PyTree[Array],
        args: Any,
        box: Box | None,
        start: Unknowns,
        memory: int,
    ):
        self._fn = eqx.Partial(lambda fn, args, y: fn(y, args), fn, args)
        linear = linearise(self._fn, y, memory)
        self._aux, self._two_way = linear.aux, linear.is_two_way()
        self._devices = devices = Devices((linear.value, args, y))
        self._budget = Budget.of(self._fn, linear, devices.count, memory)
        self.operator = GaussNewtonLinearOperator.from_jacobian(
            linear.jacobian(), residual=linear.value
        )
        self.y, self.start = devices.replicate(ravel(devices.replicate(y))), start
        self.residual = devices.replicate(ravel(linear.value).astype(dtype_of(y)))
        self.size = norm(self.residual)
        self.eps = precision((y, linear.value))
        self.box, self.binding = box, jnp.zeros(len(start), bool)
        if box is not None:
            self.binding = box.blocks(self.y, -self.pull(self.residual / self.unit))

    @property
    def unit(self) -> Scalar:
        """‖r‖, or one where that is zero."""
        return jnp.where(self.size > 0, self.size, 1)

    @property
    def typical(self) -> Unknowns:
        """The size of each unknown: the larger of its value and its start."""
        return jnp.maximum(jnp.abs(self.y), jnp.abs(self.start))

    def has_grown(self, factor: float) -> Flag:
        """Whether an unknown exceeds `factor` times its start, if that was not zero."""
        start = jnp.abs(self.start)
        return jnp.any((start > 0) & (jnp.abs(self.y) > factor * start))

    def unflatten(self, v: Unknowns) -> PyTree[Array]:
        """`v` as a pytree like the unknowns."""
        return unravel(self.operator.in_structure(), v)

    def _flat(self, tree: PyTree[Array]) -> Array:
        return self._devices.replicate(ravel(tree).astype(self.y.dtype))

    def free(self, v: Unknowns) -> Unknowns:
        """`v`, with zeros for the unknowns that are `binding`."""
        return v if self.box is None else jnp.where(self.binding, 0, v)

    def moved(self, change: Unknowns) -> Unknowns:
        """y + `change`, projected onto the bounds."""
        return self.y + change if self.box is None else self.box.add(self.y, change)

    def bent(self, change: Unknowns, bend: Unknowns | float) -> Unknowns:
        """`change` + `bend`, within the bounds and still on those that it reached."""
        if self.box is None:
            return change + bend
        room = self.box.around(self.y)
        return room.clip(jnp.where(room.touches(change), change, change + bend))

    def evaluate(self, change: Unknowns) -> Residuals:
        """The residual at y + `change`, projected onto the bounds."""

        def residual(y: Unknowns) -> Residuals:
            return self._flat(self._fn(self.unflatten(y))[0])

        return compiled_once(residual, self._devices.replicate(self.moved(change)))

    def loss_ratio(self, residual: Residuals) -> Scalar:
        """The loss of `residual` over the loss at `y`; infinite if not finite."""
        ratio = jnp.sum((residual / self.unit) ** 2)
        return jnp.where(jnp.isnan(ratio), jnp.inf, ratio)

    def push(self, v: Unknowns) -> Residuals:
        """Jv."""
        return flat_products(self.operator.jacobian)[0](v)

    def pull(self, w: Residuals) -> Unknowns:
        """Jᵀw."""
        return flat_products(self.operator.jacobian)[1](w)
