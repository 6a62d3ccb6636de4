"""A second run takes its solver from JAX's cache, as the manual says."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import jax, jax.numpy as jnp, optimistix as optx, curvax as cx

compiled, hits = [], []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, fun_name="", **_: "backend_compile" in event
    and compiled.append((fun_name, hits[-1].endswith("cache_hits")))
)
problem = lambda y, _: y**3 - 8, cx.HFNGD(), jnp.ones(2)
optx.least_squares(*problem, throw=False)
cx.train(*problem, options={"upper": 9}, progress=False)
steps = "jit(least_squares)", "jit(advance)"
print(*(hit for name, hit in compiled if name in steps))
"""


@pytest.mark.slow
def test_a_second_run_compiles_no_step(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command, environment = [sys.executable, "-c", PROGRAM], os.environ | settings
    for expected in "False False", "True True":
        printed = subprocess.check_output(command, env=environment, text=True)
        assert printed.strip() == expected
