"""One of two processes, which train a problem each and then one together.

Arguments: the coordinator's address, this process's index, and a folder.
"""

import contextlib
import signal
import sys
from pathlib import Path

import filelock
import jax
import numpy as np
import optimistix as optx
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import curvax as cx
from curvax._conveniences import inputs

address, index, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
# This also shows that importing curvax starts no backend.
jax.distributed.initialize(
    address,
    2,
    index,
    cluster_detection_method="deactivate",
    coordinator_bind_address=address,
)


def train(data, name, **kwargs):
    solver = optx.GradientDescent(0.1, 0, 0)
    kwargs |= {"checkpoint": folder / name, "progress": False}
    return cx.train(lambda y, data: y - data, solver, 0.0, data, **kwargs)


train(np.full(2, 1.0 + index), str(index), max_steps=40 + 10 * index)

mesh = jax.make_mesh((jax.device_count(),), ("points",), (AxisType.Auto,))
values = np.linspace(3, 4, jax.device_count())
data = jax.device_put(values, NamedSharding(mesh, PartitionSpec("points")))

inputs.default_memory = lambda _: 2**33 + 5 - index
assert inputs.with_budget(cx.HFNGD(), data).memory == 2**33 + 4

# Only the first process looks at the lock, and both must hear that it is taken.
lock = contextlib.nullcontext() if index else filelock.FileLock(folder / "shared.lock")
with lock, pytest.raises(ValueError, match="in use"):
    train(data, "shared")


def terminate_the_second(run):
    if index == 1 and len(run.history["step"]) == 20:
        signal.raise_signal(signal.SIGTERM)


signal.signal(signal.SIGTERM, lambda *_: None)
run = train(data, "shared", callback=terminate_the_second)
assert (run.reason, len(run.history["step"])) == ("interrupt", 20)
train(data, "shared", max_steps=45)
