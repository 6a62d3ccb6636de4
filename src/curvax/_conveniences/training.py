"""A training loop for any optimistix least-squares solver."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import numpy as np
import optimistix as optx
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree
from tqdm.auto import tqdm

from .._checks import real_arrays
from .._solvers.hfngd.iteration import HFNGDState
from .._solvers.hfngd.verdicts import STOP, result_of
from .archive import PathLike
from .checkpoints import History, Store, settings_of
from .inputs import (
    as_arrays,
    beside,
    check_interval,
    check_settings,
    redrawn,
    with_budget,
)
from .stepping import Position, Solver, Stepper
from .team import Team

Reason = Literal["solver", "max_steps", "seconds", "callback", "interrupt"]

_MESSAGES: dict[Reason | None, str] = {
    None: "Training goes on.",
    "max_steps": "Stopped at `max_steps`. Raise it if the loss is still falling.",
    "seconds": "Stopped at `seconds`. Raise it if the loss is still falling.",
    "callback": "Stopped by the callback.",
    "interrupt": "Interrupted.",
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

    - `value`, `loss`: the best iterate since the points last changed, and its ½‖r‖².
    - `result`: the solver's code if it ended the run, and otherwise
        `optimistix.RESULTS.nonlinear_max_steps_reached`.
    - `reason`: what ended the run, or None while it goes on.
    - `history`: a list for each of `"step"`, `"seconds"`, `"loss"`, `"metric"` and
        the solver's numerical statistics, with an entry for each step.
    - `state`: the solver's state.
    """

    value: PyTree[Array]
    loss: float
    result: optx.RESULTS
    reason: Reason | None
    history: History
    state: Any

    @property
    def message(self) -> str:
        """Why the run ended, and what to try."""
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


class _Run(NamedTuple):
    """All that a step changes, replaced at once so that Ctrl-C cannot split it."""

    position: Position
    args: PyTree
    steps: int


class _Stops(NamedTuple):
    """What has asked the run to end, on any of its processes."""

    called_off: bool = False
    late: bool = False
    terminated: bool = False


def train(
    fn: Callable,
    solver: Solver,
    y0: PyTree[ArrayLike],
    args: PyTree = None,
    options: dict[str, Any] | None = None,
    *,
    has_aux: bool = False,
    max_steps: int | None = 10_000,
    seconds: float | None = None,
    metric: Callable[[PyTree[Array]], ArrayLike] | None = None,
    callback: Callable[[Training], bool | None] | None = None,
    resample: Callable[[PRNGKeyArray], PyTree] | None = None,
    resample_every: int = 250,
    key: PRNGKeyArray | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    progress: bool = True,
) -> Training:
    """Minimise ½‖fn(y, args)‖² step by step, and return the best iterate.

    Ctrl-C ends the run like any other stop. A solver's failure is a warning.

    **Arguments:**

    - `fn`, `solver`, `y0`, `args`, `options`, `has_aux`: as in
        `optimistix.least_squares`.
    - `max_steps`: the cap on steps, those before a resumption included.
    - `seconds`: the time budget of this call, which is checked after each step.
    - `metric`: a function from the best iterate to a number, for the history.
    - `callback`: called with a `Training` after each step. True stops the run.
    - `resample`: a function from a key to new `args` of the same shapes, called
        after every `resample_every` steps. Its keys come from `key`.
    - `checkpoint`: a file to resume from if it exists, and to write after the first
        step, every `checkpoint_seconds`, at the end and on SIGTERM. It is locked
        meanwhile, and a file from another start or problem is refused.
    - `progress`: whether to show a progress bar and the final message.
    """
    began = time.perf_counter()
    check_settings(solver, max_steps, seconds, checkpoint, checkpoint_seconds)
    y0 = beside(args, real_arrays(y0, "y0"))
    budgeted = with_budget(solver, (fn, y0, args))
    stepper = Stepper(fn, budgeted, options or {}, has_aux)
    key = jax.random.key(0) if key is None else key
    if resample is not None:
        check_interval(solver, resample_every)
        args = as_arrays(args)

    def args_for(step: int) -> PyTree:
        if resample is None or step < resample_every:
            return args
        return redrawn(args, resample(jax.random.fold_in(key, step // resample_every)))

    run, history, store = _Run(stepper.start(y0, args), args, 0), {}, None
    team = Team((fn, run))
    if checkpoint is not None:
        store = Store(checkpoint, stepper, settings_of(solver, options), y0, args, team)

    def summary(reason: Reason | None) -> Training:
        now, capped = run.position, optx.RESULTS.nonlinear_max_steps_reached
        result = now.result if reason == "solver" else capped
        return Training(now.best, float(now.loss), result, reason, history, now.state)

    def step() -> tuple[_Run, dict[str, float]]:
        position, args, steps = run
        if resample is not None and steps and steps % resample_every == 0:
            args = args_for(steps)
            position = stepper.renew(position, args)
        position, stats = stepper.advance(position, args)
        row = _numbers({**stats, "loss": position.loss, "step": steps + 1})
        row["seconds"] = earlier + time.perf_counter() - began
        if metric is not None:
            row["metric"] = _number(metric(position.best))
        return _Run(position, args, steps + 1), row

    with store.held() if store else contextlib.nullcontext(lambda: False) as terminated:
        if store and any(team.any(team.leads and store.path.exists())):
            resamples = resample is not None
            position, latest, history = store.load(run.position, args_for, resamples)
            run = _Run(position, latest, len(history["step"]))
        earlier = history.get("seconds", [0.0])[-1]
        saved_at, resumed_at = -np.inf, run.steps
        progress = progress and team.leads
        bar = tqdm(initial=run.steps, unit=" steps", disable=not progress)
        reason, stops, together = None, _Stops(), True
        try:
            bar.set_postfix_str("compiling")
            while not (reason := _reason(run, max_steps, stops)):
                after, row = step()
                _record(history, row, run.steps)
                run = after
                shown = (f"{x} {row[x]:.2e}" for x in ("loss", "metric") if x in row)
                bar.set_postfix_str(", ".join(shown), False)
                bar.update()
                now = time.perf_counter()
                # Processes whose clocks differ must still take the same steps.
                due, *flags = team.any(
                    now - saved_at >= checkpoint_seconds,
                    callback is not None and bool(callback(summary(None))),
                    seconds is not None and now - began >= seconds,
                    terminated(),
                )
                stops = _Stops(*flags)
                if store and due:
                    store.save(run.position, run.args, history)
                    saved_at = time.perf_counter()
        except KeyboardInterrupt:
            reason, together = "interrupt", False
        finally:
            bar.close()
            for column in history.values():
                del column[run.steps :]
            # Also after an error in the user's functions, which then loses no work.
            if store and run.steps > resumed_at:
                with contextlib.suppress(KeyboardInterrupt):
                    store.save(run.position, run.args, history)
        if store and together:
            team.any(True)  # No process reads the file, or ends, before it is written.

    training = summary(reason)
    if reason == "solver" and training.result != optx.RESULTS.successful:
        warnings.warn(training.message, RuntimeWarning, stacklevel=2)
    elif progress:
        print(training.message)
    return training


def _reason(run: _Run, max_steps: int | None, stops: _Stops) -> Reason | None:
    reasons: dict[Reason, bool] = {
        "solver": bool(run.position.done),
        "interrupt": stops.terminated,
        "callback": stops.called_off,
        "max_steps": max_steps is not None and run.steps >= max_steps,
        "seconds": stops.late,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _numbers(stats: dict[str, Any]) -> dict[str, float]:
    numerical = {name: x for name, x in stats.items() if eqx.is_array_like(x)}
    arrays = {name: np.asarray(x) for name, x in numerical.items()}
    return {name: x.item() for name, x in arrays.items() if x.ndim == 0}


def _number(value: Any) -> float:
    if not eqx.is_array_like(value) or np.size(value) != 1:
        raise ValueError(
            f"`metric` returned {eqx.tree_pformat(value)}. Return one number, and "
            "record anything else in `callback`."
        )
    return float(np.asarray(value).item())


def _record(history: History, row: dict[str, float], steps: int) -> None:
    """Append a row. A column that a resumed run adds or drops is NaN meanwhile."""
    for name in history | row:
        if name not in history:
            history[name] = [np.nan] * steps
        history[name].append(row.get(name, np.nan))
