"""Check the training loop's inputs, and give them the types that one step keeps."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from .._checks import check_count
from .._devices import default_memory, placed_like
from .._solvers.hfngd.controls.gradual import GradualControl
from .._solvers.hfngd.policies.ladder import CHEAP_RANK
from .._solvers.hfngd.policies.sketch import SketchPolicy
from .._solvers.hfngd.solver import _MAX_FIT, HFNGD
from .._trees import size_of
from .archive import PathLike
from .stepping import Solver, Stepper
from .team import Team


def as_arrays(args: PyTree) -> PyTree:
    """`args` with arrays for floats, whose values would otherwise be compiled in."""

    def is_traced(x: Any) -> bool:
        return _is_data(x) or eqx.is_array(x)

    return jax.tree.map(lambda x: jnp.asarray(x) if is_traced(x) else x, args)


def laid_out(args: PyTree, new: PyTree) -> PyTree:
    """`new`, on the devices of `args` in the same way."""

    def place(old: Any, new: Any) -> Any:
        return placed_like(old, new) if isinstance(old, jax.Array) else new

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


def for_noisy_data(solver: Solver, y: PyTree[Array]) -> Solver:
    """`solver`, but with gradual steps where it would take bold ones by default.

    A bold step fits some of the noise long before it has fitted all of the signal.
    """
    if not isinstance(solver, HFNGD) or solver.control or size_of(y) <= _MAX_FIT:
        return solver
    return dataclasses.replace(solver, control=GradualControl())


def widened(solver: Solver, state: Any) -> Solver:
    """`solver`, but with twice the default rank once its `state` has outgrown that."""
    if not isinstance(solver, HFNGD) or solver.policy or solver.preconditioner:
        return solver
    if not state.parts.policy.outgrown:
        return solver
    return dataclasses.replace(solver, policy=SketchPolicy(2 * CHEAP_RANK))


def check_validation(
    stepper: Stepper, y: PyTree[Array], args: PyTree, validation: PyTree
) -> None:
    """Refuse a validation set that `fn` cannot take, or would broadcast."""
    given, wanted = jax.tree.leaves(validation), jax.tree.leaves(args)
    if not wanted:
        raise ValueError(
            "There is a `validation` but no `args`. Let `fn` take its data as `args`."
        )
    misfit = ValueError(
        f"`validation` does not fit `fn`. It is {eqx.tree_pformat(validation)}, and "
        f"`args` is {eqx.tree_pformat(args)}. Pass the same kind of data, with any "
        "number of points."
    )
    axes = (map(np.ndim, pair) for pair in zip(given, wanted, strict=False))
    if len(given) == len(wanted) and any(0 < a != b > 0 for a, b in axes):
        raise misfit
    expected = jax.tree.leaves(stepper.terms(y, args))
    try:
        found = jax.tree.leaves(stepper.terms(y, validation))
    except Exception as error:
        raise misfit from error
    emptied = any(a.size and not b.size for a, b in zip(expected, found, strict=False))
    if emptied or [x.ndim for x in found] != [x.ndim for x in expected]:
        raise misfit


def not_finite(name: str, points: PyTree) -> str:
    """Why the residual is not finite on `points`, as far as they show it."""
    for path, x in jax.tree.leaves_with_path(points):
        if _is_data(x) and not jnp.all(jnp.isfinite(x)):
            where = f", in its part {jax.tree_util.keystr(path)}" if path else ""
            return f"There is a NaN or an infinity in {name}{where}."
    return (
        f"The residual is not finite on {name}. Keep the points inside the domain of "
        "`fn`, and away from its singularities."
    )


def check_solver(solver: object) -> None:
    if not isinstance(solver, Solver):
        raise TypeError(
            f"`solver` is {solver!r}. Pass an optimistix least-squares solver or "
            "minimiser, such as `curvax.HFNGD()`."
        )


def check_settings(
    solver: object,
    max_steps: int | None,
    seconds: float | None,
    checkpoint: PathLike | None,
    checkpoint_seconds: float,
) -> None:
    check_solver(solver)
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
