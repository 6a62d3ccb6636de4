"""Deal the points into buckets, evenly and with static shapes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

from .labels import Labels
from .plan import Plan


class Deal(NamedTuple):
    bucket_of: Int[Array, " labels"]  # −1 for the label of zeros.
    # For each contraction, the places that each bucket sums over, padded with −1.
    tables: list[Int[Array, "buckets width"]]


class Deck:
    """The points, sorted into suits that occur equally often in every sum.

    Dealing suit by suit gives each bucket its even share of every contraction.
    """

    def __init__(self, plan: Plan):
        summed = plan.summed_points()
        distinct = {points.tobytes(): points for points in summed}
        self._sums = list(distinct.values())
        self._sum_of = [list(distinct).index(points.tobytes()) for points in summed]

        self.points, self._index = np.unique(plan.point_of[:-1], return_inverse=True)
        counts = np.zeros((len(self.points), len(self._sums) + 1), int)
        for column, points in enumerate(self._sums):
            tally = np.bincount(points, minlength=len(plan.point_of))
            counts[:, column] = tally[self.points]
        self._counts, self._suit, self._sizes = np.unique(
            counts, axis=0, return_inverse=True, return_counts=True
        )

    def place_in_point(self) -> Labels:
        """Number the residuals 0, 1, … within each point."""
        order = np.argsort(self._index, kind="stable")
        first = np.searchsorted(self._index[order], self._index[order])
        return (np.arange(len(order)) - first)[np.argsort(order)]

    def deal(self, shuffle: UInt32[Array, " points"], buckets: int) -> Deal:
        """Deal each suit round the buckets, in the order that sorts `shuffle`."""
        slots = jnp.arange(len(self.points), dtype=jnp.int32)
        suit = jnp.asarray(self._suit, jnp.int32)
        *_, order = jax.lax.sort((suit, shuffle, slots), num_keys=2)
        bucket = jnp.zeros_like(order).at[order].set(slots % buckets)
        tables = [self._table(i, order, buckets) for i in range(len(self._sums))]
        return Deal(
            jnp.append(bucket[self._index], jnp.int32(-1)),
            [tables[i] for i in self._sum_of],
        )

    def _table(self, column: int, order: Array, buckets: int) -> Array:
        places = np.argsort(self._sums[column], kind="stable").astype(np.int32)
        first = np.searchsorted(self._sums[column][places], self.points)
        parts, end = [jnp.zeros((buckets, 0), jnp.int32)], 0
        for size, count in zip(self._sizes, self._counts[:, column], strict=True):
            start, end = end, end + size
            if count:
                offsets = (np.arange(buckets) - start) % buckets
                slots = start + np.add.outer(offsets, np.arange(0, size, buckets))
                copies = places.take(np.add.outer(first, np.arange(count)), mode="clip")
                part = jnp.asarray(copies)[order[np.minimum(slots, end - 1)]]
                part = jnp.where((slots < end)[..., None], part, -1)
                parts.append(part.reshape(buckets, -1))
        return jnp.concatenate(parts, axis=1)
