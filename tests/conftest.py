import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile(
    "quick",
    max_examples=20,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


MAPS = Path("/proc/self/maps")


@pytest.fixture(autouse=True)
def _free_compiled_code():
    """Compiled code takes memory and maps, of which Linux allows a process 65,530."""
    yield
    if MAPS.exists() and MAPS.read_bytes().count(b"\n") > 10_000:
        jax.clear_caches()
        gc.unfreeze()
        gc.collect()


@pytest.fixture(scope="session")
def reference_data():
    """The folder that holds `nist/` and `matrices/`."""
    folder = os.environ.get("CURVAX_REFERENCE_DATA")
    if not folder:
        pytest.skip("set CURVAX_REFERENCE_DATA to a folder with nist/ and matrices/")
    return Path(folder)
