"""Check the training loop's inputs, and give them the types that one step keeps."""

import os
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from .._checks import check_count, check_shapes
from .._devices import default_memory, placed_like
from .._solvers.hfngd.solver import HFNGD
from .archive import PathLike
from .stepping import CARRY_OVER, Solver
from .team import Team


def as_arrays(args: PyTree) -> PyTree:
    """`args` with arrays for floats, whose values would otherwise be compiled in."""
    return jax.tree.map(lambda x: jnp.asarray(x) if _is_data(x) else x, args)


def redrawn(args: PyTree, new: PyTree) -> PyTree:
    """`new`, checked against `args` and laid out on the devices in the same way."""
    check_shapes(new, args, "what `resample` returns")

    def place(old: Any, new: Any) -> Any:
        if not isinstance(old, jax.Array):
            return new
        if _is_data(old) and not old.weak_type:
            new = jnp.asarray(new, old.dtype)
        return placed_like(old, new)

    return jax.tree.map(place, args, new)


def _is_data(x: Any) -> bool:
    return isinstance(x, float) or eqx.is_inexact_array(x)


def beside(args: PyTree, y: PyTree[Array]) -> PyTree[Array]:
    """`y` on the mesh of `args`, where every later iterate will be."""
    layouts = (getattr(x, "sharding", None) for x in jax.tree.leaves(args))
    mesh = next((x.mesh for x in layouts if isinstance(x, NamedSharding)), None)
    return (
        y if mesh is None else jax.device_put(y, NamedSharding(mesh, PartitionSpec()))
    )


def with_budget(solver: Solver, data: PyTree) -> Solver:
    """`solver`, with its default memory budget settled before anything is traced.

    A tracer hides its device, and the processes of one run must choose one rank.
    """
    if not isinstance(solver, HFNGD) or solver.memory is not None:
        return solver
    # In two halves, since the processes exchange 32-bit integers.
    budgets = Team(data).gather(*divmod(default_memory(data), 2**30)).tolist()
    memory = min(high * 2**30 + low for high, low in budgets)
    return eqx.tree_at(lambda x: x.memory, solver, memory, is_leaf=lambda x: x is None)


def check_interval(solver: Solver, resample_every: int) -> None:
    check_count(resample_every, "resample_every")
    if resample_every == 1 and not isinstance(solver, CARRY_OVER):
        raise ValueError(
            f"{type(solver).__name__} starts afresh on new points, and its first step "
            "only evaluates them. Raise `resample_every`, say to 20."
        )


def check_settings(
    solver: object,
    max_steps: int | None,
    seconds: float | None,
    checkpoint: PathLike | None,
    checkpoint_seconds: float,
) -> None:
    if not isinstance(solver, Solver):
        raise TypeError(
            f"`solver` is {solver!r}. Pass an optimistix least-squares solver or "
            "minimiser, such as `curvax.HFNGD()`."
        )
    if max_steps is not None:
        check_count(max_steps, "max_steps")
    for name, value in ("seconds", seconds), ("checkpoint_seconds", checkpoint_seconds):
        if value is not None and not value >= 0:
            raise ValueError(f"`{name}` is {value}. Pass a time ≥ 0.")
    if checkpoint is not None:
        path = Path(checkpoint).resolve()
        if path.is_dir() or not os.access(path.parent, os.W_OK | os.X_OK):
            raise ValueError(
                f"`checkpoint` is {path}, which cannot be written. Pass the name of a "
                "file in a folder that exists."
            )
