"""A user's problem as the solvers see it: plain least squares in real numbers."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
from jaxtyping import Array, PyTree

from .._complex import join, split
from .._operators.losses import AbstractRobustLoss


def plain_residual(residual: PyTree, loss: AbstractRobustLoss | None) -> PyTree[Array]:
    """Real residuals r with ½‖r‖² equal to the loss of `residual`."""
    real = split(residual, "fn(y, args)")
    return real if loss is None else loss.weigh(real)


class Objective(eqx.Module):
    """`fn`, between unknowns that are split into real pairs and plain residuals."""

    fn: Callable
    loss: AbstractRobustLoss | None

    def __call__(self, y: PyTree[Array], args: Any) -> tuple[PyTree[Array], Any]:
        out = self.fn(join(y), args)
        if not isinstance(out, tuple) or len(out) != 2:
            raise TypeError(
                "Called by hand, a solver needs `fn` to return (residual, aux). Pass "
                "`lambda y, args: (residuals(y, args), None)`."
            )
        return plain_residual(out[0], self.loss), out[1]
