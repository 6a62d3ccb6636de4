"""A run that keeps the iterate which does best on unseen points."""

from typing import NamedTuple

import equinox as eqx
import optimistix as optx
from jaxtyping import Array, PyTree

from .._checks import check_count
from .._solvers.hfngd.model import Scalar
from .._solvers.hfngd.solver import HFNGD
from .record import OUTCOME, Record, Residuals, Rule, after_draw, first_record
from .stepping import Position, Stepper

# A minimiser's steps are cheaper than a Gauss-Newton solver's, and gain less.
_MINIMISERS_PACE = 10


class Run(NamedTuple):
    """All that a step changes, replaced at once so that Ctrl-C cannot split it.

    `args` are the present training points. With no unseen ones, `record` is None.
    """

    position: Position
    args: PyTree
    steps: int
    record: Record | None

    @property
    def best(self) -> PyTree[Array]:
        return (self.record or self.position).best

    @property
    def loss(self) -> Scalar:
        return self.record.fitted if self.record else self.position.loss

    @property
    def ended(self) -> Array:
        record = self.record
        return record.outcome != OUTCOME.running if record else self.position.done

    @property
    def result(self) -> optx.RESULTS:
        result = self.position.result
        return self.record.result(result) if self.record else result


class Judge(eqx.Module):
    """Evaluates iterates on `unseen`, which are `args` that no step is fitted to."""

    stepper: Stepper
    unseen: PyTree
    rule: Rule

    def __init__(
        self, stepper: Stepper, unseen: PyTree, every: int | None, patience: int | None
    ):
        if patience is not None:
            check_count(patience, "patience")
        minimises = isinstance(stepper.solver, optx.AbstractMinimiser)
        self.stepper, self.unseen = stepper, unseen
        self.rule = Rule(every, patience, _MINIMISERS_PACE if minimises else 1)

    def start(self, y0: PyTree[Array], best: PyTree[Array], args: PyTree) -> Record:
        """The record of a run that began at `y0`, and goes on from `best`."""

        def at(y: PyTree[Array]) -> Residuals:
            return Residuals(*(self.stepper.terms(y, x) for x in (args, self.unseen)))

        at_start, solver = at(y0), self.stepper.solver
        rtol = solver.residual_rtol if isinstance(solver, HFNGD) else None
        return first_record(best, at_start if best is y0 else at(best), at_start, rtol)

    def redrawn(self, run: Run, args: PyTree) -> Run:
        """`run` on new points, which first put its best iterate to the test."""
        assert run.record
        record = after_draw(run.record, self.stepper.terms(run.best, args))
        return Run(self.stepper.renew(run.position, args), args, run.steps, record)

    def judged(self, run: Run) -> tuple[Run, PyTree[Array]]:
        """`run` with its last step on record, and that step's unseen residuals."""
        assert run.record
        residual = self.stepper.terms(run.position.best, self.unseen)
        position = run.position._replace(y=None, state=None)
        record = self.rule.after_step(run.record, position, residual)
        return run._replace(record=record), residual
