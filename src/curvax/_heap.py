"""Let the calls of one compiled function share their working memory, on a CPU.

XLA allocates it anew for every call. glibc maps so large a block afresh, and the kernel
then clears every page, which can take a third of a network's step. glibc will reuse a
block only in the heap of the main thread, and XLA runs a call on the caller's thread
only from within a host callback.
"""

import contextlib
import ctypes
import platform
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax
from jax.experimental import io_callback
from jaxtyping import PyTree

# The parameters of glibc's `mallopt`.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
# Its default, and the thresholds at which it settles once large blocks have been freed.
_USUAL = {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}
_KEEPING = _USUAL | {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1}
# Small blocks can split the one that is kept, so the heap may come to hold a few.
_COPIES = 3

Call = Callable[[Callable[[], Any]], Any]
_jobs: list[Callable[[], None]] = []


@jax.jit
def _run_job() -> None:
    io_callback(lambda: _jobs.pop()(), None)


def _on_this_thread(fn: Callable[[], Any]) -> Any:
    outcome, device = Future(), jax.config.values["jax_default_device"]

    def job() -> None:
        try:
            # A callback has a default device of its own, for which `fn` would compile.
            with jax.default_device(device):
                outcome.set_result(jax.block_until_ready(fn()))
        except BaseException as error:
            outcome.set_exception(error)

    _jobs[:] = [job]
    try:
        _run_job()
    except jax.errors.JaxRuntimeError as error:
        if "KeyboardInterrupt" not in str(error):
            raise
        raise KeyboardInterrupt from None
    return outcome.result()


def _has_room(memory: int) -> bool:
    import resource  # Windows has none.

    return _COPIES * 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss <= memory


@contextlib.contextmanager
def shared_heap(data: PyTree, memory: int | None) -> Iterator[Call]:
    """Yield a function that makes a call on `data`, and keeps its memory for the next.

    It does so from the second call on, while the process's peak is small beside the
    budget of `memory` bytes, and not at all without one. Leaving frees the memory.
    """
    arrays = (x for x in jax.tree.leaves(data) if isinstance(x, jax.Array))
    if (
        memory is None
        or jax.default_backend() != "cpu"
        or any(len(x.devices()) > 1 for x in arrays)
        or platform.libc_ver()[0] != "glibc"
        or threading.current_thread() is not threading.main_thread()
    ):
        yield lambda fn: fn()
        return

    glibc, calls = ctypes.CDLL(None), 0

    def call(fn: Callable[[], Any]) -> Any:
        nonlocal calls
        calls += 1
        if calls == 1 or not _has_room(memory):
            return fn()
        try:
            for setting in _KEEPING.items():
                glibc.mallopt(*setting)
            return _on_this_thread(fn)
        finally:
            glibc.mallopt(_MMAP_MAX, _USUAL[_MMAP_MAX])

    try:
        yield call
    finally:
        for setting in _USUAL.items():
            glibc.mallopt(*setting)
        glibc.malloc_trim(0)
