"""The numbers that a run notes down after each step."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, keystr
from jaxtyping import Array, PyTree

from .stepping import half_square

History = dict[str, list[float]]
Row = dict[str, float]


def named_terms(residual: PyTree) -> dict[str, list]:
    """The leaves under each key or field of `residual`. Without any, it is empty."""
    terms, named = {}, False
    for path, leaf in jax.tree.leaves_with_path(residual):
        ends = [
            i + 1 for i, x in enumerate(path) if isinstance(x, DictKey | GetAttrKey)
        ]
        name = keystr(path[: max(ends, default=None)], simple=True, separator="/")
        terms.setdefault(name, []).append(leaf)
        named |= bool(ends)
    return terms if named else {}


@eqx.filter_jit
def term_losses(column: str, residual: PyTree[Array]) -> dict[str, Array]:
    terms = named_terms(residual).items()
    return {f"{column}/{name}": half_square(leaves) for name, leaves in terms}


def numbers(stats: Mapping[str, Any]) -> Row:
    """Those of `stats` that are single numbers."""
    numerical = {name: x for name, x in stats.items() if eqx.is_array_like(x)}
    arrays = {name: np.asarray(x) for name, x in numerical.items()}
    return {name: x.item() for name, x in arrays.items() if x.ndim == 0}


def metrics(value: Any, column: str = "metric") -> Row:
    """The columns for what `metric` returned."""
    if isinstance(value, Mapping):
        rows = (metrics(x, f"{column}/{name}") for name, x in value.items())
        return {name: x for row in rows for name, x in row.items()}
    if not eqx.is_array_like(value) or np.size(value) != 1:
        raise ValueError(
            f"`{column}` is {eqx.tree_pformat(value)}. Return one number or a dict of "
            "them, and record anything else in `callback`."
        )
    return {column: float(np.asarray(value).item())}


def is_under(column: str, name: str) -> bool:
    """Whether `column` is `name` or one of its parts."""
    return column.partition("/")[0] == name


def append(history: History, row: Row, steps: int) -> None:
    """A column that a resumed run adds or drops is NaN meanwhile."""
    for name in history | row:
        if name not in history:
            history[name] = [np.nan] * steps
        history[name].append(row.get(name, np.nan))
