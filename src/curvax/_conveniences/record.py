"""How a run does on points that it is not fitted to, and when that ends it."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
from jaxtyping import Array, PyTree

from .._solvers.hfngd.model import Count, Flag, Scalar
from .._solvers.hfngd.verdicts import first_that_holds
from .._trees import dtype_of, precision, ravel, size_of
from .._workarounds import select
from .stepping import Position, half_square

# One loss is *far above* another at this ratio, which is ten in the residuals.
_FAR = 100
# A loss has fallen *little* until the residuals have halved.
_LITTLE = 0.25
# A *gain* lowers the loss by the first share, or a negligible loss by the second.
_GAIN, _LATE_GAIN = 1e-3, 0.2
# The steps to wait for a gain. A network can take hundreds to leave a plateau, but a
# run is on none if its loss is negligible, or if only its training loss still falls.
_PATIENCE, _SHORT_PATIENCE = 250, 20
# The wait also lasts for so many draws, and for one of so many parts of the whole run.
_DRAWS, _PARTS = 5, 4


class OUTCOME(eqx.Enumeration):
    """How a run with unseen points ended. `OUTCOME[outcome]` gives it in words."""

    running = "The loss on unseen points may still fall. Raise `max_steps` to go on."
    solver = "The solver ended the run, and its result holds."
    converged = (
        "Converged: the loss on unseen points is negligible, and falls only slowly."
    )
    levelled = (
        "Finished: the loss on unseen points has stopped falling. Unless that is the "
        "noise in the data, more points or a larger model may lower it."
    )
    stopped_early = (
        "Stopped early: later steps lowered the training loss alone, so the result is "
        "the iterate of least validation loss. To lower that, add data or weight "
        "decay, or pass `resample` if you can draw new points."
    )
    overfitted = (
        "Overfitted: the loss on unseen points is far above the training loss, so the "
        "model is wrong between its points. Draw new ones at every step with "
        "`resample`, use more of them, or add weight decay. The result is the iterate "
        "of least loss on unseen points."
    )
    stalled = (
        "Stalled: the loss on unseen points has stopped falling, and is still above a "
        "quarter of the first. Unless that is the noise in the data or the start was "
        "already trained, raise `patience`, rescale the problem or try another start."
    )


class Record(NamedTuple):
    """The iterate that has done best on unseen points, and the course of that loss."""

    best: PyTree[Array]
    fitted: Scalar  # Its loss on the points that it was fitted to,
    unseen: Scalar  # on the unseen points,
    drawn: Scalar  # and summed over the `draws` made since.
    draws: Count
    latest: Scalar  # The unseen loss of the latest iterate,
    mark: Scalar  # at the last gain,
    first: Scalar  # and at the start.
    negligible: Scalar
    unit: Scalar  # The unseen loss over the training loss, where nothing is overfitted.
    steps: Count
    idle: Count  # The steps since the last gain.
    age: Count  # The steps taken on the present points.
    wants_points: Flag
    outcome: OUTCOME

    def is_far(self, loss: Scalar, other: Scalar) -> Flag:
        return (loss > _FAR * other) & (loss > self.negligible)

    @property
    def least(self) -> Scalar:
        """The best iterate's unseen loss, unless later draws show that it was luck.

        A network can be wrong in a gap so narrow that most sets of points miss it.
        """
        draws = jnp.maximum(self.draws, 1).astype(self.drawn.dtype)
        mean = self.unit * self.drawn / draws
        return jnp.where(self.is_far(mean, self.unseen), mean, self.unseen)

    def result(self, solvers: optx.RESULTS) -> optx.RESULTS:
        """The nearest of optimistix's codes, given the solver's own."""
        codes, outcome = optx.RESULTS, self.outcome
        result = codes.where(outcome == OUTCOME.solver, solvers, codes.successful)
        stagnation = codes.promote(lx.RESULTS.stagnation)
        result = codes.where(outcome == OUTCOME.stalled, stagnation, result)
        overfitted = outcome == OUTCOME.overfitted
        return codes.where(overfitted, codes.nonlinear_divergence, result)


class Residuals(NamedTuple):
    """One iterate's residuals on the training points and on the unseen ones."""

    fitted: PyTree[Array]
    unseen: PyTree[Array]


@eqx.filter_jit
def first_record(
    best: PyTree[Array],
    at_best: Residuals,
    at_start: Residuals,
    rtol: float | None = None,
) -> Record:
    """Residuals are negligible at `rtol` times the first, by default at eps^⅓."""
    dtype, none = dtype_of(best), jnp.int32(0)
    fitted, unseen, first_fitted, first = (
        half_square(x).astype(dtype) for x in (*at_best, *at_start)
    )
    # The median, so that a few heavy rows do not make the others look negligible.
    squares = ravel(at_start.unseen).astype(dtype) ** 2
    typical = jnp.nan_to_num(jnp.nanmedian(jnp.where(squares > 0, squares, jnp.nan)))
    tolerance = precision((best, at_start)) ** (2 / 3) if rtol is None else rtol**2
    # The loss may be a sum over the points or a mean, and the start shows which.
    sizes = sorted([1, len(squares) / size_of(at_start.fitted)])
    return Record(
        best=best,
        fitted=fitted,
        unseen=unseen,
        drawn=jnp.zeros((), dtype),
        draws=none,
        latest=unseen,
        mark=unseen,
        first=first,
        negligible=tolerance * typical * len(squares) / 2,
        unit=jnp.clip(jnp.nan_to_num(first / first_fitted), *sizes),
        steps=none,
        idle=none,
        age=none,
        wants_points=jnp.array(True),
        outcome=OUTCOME.running,
    )


@eqx.filter_jit
def after_draw(record: Record, residual: PyTree[Array]) -> Record:
    """`residual` is that of the best iterate on the new points."""
    drawn = record.drawn + half_square(residual).astype(record.drawn.dtype)
    record = record._replace(drawn=drawn, draws=record.draws + 1, age=jnp.int32(0))
    return record._replace(mark=jnp.maximum(record.mark, record.least))


class Rule(eqx.Module):
    """When the loss on unseen points has stopped falling, and what that means.

    `every` is the most steps on one draw, or None for fixed points. `pace` is how many
    of the solver's steps count as one Gauss-Newton step.
    """

    every: int | None
    patience: int | None
    pace: int

    @eqx.filter_jit
    def after_step(
        self, record: Record, position: Position, residual: PyTree[Array]
    ) -> Record:
        """`residual` is that of `position.best` on the unseen points."""
        loss = half_square(residual).astype(record.unseen.dtype)
        share = jnp.where(loss <= record.negligible, _LATE_GAIN, _GAIN)
        gained = loss < (1 - share) * record.mark
        leader = record._replace(
            best=position.best,
            fitted=position.loss,
            unseen=loss,
            drawn=jnp.zeros_like(loss),
            draws=jnp.int32(0),
        )
        record = select(loss < record.least, leader, record)._replace(
            latest=loss,
            mark=jnp.where(gained, loss, record.mark),
            steps=record.steps + 1,
            idle=jnp.where(gained, 0, record.idle + 1),
            age=record.age + 1,
        )
        if self.every is None:
            return record._replace(outcome=self._on_fixed_points(record, position))
        return record._replace(
            wants_points=position.done | (record.age >= self.every),
            outcome=self._on_fresh_points(record, position),
        )

    def _has_waited(self, record: Record, briefly: Flag) -> Flag:
        if self.patience is not None:
            return record.idle >= self.patience
        steps = self.pace * jnp.where(briefly, _SHORT_PATIENCE, _PATIENCE)
        steps = jnp.maximum(steps, _DRAWS * (self.every or 0))
        return record.idle >= jnp.maximum(steps, record.steps // _PARTS)

    def _on_fresh_points(self, record: Record, position: Position) -> OUTCOME:
        """The solver's verdict holds for one draw, and only calls for the next."""
        least = record.least
        return first_that_holds(
            (position.result == optx.RESULTS.nonfinite, OUTCOME.solver),
            (~self._has_waited(record, least <= record.negligible), OUTCOME.running),
            (least <= record.negligible, OUTCOME.converged),
            (record.is_far(least, record.unit * record.fitted), OUTCOME.overfitted),
            (least > _LITTLE * record.first, OUTCOME.stalled),
            otherwise=OUTCOME.levelled,
        )

    def _on_fixed_points(self, record: Record, position: Position) -> OUTCOME:
        least, codes = record.least, optx.RESULTS
        negligible = least <= record.negligible
        overfits = record.is_far(record.latest, record.unit * position.loss)
        ended = position.done | self._has_waited(record, negligible | overfits)
        failed = position.result != codes.successful
        earlier = ~negligible & ((1 - _GAIN) * record.fitted > position.loss)
        return first_that_holds(
            (~ended, OUTCOME.running),
            (position.result == codes.nonfinite, OUTCOME.solver),
            (record.is_far(least, record.unit * record.fitted), OUTCOME.overfitted),
            (overfits & (least > _LITTLE * record.first), OUTCOME.overfitted),
            (earlier & ~failed & (least >= record.first), OUTCOME.stalled),
            (overfits | (earlier & ~failed), OUTCOME.stopped_early),
            (position.done, OUTCOME.solver),
            (negligible, OUTCOME.converged),
            (least >= record.first, OUTCOME.stalled),
            otherwise=OUTCOME.levelled,
        )
