"""How much of the host's memory this process may use."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")
# The files of a control group that limit memory, and where the number stands in each.
# Version 1 also reports the limits of ancestors that a container cannot see.
_LIMITS = {
    "memory.max": r"^(\d+)$",
    "memory.high": r"^(\d+)$",
    "memory.limit_in_bytes": r"^(\d+)$",
    "memory.stat": r"^hierarchical_memory_limit (\d+)$",
}


@functools.cache
def host_memory() -> int:
    """The least of the machine's memory and the process's limits, read once."""
    limits = psutil.virtual_memory().total, *_group_limits(), *_resource_limits()
    return max(min(limits), 0)


def _group_limits() -> Iterator[int]:
    """The limits that a container or a batch system sets, in cgroups of either kind."""
    for group in _groups():
        for name, pattern in _LIMITS.items():
            yield from map(int, re.findall(pattern, _text(group / name), re.MULTILINE))


def _groups() -> Iterator[Path]:
    """The folders of this process's memory groups and of their visible ancestors."""
    paths = {}
    for line in _text(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _text(_ROOT / "proc/self/mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        if (path := paths.get(system.partition(" ")[0])) is None:
            continue
        # A container mounts its own group, which is then `top`, and nothing above it.
        top, folder = map(_unescaped, mount.split(" ")[3:5])
        below = path.relative_to(top) if path.is_relative_to(top) else PurePosixPath()
        for group in below, *below.parents:
            yield _ROOT / folder.lstrip("/") / group


def _resource_limits() -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave. Only Linux enforces them.

    They count address space, of which JAX reserves far more than it fills.
    """
    if not psutil.LINUX:
        return
    process = psutil.Process()
    used = process.memory_info()
    for kind, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
        limit, _ = process.rlimit(kind)
        if limit != psutil.RLIM_INFINITY:
            yield limit - taken


def _text(path: Path) -> str:
    """A file that is absent or closed to us sets no limit."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
