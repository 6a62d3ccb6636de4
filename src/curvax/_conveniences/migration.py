"""Resume from a solver's state that another release wrote.

A file names each array of the state by its path, so a change of a solver's state needs
no new format. Raise that solver's revision, and say in `_LINEAGES` what is kept.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .._solvers.hfngd.solver import HFNGD
from .._solvers.sggn.solver import SgGN
from .archive import filled
from .stepping import Position, Solver


class _Lineage(NamedTuple):
    """The revision of a solver's state today, and what it takes from earlier ones.

    `sources` maps a revision to pairs of how a path begins today and how it did then.
    """

    revision: int
    sources: Mapping[int, Mapping[str, str]]


# These paths mean the same in every revision.
_LASTING = ".state.steps", ".state.stats["
# Files of format 1 hold revision 0.
_LINEAGES = {
    HFNGD: _Lineage(
        1,
        {
            0: {
                ".state.parts.policy.": ".state.policy.",
                ".state.parts.control.": ".state.control.",
                ".state.start": ".state.watch.start",
            }
        },
    ),
    SgGN: _Lineage(0, {}),
}


def _lineage(solver: Solver) -> _Lineage | None:
    return next((x for kind, x in _LINEAGES.items() if isinstance(solver, kind)), None)


def revision_of(solver: Solver) -> int | None:
    """None for another library's solver, whose state we cannot migrate."""
    lineage = _lineage(solver)
    return lineage and lineage.revision


def migrated(
    solver: Solver, revision: int, stored: Mapping[str, np.ndarray], fresh: Position
) -> Position:
    """`fresh`, with what still holds of a state of an earlier `revision`.

    `stored` holds the arrays of the old position by their paths, such as
    `".state.steps"`, and `fresh` is the solver's start at the best iterate. An array
    is taken only if its shape and dtype are unchanged.
    """
    lineage = _lineage(solver)
    sources = lineage.sources.get(revision, {}) if lineage else {}
    kept = {path: x for path, x in stored.items() if path.startswith(_LASTING)}
    for new, old in sources.items():
        moved = (path for path in stored if path.startswith(old))
        kept |= {new + path.removeprefix(old): stored[path] for path in moved}
    return filled(fresh, kept)
