"""Any optimistix solver as a few compiled functions, which keep the best iterate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import Array, Bool, Float, PyTree

from .._devices import Devices
from .._operators.losses import AbstractRobustLoss
from .._solvers.hfngd.solver import HFNGD, inside
from .._solvers.hfngd.verdicts import STOP
from .._solvers.objective import plain_residual
from .._trees import dtype_of, norm, ravel

Solver = optx.AbstractLeastSquaresSolver | optx.AbstractMinimiser
# Solvers whose state stays valid when the points change.
CARRY_OVER = HFNGD | optx.OptaxMinimiser
NO_TAGS: frozenset[object] = frozenset()
_flattened = jax.jit(ravel)


class Position(NamedTuple):
    """Where a run stands. `best` and `loss` refer to the present `args`."""

    y: PyTree[Array]
    state: Any
    best: PyTree[Array]
    loss: Float[Array, ""]
    done: Bool[Array, ""]
    result: optx.RESULTS


def half_square(residual: PyTree[Array]) -> Float[Array, ""]:
    return jnp.sum(ravel(residual) ** 2) / 2


class Stepper(eqx.Module):
    fn: Callable
    solver: Solver
    options: dict[str, Any]
    has_aux: bool

    def _residual(self, y: PyTree[Array], args: PyTree) -> tuple[PyTree[Array], Any]:
        return self.fn(y, args) if self.has_aux else (self.fn(y, args), None)

    def _loss(self, y: PyTree[Array], args: PyTree) -> tuple[Float[Array, ""], Any]:
        residual, aux = self._residual(y, args)
        return half_square(residual), aux

    def _objective(self) -> Callable:
        minimises = isinstance(self.solver, optx.AbstractMinimiser)
        return self._loss if minimises else self._residual

    def terms(self, y: PyTree[Array], args: PyTree) -> PyTree[Array]:
        """Real residuals, whose ½‖·‖² is the loss."""
        loss = ours.loss if (ours := inside(self.solver)) else None
        return _terms(self.fn, self.has_aux, loss, y, args)

    def residual(self, y: PyTree[Array], args: PyTree) -> Float[Array, " m"]:
        return _flattened(self.terms(y, args))

    @eqx.filter_jit
    def start(self, y: PyTree[Array], args: PyTree) -> Position:
        fn = self._objective()
        out, aux = eqx.filter_eval_shape(fn, y, args)
        state = self.solver.init(fn, y, args, self.options, out, aux, NO_TAGS)
        return self._first_position(y, args, state)

    def onward(self, position: Position) -> PyTree[Array]:
        """The iterate to take to new points.

        HFNGD may be uphill or at a restart, for reasons that end with the old points.
        """
        return position.best if isinstance(self.solver, HFNGD) else position.y

    def renew(self, position: Position, args: PyTree) -> Position:
        """The position for going on with other `args`."""
        if isinstance(self.solver, CARRY_OVER):
            return self._carried_over(position, args)
        return self.start(self.onward(position), args)

    @eqx.filter_jit
    def _carried_over(self, position: Position, args: PyTree) -> Position:
        y, state = self.onward(position), position.state
        if isinstance(self.solver, HFNGD):
            state = self.solver.renew(y, state)
        return self._first_position(y, args, state)

    def _first_position(self, y: PyTree[Array], args: PyTree, state: Any) -> Position:
        # HFNGD's first step finds the loss at the start, which spares a compilation.
        loss = jnp.inf if isinstance(self.solver, HFNGD) else self._loss(y, args)[0]
        loss, fine = jnp.asarray(loss, dtype_of(y)), optx.RESULTS.successful
        return _settled(Position(y, state, y, loss, jnp.array(False), fine), args)

    @eqx.filter_jit
    def advance(self, position: Position, args: PyTree) -> tuple[Position, dict]:
        """One step, and the solver's statistics."""
        solver, fn, options = self.solver, self._objective(), self.options
        y, state, aux = solver.step(
            fn, position.y, args, options, position.state, NO_TAGS
        )
        done, result = solver.terminate(fn, y, args, options, state, NO_TAGS)
        value, _, stats = solver.postprocess(
            fn, y, aux, args, options, state, NO_TAGS, result
        )
        known = isinstance(solver, HFNGD)
        if known:  # That verdict only forestalls the cap of optimistix's loop.
            done &= stats["stop"] != STOP.cut_short
        loss = stats["loss"] if known else self._loss(value, args)[0]
        loss = loss.astype(position.loss.dtype)
        best, least = jax.tree.map(
            lambda new, old: jnp.where(loss <= position.loss, new, old),
            (value, loss),
            (position.best, position.loss),
        )
        finite = jnp.all(jnp.isfinite(ravel(y))) & jnp.isfinite(least)
        # A solver may come to rest far from the best iterate, which is then no minimum.
        apart = norm(ravel(value) - ravel(best)) > norm(ravel(best)) / 100
        codes = optx.RESULTS
        astray = done & (result == codes.successful) & ~(loss <= 1.01 * least) & apart
        result = codes.where(astray, codes.nonlinear_divergence, result)
        result = codes.where(finite, result, codes.nonfinite)
        done |= result != codes.successful
        return _settled(Position(y, state, best, least, done, result), args), stats


@eqx.filter_jit
def _terms(
    fn: Callable,
    has_aux: bool,
    loss: AbstractRobustLoss | None,
    y: PyTree[Array],
    args: PyTree,
) -> PyTree[Array]:
    """Apart from the solver, so that all runs of one problem share its compilation."""
    return plain_residual(fn(y, args)[0] if has_aux else fn(y, args), loss)


def _settled(position: Position, args: PyTree) -> Position:
    """With the same types and layout every time, so that nothing compiles again."""

    def strong(x: Array) -> Array:
        x = jnp.asarray(x)
        return x.astype(x.dtype) if x.weak_type else x

    arrays, rest = eqx.partition(position, eqx.is_array)
    arrays = jax.tree.map(strong, arrays)
    # A solver's state may hold an array for every point, which must stay divided.
    whole = Devices((args, position.y)).replicate(arrays._replace(state=None))
    return eqx.combine(whole._replace(state=arrays.state), rest)
