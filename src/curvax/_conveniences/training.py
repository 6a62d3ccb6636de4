"""A training loop for any optimistix least-squares solver."""

import contextlib
import dataclasses
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
import optimistix as optx
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree
from tqdm.auto import tqdm

from .._checks import real_arrays
from .._heap import shared_heap
from .._solvers.hfngd.solver import HFNGD
from .archive import PathLike
from .checkpoints import Store, settings_of
from .history import (
    Row,
    append,
    is_under,
    metrics,
    named_terms,
    numbers,
    term_losses,
)
from .inputs import (
    as_arrays,
    beside,
    check_settings,
    check_validation,
    for_noisy_data,
    laid_out,
    not_finite,
    widened,
    with_budget,
)
from .judging import Judge, Run
from .record import OUTCOME
from .results import Reason, Training, TrainingError, summary_of
from .sampling import Resample, conformed, draw, interval, takes_model
from .stepping import Solver, Stepper
from .team import Team

# The steps on one draw in a checkpoint of format 1, by default.
_FORMAT_1_INTERVAL = 250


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
    metric: Callable[[PyTree[Array]], ArrayLike | Mapping[str, Any]] | None = None,
    callback: Callable[[Training], bool | None] | None = None,
    resample: Resample | None = None,
    resample_every: int | None = None,
    validation: PyTree = None,
    patience: int | None = None,
    key: PRNGKeyArray | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    progress: bool = True,
) -> Training:
    """Minimise ½‖fn(y, args)‖² step by step, and return the best iterate.

    With `resample` or `validation`, that is the iterate of least loss on unseen points,
    and the run ends when this loss has stopped falling. Ctrl-C ends the run like any
    other stop. A failure to converge is a warning.

    **Arguments:**

    - `fn`, `solver`, `y0`, `args`, `options`, `has_aux`: as in
        `optimistix.least_squares`.
    - `max_steps`: the cap on steps, those before a resumption included.
    - `seconds`: the time budget of this call, which is checked after each step.
    - `metric`: a function from the best iterate to a number or a dict of numbers, for
        the history.
    - `callback`: called with a `Training` after each step. True stops the run.
    - `resample`: `resample(key)`, or `resample(key, y)` with the present iterate, gives
        new `args` of the same shapes. Every step is fitted to such a draw, and `args`
        are the unseen points. The keys come from `key`. A draw of other shapes, or on
        which the residual is not finite, raises a `TrainingError`.
    - `resample_every`: the most steps on one draw. The default is 1 for `HFNGD` and
        `OptaxMinimiser`. Others start afresh on each draw, so it is 10 for a
        least-squares solver and 100 for a minimiser.
    - `validation`: the unseen points, as `args` of any size. Without `resample`,
        the default control of `HFNGD` for a network is then `GradualControl()`.
    - `patience`: the steps to wait for the loss on unseen points to fall by 0.1%, or by
        20% once it is negligible, at `residual_rtol`² or eps^⅔ of the first. The
        default is 250, or 20 if it is negligible or if fixed points are overfitted, and
        ten times that for a minimiser. It is also at least five draws, and a quarter of
        the run.
    - `checkpoint`: a file to resume from if it exists, and to write after the first
        step, every `checkpoint_seconds`, at the end and on SIGTERM. It is locked
        meanwhile, and a file from another start or problem is refused.
    - `progress`: whether to show a progress bar and the final message.
    """
    began = time.perf_counter()
    check_settings(solver, max_steps, seconds, checkpoint, checkpoint_seconds)
    y0 = beside(args, real_arrays(y0, "y0"))
    settled = with_budget(solver, (fn, y0, args))
    if validation is not None and resample is None:
        settled = for_noisy_data(settled, y0)
    stepper = Stepper(fn, settled, options or {}, has_aux)
    args = args if resample is None else as_arrays(args)
    judge = _judge(stepper, y0, args, resample, resample_every, validation, patience)
    record = judge and judge.start(y0, y0, args)
    if judge and record and not np.isfinite(float(record.unseen)):
        name = "`args`" if validation is None else "`validation`"
        raise ValueError(not_finite(name, judge.unseen))
    run, history, store = Run(stepper.start(y0, args), args, 0, record), {}, None
    team = Team((fn, run))
    if checkpoint is not None:
        settings = settings_of(solver, options)
        store = Store(checkpoint, stepper, judge, settings, y0, args, team)
    named = named_terms(eqx.filter_eval_shape(stepper.terms, y0, args))

    def last_draw(steps: int, y: PyTree[Array]) -> PyTree:
        count = (steps - 1) // (resample_every or _FORMAT_1_INTERVAL)
        if resample is None or not count:
            return args
        return laid_out(args, conformed(args, draw(resample, key, count, y)))

    def refused(cause: str) -> TrainingError:
        kept = "The best iterate so far is this error's `run.value`"
        kept += ", and is in the checkpoint." if store and run.steps else "."
        return TrainingError(f"{cause} {kept}", summary_of(run, "error", history))

    def redrawn(judge: Judge, resample: Resample) -> Run:
        points = draw(resample, key, run.steps, stepper.onward(run.position))
        try:
            points = laid_out(args, conformed(args, points))
        except (TypeError, ValueError) as error:
            raise refused(str(error)) from None
        after = judge.redrawn(run, points)
        if after.record and not np.isfinite(float(after.record.drawn)):
            name = f"what `resample` returned for step {run.steps + 1}"
            raise refused(not_finite(name, points))
        return after

    def step() -> tuple[Run, Row]:
        now = run
        if judge and resample is not None and run.record and run.record.wants_points:
            now = redrawn(judge, resample)
        wide = dataclasses.replace(stepper, solver=widened(settled, now.position.state))
        position, stats = call(lambda: wide.advance(now.position, now.args))
        now = now._replace(position=position, steps=now.steps + 1)
        stats |= {"loss": position.loss, "step": now.steps}
        if named:
            stats |= term_losses("loss", stepper.terms(position.best, now.args))
        if judge:
            now, unseen = judge.judged(now)
            stats["validation"] = now.record and now.record.latest
            stats |= term_losses("validation", unseen) if named else {}
        row = numbers(stats)
        row["seconds"] = earlier + time.perf_counter() - began
        return now, row if metric is None else row | metrics(metric(now.best))

    held = store.held() if store else contextlib.nullcontext(lambda: False)
    memory = settled.memory if isinstance(settled, HFNGD) else None
    with held as terminated, shared_heap(run, memory) as call:
        if store and any(team.any(team.leads and store.path.exists())):
            run, history = store.load(run, last_draw)
        earlier = history.get("seconds", [0.0])[-1]
        saved_at, resumed_at = -np.inf, run.steps
        progress = progress and team.leads
        bar = _progress_bar(run.steps, progress)
        reason, stops, together = None, _Stops(), True
        try:
            bar.set_postfix_str("compiling")
            while not (reason := _reason(run, max_steps, stops)):
                after, row = step()
                append(history, row, run.steps)
                run = after
                bar.set_postfix_str(_shown(row), False)
                bar.update()
                now = time.perf_counter()
                # Processes whose clocks differ must still take the same steps.
                due, *flags = team.any(
                    now - saved_at >= checkpoint_seconds,
                    callback is not None
                    and bool(callback(summary_of(run, None, history))),
                    seconds is not None and now - began >= seconds,
                    terminated(),
                )
                stops = _Stops(*flags)
                if store and due:
                    store.save(run, history)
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
                    store.save(run, history)
        if store and together:
            team.any(True)  # No process reads the file, or ends, before it is written.

    training = summary_of(run, reason, history)
    if run.ended and run.result != optx.RESULTS.successful:
        warnings.warn(training.message, RuntimeWarning, stacklevel=2)
    elif progress:
        print(training.message)
    return training


def _judge(
    stepper: Stepper,
    y0: PyTree[Array],
    args: PyTree,
    resample: Resample | None,
    resample_every: int | None,
    validation: PyTree,
    patience: int | None,
) -> Judge | None:
    """The judge of a run that has unseen points."""
    unseen, every = args, None
    if resample is not None:
        takes_model(resample)
        every = interval(stepper.solver, resample_every)
    if validation is not None:
        # A float is traced in both or in neither, so `fn` can treat them alike.
        unseen = validation if resample is None else as_arrays(validation)
        check_validation(stepper, y0, args, unseen)
    if resample is not None or validation is not None:
        return Judge(stepper, unseen, every, patience)
    if patience is not None:
        raise ValueError(
            "`patience` is for the loss on unseen points. Pass `resample` or "
            "`validation` too."
        )
    return None


def _reason(run: Run, max_steps: int | None, stops: _Stops) -> Reason | None:
    if run.ended:
        judged = run.record and run.record.outcome != OUTCOME.solver
        return "validation" if judged else "solver"
    reasons: dict[Reason, bool] = {
        "interrupt": stops.terminated,
        "callback": stops.called_off,
        "max_steps": max_steps is not None and run.steps >= max_steps,
        "seconds": stops.late,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _progress_bar(steps: int, shown: bool) -> tqdm:
    """A terminal overwrites each update, but a file keeps them all."""
    pause = 0.1 if sys.stderr.isatty() else 30
    return tqdm(
        initial=steps,
        disable=not shown,
        mininterval=pause,
        miniters=1,
        bar_format="step {n}, {elapsed}{postfix}",
    )


def _shown(row: Row) -> str:
    names = (x for x in row if x in ("loss", "validation") or is_under(x, "metric"))
    return ", ".join(f"{x.removeprefix('metric/')} {row[x]:.2e}" for x in names)
