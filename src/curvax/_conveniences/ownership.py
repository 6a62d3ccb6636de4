"""One run at a time holds a checkpoint's path, and saves to it before SIGTERM acts."""

import contextlib
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from .archive import remove_partial_files
from .team import Team


@contextlib.contextmanager
def locked(path: Path, team: Team) -> Iterator[None]:
    """Hold `path` for `team`. The system frees the lock of a process that dies."""
    with contextlib.ExitStack() as stack:
        busy = False
        try:
            if team.leads:
                stack.enter_context(_lock(path))
        except filelock.Timeout:
            busy = True
        except OSError as error:
            warnings.warn(
                f"The checkpoint {path} cannot be locked: {error}. Make sure that no "
                "other run uses it.",
                RuntimeWarning,
                stacklevel=2,
            )
        if any(team.any(busy)):
            raise ValueError(
                f"{path} is in use by another run. Wait for it to end, or pass another "
                "path. `curvax.load_checkpoint` can read it meanwhile."
            )
        yield


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    name = path.with_name(f"{path.name}.lock")
    with filelock.FileLock(name, blocking=False):
        try:
            remove_partial_files(path)
            yield
        finally:
            # Safe while it is held: filelock drops a lock that it wins on a lost file.
            with contextlib.suppress(OSError):
                name.unlink()


@contextlib.contextmanager
def deferred_sigterm() -> Iterator[Callable[[], bool]]:
    """Hold SIGTERM back until the block ends, and yield a test of whether it came."""
    previous, received = signal.getsignal(signal.SIGTERM), []
    # Only the main thread may set a handler, and one set outside Python is None.
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or previous in (signal.SIG_IGN, None):
        yield lambda: False
        return
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield lambda: bool(received)
    finally:
        signal.signal(signal.SIGTERM, previous)
        if received:
            signal.raise_signal(signal.SIGTERM)
            if previous == signal.SIG_DFL:  # A container's first process survives that.
                raise SystemExit(128 + signal.SIGTERM)
