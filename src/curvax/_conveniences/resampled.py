"""Fresh points inside `optimistix.least_squares`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import Array, PRNGKeyArray, PyTree

from .._solvers.hfngd.model import Flag
from .inputs import check_solver
from .judging import Judge, Run
from .sampling import Resample, conformed, draw, interval, takes_model
from .stepping import Solver, Stepper


class _State(NamedTuple):
    run: Run
    stats: dict[str, Any]


class Resampled(optx.AbstractLeastSquaresSolver):
    """A solver that trains on fresh points, as `train` does with `resample`.

    No step is fitted to the `args` of the solve. It returns the iterate of least loss
    on them, and ends when that loss has stopped falling, which can take more than
    optimistix's default of 256 steps.

    **Arguments:**

    - `solver`: any least-squares solver or minimiser.
    - `resample`, `resample_every`, `patience`, `key`: as in `train`, but JAX must be
        able to trace `resample`.

    **Statistics:** the solver's, and `"outcome"`, a `curvax.OUTCOME`. `"loss"` and
    `"validation"` are the result's loss on its own draw and on `args`.
    """

    solver: Solver
    resample: Resample
    resample_every: int | None = eqx.field(default=None, kw_only=True)
    patience: int | None = eqx.field(default=None, kw_only=True)
    key: PRNGKeyArray | None = eqx.field(default=None, kw_only=True)

    def __check_init__(self) -> None:
        check_solver(self.solver)
        takes_model(self.resample)
        interval(self.solver, self.resample_every)

    @property
    def rtol(self) -> float:
        return self.solver.rtol

    @property
    def atol(self) -> float:
        return self.solver.atol

    @property
    def norm(self) -> Callable:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.solver.norm

    def _judge(self, fn: Callable, args: PyTree, options: dict[str, Any]) -> Judge:
        stepper = Stepper(fn, self.solver, options, True)
        every = interval(self.solver, self.resample_every)
        return Judge(stepper, args, every, self.patience)

    def init(
        self,
        fn: Callable,
        y: PyTree[Array],
        args: PyTree,
        options: dict[str, Any],
        f_struct: PyTree[jax.ShapeDtypeStruct],
        aux_struct: PyTree[jax.ShapeDtypeStruct],
        tags: frozenset[object],
    ) -> _State:
        judge = self._judge(fn, args, options)
        position = judge.stepper.start(y, args)
        _, stats = eqx.filter_eval_shape(judge.stepper.advance, position, args)
        run = Run(position, args, 0, judge.start(y, y, args))
        return _State(run, jax.tree.map(jnp.zeros_like, stats))

    def step(
        self,
        fn: Callable,
        y: PyTree[Array],
        args: PyTree,
        options: dict[str, Any],
        state: _State,
        tags: frozenset[object],
    ) -> tuple[PyTree[Array], _State, Any]:
        judge, old = self._judge(fn, args, options), state.run
        record = old.record
        assert record

        def redrawn() -> list[Array]:
            onward = judge.stepper.onward(old.position)
            points = conformed(
                args, draw(self.resample, self.key, record.steps, onward)
            )
            return _arrays(judge.redrawn(old, points))

        arrays = jax.lax.cond(record.wants_points, redrawn, lambda: _arrays(old))
        run = _with_arrays(old, arrays)
        position, stats = judge.stepper.advance(run.position, run.args)
        run, _ = judge.judged(run._replace(position=position))
        state = _with_arrays(state, _arrays(_State(run, stats)))
        return run.best, state, fn(y, args)[1]

    def terminate(
        self,
        fn: Callable,
        y: PyTree[Array],
        args: PyTree,
        options: dict[str, Any],
        state: _State,
        tags: frozenset[object],
    ) -> tuple[Flag, optx.RESULTS]:
        run, codes = state.run, optx.RESULTS
        assert run.record
        blind = ~jnp.isfinite(run.record.first)  # No iterate could be judged.
        return run.ended | blind, codes.where(blind, codes.nonfinite, run.result)

    def postprocess(
        self,
        fn: Callable,
        y: PyTree[Array],
        aux: Any,
        args: PyTree,
        options: dict[str, Any],
        state: _State,
        tags: frozenset[object],
        result: optx.RESULTS,
    ) -> tuple[PyTree[Array], Any, dict[str, Any]]:
        record = state.run.record
        assert record
        own = {
            "loss": record.fitted,
            "validation": record.unseen,
            "outcome": record.outcome,
        }
        return record.best, fn(record.best, args)[1], state.stats | own


def _arrays(tree: PyTree) -> list[Array]:
    return jax.tree.leaves(eqx.filter(tree, eqx.is_array))


def _with_arrays(tree: PyTree, arrays: list[Array]) -> PyTree:
    """`tree` with other arrays. A fresh start may trace an equal jaxpr anew."""
    old, rest = eqx.partition(tree, eqx.is_array)
    return eqx.combine(jax.tree.structure(old).unflatten(arrays), rest)
