import platform
import resource
import signal

import jax
import jax.numpy as jnp
import pytest

from curvax._heap import shared_heap

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or jax.default_backend() != "cpu",
    reason="the heap is shared only by glibc, on a CPU",
)
ENTRIES, ROOMY = 10**7, 2**50


@jax.jit
def work(x):
    return jax.lax.fori_loop(0, 2, lambda _, a: a + 1, jnp.full(ENTRIES, x))[
        ::999
    ].max()


def test_later_calls_touch_no_new_pages_and_compile_nothing(caplog):
    x = jnp.ones(())
    with shared_heap(x, ROOMY) as call:
        call(lambda: work(x).block_until_ready())
        with jax.log_compiles():
            call(lambda: work(x))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        assert [call(lambda: work(x)) for _ in range(4)] == [3] * 4
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    assert faults * resource.getpagesize() < 2 * 8 * ENTRIES
    assert "work" not in caplog.text


def test_errors_and_ctrl_c_come_through():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with shared_heap(None, ROOMY) as call:
        assert call(lambda: 1) == 1
        with pytest.raises(ZeroDivisionError):
            call(lambda: 1 / 0)
        with pytest.raises(KeyboardInterrupt):
            call(lambda: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, previous)
