"""Which residuals each entry of a value depends on.

Residuals that meet in one entry form a *point*, and must share a bucket. A value's
*labels* are an integer array that broadcasts against it and names, for each entry,
one residual of the point that it depends on. All of this runs while tracing.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Labels = NDArray[np.intp]

# The places along a batch that one point may always fill.
SHORT_CHAIN = 16


def longest_chain(places: int) -> int:
    """How many of a batch's places one point may fill."""
    return max(SHORT_CHAIN, places // 4)


def _longest_axis(labels: Labels) -> int | None:
    """The longest axis along which the labels vary."""
    return int(np.argmax(labels.shape)) if labels.size > 1 else None


class Points:
    """A partition of the residuals, which coarsens as they meet (union-find)."""

    def __init__(self, residuals: int):
        self.nothing = residuals  # The label of an entry that is always zero.
        self.root: Labels = np.arange(residuals + 1)
        self.unions = 0  # It rises whenever points are joined.

    def axis(self, labels: Labels) -> int | None:
        """The axis of the batch, along which residuals are never made to meet."""
        return _longest_axis(labels)

    def unite(self, a: Labels, b: Labels) -> None:
        a, b = np.broadcast_arrays(a, b)
        live = (a != b) & (a != self.nothing) & (b != self.nothing)
        a, b = a[live], b[live]
        while np.any((a := self.root[a]) != (b := self.root[b])):
            self.unions += 1
            np.minimum.at(self.root, np.maximum(a, b), np.minimum(a, b))
            while np.any((higher := self.root[self.root]) != self.root):
                self.root = higher

    def tidy(self, labels: Labels) -> Labels:
        """The same labels, with length one along every axis that allows it."""
        labels = np.asarray(self.root[labels])
        longest = _longest_axis(labels)
        for axis in np.flatnonzero(np.array(labels.shape) > 1):
            first = labels.min(axis, keepdims=True)
            same = labels == first
            # Zeros along the point axis keep their place for other terms' points.
            if np.all(same if axis == longest else same | (labels == self.nothing)):
                labels = first
        return labels

    def collapse(self, labels: Labels, axes: Iterable[int]) -> Labels:
        """The labels after entries have been mixed along `axes`."""
        first = np.asarray(labels.min(tuple(axes), keepdims=True))
        self.unite(first, labels)
        return first

    def join(self, parts: list[Labels]) -> Labels | None:
        """The labels of an entrywise sum, or None if it crosses two point axes."""
        shape = np.broadcast_shapes(*(part.shape for part in parts))
        if np.prod(shape) > max(part.size for part in parts):
            return None
        joined = parts[0]
        for part in parts[1:]:
            self.unite(joined, part)
            joined = np.minimum(joined, part)
        return np.asarray(joined)
