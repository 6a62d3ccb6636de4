"""What `train` hands back."""

import dataclasses
from typing import Any, Literal

import optimistix as optx
from jaxtyping import Array, PyTree

from .._solvers.hfngd.iteration import HFNGDState
from .._solvers.hfngd.verdicts import STOP, result_of
from .history import History
from .judging import Run
from .record import OUTCOME

Reason = Literal[
    "solver", "validation", "max_steps", "seconds", "callback", "interrupt", "error"
]

_MESSAGES: dict[Reason | None, str] = {
    None: "Training goes on.",
    "max_steps": "Stopped at `max_steps`. Raise it if the loss is still falling.",
    "seconds": "Stopped at `seconds`. Raise it if the loss is still falling.",
    "callback": "Stopped by the callback.",
    "interrupt": "Interrupted.",
    "error": "Stopped by an error in what `resample` returned.",
}
_ADVICE = [
    (optx.RESULTS.successful, STOP[STOP.converged]),
    (optx.RESULTS.nonfinite, STOP[STOP.nonfinite]),
    (
        optx.RESULTS.nonlinear_divergence,
        "Diverged: the solver stopped far above the least loss. Try a damped solver, "
        "such as `curvax.HFNGD()`, or shorter steps.",
    ),
    (
        optx.RESULTS.stagnation,
        "Stalled short of a minimum. The fit may be on a plateau or running off to "
        "infinity, so try another start. Or switch on float64, and look for a kink, "
        "noise or a wrong custom derivative in the residual.",
    ),
]


@dataclasses.dataclass(frozen=True)
class Training:
    """What `train` returns, and passes to its callback.

    **Attributes:**

    - `value`: the iterate of least loss, on unseen points if the run has any.
    - `loss`: its ½‖r‖² on the points that it was fitted to.
    - `result`: an optimistix code, which is `nonlinear_max_steps_reached` unless the
        solver or the loss on unseen points ended the run.
    - `reason`: what ended the run, or None while it goes on.
    - `history`: a list for each of `"step"`, `"seconds"`, `"loss"`, `"validation"`,
        `"metric"` and the solver's numerical statistics, with an entry for each step.
        Named parts have columns such as `"loss/boundary"` and `"metric/error"`.
    - `state`: the solver's state.
    - `validation_loss`, `outcome`: the loss of `value` on unseen points, and a
        `curvax.OUTCOME`. They are None if the run has no such points.
    """

    value: PyTree[Array]
    loss: float
    result: optx.RESULTS
    reason: Reason | None
    history: History
    state: Any
    validation_loss: float | None = None
    outcome: OUTCOME | None = None

    @property
    def message(self) -> str:
        """Why the run ended, and what to try."""
        if self.reason == "validation":
            return OUTCOME[self.outcome]
        if self.reason != "solver":
            return _MESSAGES[self.reason]
        verdict = (
            self.state.stats["stop"] if isinstance(self.state, HFNGDState) else None
        )
        if (
            verdict is not None
            and verdict != STOP.running
            and self.result == result_of(verdict)
        ):
            return STOP[verdict]
        known = (text for code, text in _ADVICE if self.result == code)
        return next(known, optx.RESULTS[self.result])


class TrainingError(ValueError):
    """`train` was given new points that it cannot use.

    **Attributes:** `run` is the `Training` up to then, with its best iterate.
    """

    def __init__(self, message: str, run: Training | None = None):
        super().__init__(message)
        self.run = run


def summary_of(run: Run, reason: Reason | None, history: History) -> Training:
    ended, record = reason in ("solver", "validation"), run.record
    return Training(
        value=run.best,
        loss=float(run.loss),
        result=run.result if ended else optx.RESULTS.nonlinear_max_steps_reached,
        reason=reason,
        history=history,
        state=run.position.state,
        validation_loss=float(record.unseen) if record else None,
        outcome=record.outcome if record else None,
    )
