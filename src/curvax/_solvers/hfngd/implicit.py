"""Teach `optimistix.ImplicitAdjoint` what an `HFNGD` solve has minimised.

That adjoint is the default, and it differentiates the condition ∇½‖fn‖² = 0 without
asking the solver. With bounds, a robust loss or complex numbers, that is not the
condition which holds, and the derivative would be wrong in silence. optimistix has no
hook for this, so importing curvax wraps the adjoint's `apply`. Every other solve
passes through unchanged.
"""

from collections.abc import Callable

import jax
import lineax as lx
import optimistix as optx
from jaxtyping import PyTree

from ..._bounds import bounds_in, box_of
from ..._complex import is_complex, join, split
from ..._trees import detached
from ..adjoint import as_minimum
from ..objective import Objective
from .solver import inside

_their_apply = optx.ImplicitAdjoint.apply


def _apply(
    self: optx.ImplicitAdjoint,
    primal_fn: Callable,
    rewrite_fn: Callable,
    inputs: PyTree,
    tags: frozenset[object],
) -> PyTree:
    if ours := inside(inputs[1]):
        (fn, _, y0, args, options, *_), loss = inputs, ours.loss
        if loss or bounds_in(options) or any(map(is_complex, jax.tree.leaves(y0))):
            y, rest = _their_apply(self, primal_fn, rewrite_fn, detached(inputs), tags)
            y = split(y, "y")
            problem = Objective(fn, loss), args, box_of(options, y)
            # A bound can switch unknowns off, and the default LU cannot cope with that.
            default = isinstance(self.linear_solver, lx.AutoLinearSolver)
            solver = None if default else self.linear_solver
            return join(as_minimum(y, *problem, solver=solver)), rest
    return _their_apply(self, primal_fn, rewrite_fn, inputs, tags)


def install() -> None:
    optx.ImplicitAdjoint.apply = _apply
