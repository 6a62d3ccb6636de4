"""Clocks, and the processes in which runs are timed."""

import multiprocessing
import resource
import statistics
import time
import timeit

import jax
import psutil


class Clock:
    """A stopwatch. Of its `seconds`, JAX spent `compiling` to trace and compile."""

    def __init__(self):
        self.seconds, self.compiling, self._spans = 0.0, 0.0, []
        jax.monitoring.register_event_time_span_listener(self._record)

    def _record(self, event, begin, end, **_):
        if "compile" in event:
            self._spans.append((begin, end))

    def start(self):
        self._spans.clear()
        self._began = time.perf_counter()

    def stop(self):
        self.seconds += time.perf_counter() - self._began
        reached = 0.0
        for begin, end in sorted(self._spans):  # Traces nest, so take the union.
            self.compiling += max(end - max(begin, reached), 0)
            reached = max(reached, end)
        return self.seconds


def seconds_of(call, repeat):
    """The time of a first call, and the median of `repeat` later ones."""
    first, *later = timeit.repeat(
        lambda: jax.block_until_ready(call()), number=1, repeat=repeat + 1
    )
    return first, statistics.median(later)


def peak_gib():
    """The most memory that this process has held on its accelerator, or its host."""
    host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("peak_bytes_in_use", host) / 2**30


def _work(fn, args, pipe):
    # A run that asks for too much is to fail, not to bring the machine down.
    most = 3 * psutil.virtual_memory().available // 4
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    try:
        fn(*args, pipe.send)
    except jax.errors.JaxRuntimeError as error:
        if "out of memory" not in str(error).lower():
            raise
        pipe.send(MemoryError())


class Worker:
    """`fn(*args, send)` in a new process, which is killed when the block is left."""

    def __init__(self, fn, *args):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_work, args=(fn, args, theirs))
        self._process.start()
        theirs.close()
        self.failure = None

    def receive(self, timeout=None):
        """What it sends next, or None if it ends or takes too long."""
        try:
            message = self._pipe.recv() if self._pipe.poll(timeout) else None
        except EOFError:
            self._process.join()
            if code := self._process.exitcode:
                raise RuntimeError(f"The run ended with exit code {code}.") from None
            return None
        if isinstance(message, MemoryError):
            self.failure, message = "out of memory", None
        return message

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()


def _returning(fn, args, send):
    send(fn(*args))


def in_own_process(fn, *args):
    with Worker(_returning, fn, args) as worker:
        return worker.receive()
