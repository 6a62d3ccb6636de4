"""What must be set before JAX and LAPACK load. Subprocesses inherit it."""

import gc
import os
import re

import pytest

# LAPACK's threads spin while they wait, which slows every small factorisation a
# hundredfold when test workers share the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Test workers share a GPU, of which the first would take three quarters.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Tracing makes millions of objects that JAX keeps, so the collector seldom finds any.
gc.set_threshold(200_000, 20, 1000)

# The compiler makes as many small allocations. This reaches the workers of `-n`.
os.environ.setdefault(
    "GLIBC_TUNABLES", "glibc.malloc.tcache_count=4000:glibc.malloc.hugetlb=1"
)

# Most tests spend their time compiling, so they ask for quick and plain code.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
_FLAGS = [
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter",
    "--xla_gpu_autotune_level=0",
]
os.environ["XLA_FLAGS"] = " ".join([*_FLAGS, os.environ.get("XLA_FLAGS", "")])


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow tests too")


def pytest_collection_modifyitems(config, items):
    def is_slow(item):
        mark = item.get_closest_marker("slow")
        but = mark and mark.kwargs.get("but")
        return mark and not (but and re.search(but, item.callspec.id))

    if not config.getoption("slow"):
        config.hook.pytest_deselected(items=[x for x in items if is_slow(x)])
        items[:] = [x for x in items if not is_slow(x)]


@pytest.fixture
def optimised(monkeypatch):
    """Compile with optimisations, for a test whose time goes on running the code."""
    import jax

    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    monkeypatch.delenv(name.upper())
    jax.config.update(name, False)
    yield
    jax.config.update(name, before)
