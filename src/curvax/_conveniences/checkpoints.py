"""What a checkpoint holds, and whether it belongs to the run that resumes it."""

import contextlib
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._bounds import bounds_in, box_of
from .._checks import real_arrays
from .._devices import placed_like
from .._trees import ravel
from .archive import PathLike, Reader, filled, gathered, opened, write
from .fingerprints import Fingerprint, fingerprint, same_point
from .history import History
from .judging import Judge, Run
from .migration import migrated, revision_of
from .ownership import deferred_sigterm, locked
from .record import Record
from .stepping import Position, Solver, Stepper
from .team import Team

# From the steps and the best iterate in a file of format 1 to its last step's `args`.
LastDraw = Callable[[int, PyTree[Array]], PyTree]


class _Unseen(NamedTuple):
    """What a file holds besides, if its run has unseen points."""

    record: Record | None
    best: PyTree[Array]  # On the present training points,
    points: PyTree  # which are stored if they were drawn.


class Store:
    """One run's checkpoint.

    A run is told from others by its start, and by the residual of its first `args` at
    the start and at the best iterate. The start alone may be special, as when a layer
    is zero. The best iterate is generic, lies in the residual's domain, and is where a
    change of the problem matters.
    """

    def __init__(
        self,
        path: PathLike,
        stepper: Stepper,
        judge: Judge | None,
        settings: str,
        y0: PyTree[Array],
        args: PyTree,
        team: Team,
    ):
        # Links to one file share its lock, and stay links.
        self.path = Path(path).resolve()
        self._stepper, self._settings, self._team = stepper, settings, team
        self._judge, self._rule = judge, judge and eqx.tree_pformat(judge.rule)
        self._solver = type(stepper.solver).__name__
        self._start, self._args = y0, args
        self._first = fingerprint(stepper, y0, args)

    @contextlib.contextmanager
    def held(self) -> Iterator[Callable[[], bool]]:
        """Keep other runs out, and yield a test of whether SIGTERM is waiting."""
        with deferred_sigterm() as terminated, locked(self.path, self._team):
            yield terminated

    @property
    def _resamples(self) -> bool:
        return self._judge is not None and self._judge.rule.every is not None

    def _fingerprints(self, best: PyTree[Array]) -> dict[str, Fingerprint]:
        at_best = fingerprint(self._stepper, best, self._args)
        prints = {"start": self._first, "best": at_best}
        if self._judge:
            unseen = self._judge.unseen
            same = unseen is self._args
            name = "fresh" if self._resamples else "fixed"
            prints[name] = at_best if same else fingerprint(self._stepper, best, unseen)
        return prints

    def _unseen(self, run: Run) -> _Unseen:
        points = run.args if self._resamples else None
        return _Unseen(run.record, run.position.best, points)

    def save(self, run: Run, history: History) -> None:
        """A write that fails is a warning, since the run itself is worth more."""
        if not np.isfinite(self._first.loss):
            return  # There is nothing to resume, and mended data would be refused.
        prints = self._fingerprints(run.best)
        header = {
            "solver": self._solver,
            "settings": self._settings,
            "rule": self._rule,
            "revision": revision_of(self._stepper.solver),
            "fingerprints": {name: x._asdict() for name, x in prints.items()},
            "history": history,
        }
        members = {
            "best": gathered(run.best),
            "start": gathered(self._start),
            "position": gathered(run.position._replace(best=None)),
        }
        if run.record:
            members["unseen"] = gathered(self._unseen(run))
        try:
            if self._team.leads:
                write(self.path, header, members)
        except OSError as error:
            warnings.warn(
                f"The checkpoint {self.path} was not written: {error}.",
                RuntimeWarning,
                stacklevel=3,
            )

    def load(self, like: Run, last_draw: LastDraw) -> tuple[Run, History]:
        """The stored run in place of one that has just started, and its history."""
        with opened(self.path) as reader:
            header = reader.header
            if header["solver"] != self._solver:
                cause = f"its solver is {header['solver']}, not {self._solver}"
                raise reader.mismatch(cause)
            best, history = reader.read("best", like.best), header["history"]
            like = like._replace(steps=len(history["step"]))
            self._adopt_start(reader, best)
            prints = self._fingerprints(best)
            if header["format"] == 1:
                latest = fingerprint(self._stepper, best, last_draw(like.steps, best))
                self._check_losses(reader, prints["best"], latest)
                same_points = True
            else:
                same_points = self._check_fingerprints(reader, prints)
            run = self._run(reader, like, best) if same_points else None
            judged = self._resamples and "unseen" in header["layouts"]
            fitted = reader.arrays("unseen")[".record.fitted"] if judged else None
        # The state describes the old points, and a verdict holds for the old settings.
        same_settings = self._has_settings(header) and header.get("rule") == self._rule
        # Other bounds may leave the state's iterates outside.
        bounded = bool(bounds_in(self._stepper.options))
        if run is None or ((bounded or run.ended) and not same_settings):
            position = self._stepper.start(best, self._args)
            record = self._record(best)
            if record and fitted is not None:  # `args` are not what it was fitted to.
                record = record._replace(fitted=placed_like(record.fitted, fitted))
            run = like._replace(position=position, record=record)
        loss = run.position.loss
        if not np.isfinite(float(loss)):  # A solver may leave it to its first step.
            loss = placed_like(loss, np.asarray(prints["best"].loss, loss.dtype))
        return run._replace(position=run.position._replace(loss=loss)), history

    def _record(self, best: PyTree[Array]) -> Record | None:
        return self._judge and self._judge.start(self._start, best, self._args)

    def _run(self, reader: Reader, like: Run, best: PyTree[Array]) -> Run | None:
        if "unseen" in reader.header["layouts"]:
            if reader.difference("unseen", self._unseen(like)):
                return None
            record, best, points = reader.read("unseen", self._unseen(like))
            args = points if self._resamples else self._args
            position = self._position(reader, like.position._replace(best=best), args)
            return Run(position, args, like.steps, record)
        position = self._position(reader, like.position._replace(best=best), like.args)
        record = self._record(best)
        record = record and record._replace(fitted=position.loss)
        return like._replace(position=position, record=record)

    def _has_settings(self, header: dict[str, Any]) -> bool:
        return _comparable(header["settings"]) == _comparable(self._settings)

    def _adopt_start(self, reader: Reader, best: PyTree[Array]) -> None:
        """To go on from the stored model is to go on with its run."""
        y0, self._start = self._start, reader.read("start", self._start)
        box = box_of(self._stepper.options, best)
        if box and any(box.excludes(ravel(y)).any() for y in (self._start, best)):
            raise reader.mismatch("its start or best iterate is outside these bounds")
        if not same_point(self._start, y0) and not same_point(best, y0):
            raise reader.mismatch("it started from another `y0`")
        self._first = fingerprint(self._stepper, self._start, self._args)

    def _check_fingerprints(
        self, reader: Reader, prints: dict[str, Fingerprint]
    ) -> bool:
        """Refuse another problem, and tell whether any unseen points are the same."""
        stored = {k: Fingerprint(**x) for k, x in reader.header["fingerprints"].items()}
        same = {k for k, x in stored.items() if k in prints and prints[k].matches(x)}
        for name in "start", "best":
            if name not in same:
                raise _other_problem(reader, name, stored[name].loss, prints[name].loss)
        return same == set(stored)

    def _check_losses(
        self, reader: Reader, at_best: Fingerprint, latest: Fingerprint
    ) -> None:
        """The same for format 1, which has two losses and no record of its draws."""
        header = reader.header
        if not self._first.has_loss(header["first_loss"]):
            raise _other_problem(
                reader, "start", header["first_loss"], self._first.loss
            )
        # Whatever draws a model was trained on, it should beat its start on `args`.
        trained = self._resamples and at_best.loss <= self._first.loss
        if not (trained or latest.has_loss(header["best_loss"])):
            raise _other_problem(reader, "best", header["best_loss"], latest.loss)

    def _position(self, reader: Reader, like: Position, args: PyTree) -> Position:
        """The stored position around `like.best`, with a state for today's solver."""
        solver, header = self._stepper.solver, reader.header
        stored, today = reader.arrays("position"), revision_of(solver)
        revision = header.get("revision", 0)
        difference = reader.difference("position", like._replace(best=None))
        current = today in (None, revision)
        if current and not difference:
            return filled(like, stored)
        # With the same settings, our own states differ only as the memory budget does.
        if difference and current and (today is None or not self._has_settings(header)):
            raise reader.mismatch(difference)
        fresh = self._stepper.start(like.best, args)
        outcome = {path: stored[path] for path in (".loss", ".done", ".result._value")}
        return filled(migrated(solver, revision, stored, fresh), outcome)


def settings_of(solver: Solver, options: dict[str, Any] | None) -> str:
    """All that a verdict depends on besides the problem, in words."""
    settings = (solver, options) if options else solver
    # A long array is printed in part, so the bounds' own bytes are summed up.
    bounds = b"".join(
        np.asarray(x).tobytes() for x in jax.tree.leaves(bounds_in(options))
    )
    text = eqx.tree_pformat(settings, short_arrays=False)
    return f"{text} {zlib.crc32(bounds)}" if bounds else text


def _comparable(settings: str) -> str:
    """Without the addresses of objects, which differ from process to process."""
    return re.sub(r" at 0x[0-9a-fA-F]+|\s", "", settings)


def _other_problem(reader: Reader, name: str, then: float, now: float) -> ValueError:
    point = "start" if name == "start" else "best iterate"
    return reader.mismatch(
        f"`fn` and `args` give other residuals (the loss at its {point} was "
        f"{then:.9g}, and is now {now:.9g})"
    )


def load_checkpoint(
    path: PathLike, like: PyTree[Array]
) -> tuple[PyTree[Array], History]:
    """The best iterate and the history in a checkpoint that `train` wrote.

    `like` is any pytree with the unknowns' structure, shapes and dtypes. The run may
    still be going on.
    """
    like = jax.tree.map(lambda x: jnp.zeros_like(x) if hasattr(x, "shape") else x, like)
    with opened(path) as reader:
        return reader.read("best", real_arrays(like, "like")), reader.header["history"]
