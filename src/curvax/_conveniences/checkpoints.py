"""What a checkpoint holds, and whether it belongs to the run that resumes it."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._checks import real_arrays
from .._devices import placed_like
from .archive import PathLike, Reader, filled, gathered, opened, write
from .fingerprints import Fingerprint, fingerprint, same_point
from .migration import migrated, revision_of
from .ownership import deferred_sigterm, locked
from .stepping import Position, Solver, Stepper
from .team import Team

History = dict[str, list[float]]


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
        settings: str,
        y0: PyTree[Array],
        args: PyTree,
        team: Team,
    ):
        # Links to one file share its lock, and stay links.
        self.path = Path(path).resolve()
        self._stepper, self._settings, self._team = stepper, settings, team
        self._solver = type(stepper.solver).__name__
        self._start, self._args = y0, args
        self._first = fingerprint(stepper, y0, args)

    @contextlib.contextmanager
    def held(self) -> Iterator[Callable[[], bool]]:
        """Keep other runs out, and yield a test of whether SIGTERM is waiting."""
        with deferred_sigterm() as terminated, locked(self.path, self._team):
            yield terminated

    def _at_best(self, best: PyTree[Array], args: PyTree) -> list[Fingerprint]:
        """The fingerprints on the first points and on those of `args`."""
        first = fingerprint(self._stepper, best, self._args)
        same = args is self._args
        return [first, first if same else fingerprint(self._stepper, best, args)]

    def save(self, position: Position, args: PyTree, history: History) -> None:
        """A write that fails is a warning, since the run itself is worth more."""
        if not np.isfinite(self._first.loss):
            return  # There is nothing to resume, and mended data would be refused.
        best, latest = self._at_best(position.best, args)
        prints = {"start": self._first, "best": best, "latest": latest}
        header = {
            "solver": self._solver,
            "settings": self._settings,
            "revision": revision_of(self._stepper.solver),
            "fingerprints": {name: x._asdict() for name, x in prints.items()},
            "history": history,
        }
        members = {
            "best": gathered(position.best),
            "start": gathered(self._start),
            "position": gathered(position._replace(best=None)),
        }
        try:
            if self._team.leads:
                write(self.path, header, members)
        except OSError as error:
            warnings.warn(
                f"The checkpoint {self.path} was not written: {error}.",
                RuntimeWarning,
                stacklevel=3,
            )

    def load(
        self, like: Position, args_for: Callable[[int], PyTree], resamples: bool
    ) -> tuple[Position, PyTree, History]:
        """The position, the `args` of its last step, and the history."""
        with opened(self.path) as reader:
            header = reader.header
            if header["solver"] != self._solver:
                cause = f"its solver is {header['solver']}, not {self._solver}"
                raise reader.mismatch(cause)
            best = reader.read("best", like.best)
            self._adopt_start(reader, best)
            args = args_for(len(header["history"]["step"]) - 1)
            first, latest = self._at_best(best, args)
            if header["format"] == 1:
                redrawn = self._check_losses(reader, first, latest, resamples)
            else:
                redrawn = self._check_fingerprints(reader, first, latest)
            position = self._position(reader, like._replace(best=best), args)
        # The state describes the old points, and a verdict holds for the old settings.
        if redrawn or (position.done and not self._has_settings(header)):
            position = self._stepper.start(best, args)
        if not np.isfinite(position.loss):  # A solver may leave it to its first step.
            loss = np.asarray(latest.loss, position.loss.dtype)
            position = position._replace(loss=placed_like(position.loss, loss))
        return position, args, header["history"]

    def _has_settings(self, header: dict[str, Any]) -> bool:
        return _comparable(header["settings"]) == _comparable(self._settings)

    def _adopt_start(self, reader: Reader, best: PyTree[Array]) -> None:
        """To go on from the stored model is to go on with its run."""
        y0, self._start = self._start, reader.read("start", self._start)
        if not same_point(self._start, y0) and not same_point(best, y0):
            raise reader.mismatch("it started from another `y0`")
        self._first = fingerprint(self._stepper, self._start, self._args)

    def _check_fingerprints(
        self, reader: Reader, first: Fingerprint, latest: Fingerprint
    ) -> bool:
        """Refuse another problem, and tell whether the latest points are other ones."""
        stored = {k: Fingerprint(**x) for k, x in reader.header["fingerprints"].items()}
        for name, found in ("start", self._first), ("best", first):
            if not found.matches(stored[name]):
                raise _other_problem(reader, name, stored[name].loss, found.loss)
        return not latest.matches(stored["latest"])

    def _check_losses(
        self, reader: Reader, first: Fingerprint, latest: Fingerprint, resamples: bool
    ) -> bool:
        """The same for format 1, which has two losses and no record of its draws."""
        header = reader.header
        if not self._first.has_loss(header["first_loss"]):
            raise _other_problem(
                reader, "start", header["first_loss"], self._first.loss
            )
        if latest.has_loss(header["best_loss"]):
            return False
        # Whatever draws a model was trained on, it should beat its start on `args`.
        if not (resamples and first.loss <= self._first.loss):
            raise _other_problem(reader, "best", header["best_loss"], latest.loss)
        return True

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
    return eqx.tree_pformat(settings, short_arrays=False)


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
