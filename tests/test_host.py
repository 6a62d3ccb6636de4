"""The default memory budget follows the process's limits and the data's device."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import curvax as cx
from curvax import _devices, _host
from curvax._devices import default_memory

MIB = 2**20
NO_LIMIT = 9223372036854771712
V1 = "40 36 0:36 {} /cg/memory rw,relatime shared:9 - cgroup cgroup rw,memory\n"
V2 = "46 36 0:42 {} /cg rw - cgroup2 cgroup2 rw\n"
OTHER = "27 1 8:1 / / rw - ext4 /dev/sda1 rw\n"

# The process's groups, its mounts, and the files. Each limits it to 64 MiB.
MACHINES = {
    "a container, version 2": ("0::/", V2.format("/"), {"cg/memory.max": 64 * MIB}),
    "a container, version 1": (
        "5:cpu:/other\n4:memory:/docker/a1",
        V1.format("/docker/a1"),
        {"cg/memory/memory.limit_in_bytes": 64 * MIB},
    ),
    "a batch job, version 2": (
        "0::/slurm/job_7/step_0/task_0",
        V2.format("/"),
        {
            "cg/slurm/memory.max": 256 * MIB,
            "cg/slurm/job_7/memory.max": 64 * MIB,
            "cg/slurm/job_8/memory.max": MIB,
            "cg/slurm/job_7/step_0/memory.max": 128 * MIB,
            "cg/slurm/job_7/step_0/task_0/memory.max": "max",
        },
    ),
    "a batch job, both versions": (
        "4:cpu,memory:/slurm/job:7/step_0\n1:name=systemd:/\n0::/",
        V1.format("/") + V2.format("/"),
        {
            "cg/memory/slurm/job:7/memory.limit_in_bytes": 64 * MIB,
            "cg/memory/slurm/job:7/step_0/memory.limit_in_bytes": NO_LIMIT,
        },
    ),
    "an ancestor that is out of sight": (
        "4:memory:/pod/a1",
        V1.format("/pod/a1"),
        {
            "cg/memory/memory.limit_in_bytes": NO_LIMIT,
            "cg/memory/memory.stat": f"rss 5\nhierarchical_memory_limit {64 * MIB}",
        },
    ),
    "a throttle": (
        "0::/user",
        V2.format("/"),
        {"cg/user/memory.max": "max", "cg/user/memory.high": 64 * MIB},
    ),
    "a mount of a group with a space": (
        "0::/my jobs/7",
        V2.format(r"/my\040jobs"),
        {"cg/7/memory.max": 64 * MIB},
    ),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(groups, mounts, files):
        own = {"proc/self/cgroup": groups, "proc/self/mountinfo": OTHER + mounts}
        for name, text in (own | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(_host, "_ROOT", tmp_path)
    _host.host_memory.cache_clear()
    yield set_up
    _host.host_memory.cache_clear()


@pytest.mark.parametrize("name", MACHINES)
def test_the_budget_is_half_of_the_tightest_limit(name, machine):
    machine(*MACHINES[name])
    assert default_memory() == 32 * MIB
    with pytest.raises(ValueError, match=f"the limit is {32 * MIB:,}"):
        jax.eval_shape(lambda: cx.GramLinearOperator(jnp.ones((1, 4096))).as_matrix())


def test_without_a_limit_it_is_half_of_the_machine_and_is_read_once(machine):
    half = psutil.virtual_memory().total // 2
    assert default_memory() == half
    machine(*MACHINES["a container, version 2"])
    assert default_memory() == half
    _host.host_memory.cache_clear()
    machine("0::/", V2.format("/"), {"cg/memory.max": 8 * half})
    assert default_memory() == half


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces these limits")
@pytest.mark.parametrize(("name", "left"), [("RLIMIT_AS", 100), ("RLIMIT_DATA", 700)])
def test_a_resource_limit_counts_what_is_taken(name, left, machine, monkeypatch):
    def rlimit(kind):
        binds = kind == getattr(psutil, name)
        return 1000 * MIB if binds else psutil.RLIM_INFINITY, psutil.RLIM_INFINITY

    used = SimpleNamespace(vms=900 * MIB, data=300 * MIB)
    process = SimpleNamespace(rlimit=rlimit, memory_info=lambda: used)
    monkeypatch.setattr(psutil, "Process", lambda: process)
    assert default_memory() == left * MIB // 2


class Accelerator:
    platform, device_kind = "gpu", "an accelerator"

    def __init__(self, stats):
        self.memory_stats = lambda: stats


@pytest.mark.parametrize(
    ("stats", "expected"), [({"bytes_limit": 400}, 300), (None, 32 * MIB)]
)
def test_the_budget_is_that_of_the_datas_device(stats, expected, machine, monkeypatch):
    machine(*MACHINES["a container, version 2"])
    cpu, local_devices = jax.devices("cpu")[0], jax.local_devices
    loose = jnp.ones(2)
    placed = jax.device_put(loose, cpu)
    mesh = Mesh(np.array([cpu]), ("points",))
    sharded = jax.device_put(loose, NamedSharding(mesh, PartitionSpec("points")))

    def with_an_accelerator(backend=None):
        return local_devices(backend=backend) if backend else [Accelerator(stats)]

    def traced(x):
        return jax.jit(lambda x: default_memory(x))(x)

    monkeypatch.setattr(_devices.jax, "local_devices", with_an_accelerator)
    assert default_memory() == default_memory([loose, np.ones(2), "x"]) == expected
    assert traced(loose) == expected
    assert default_memory((loose, placed)) == traced(sharded) == 32 * MIB
    for device in cpu, "cpu":
        with jax.default_device(device):
            assert traced(loose) == 32 * MIB
