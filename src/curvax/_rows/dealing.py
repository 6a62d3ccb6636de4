"""Deal the points into buckets: evenly while tracing, and then afresh for each key.

The points are shuffled and laid out in *rounds*, each with a seat for every bucket.
A key rotates each round, so points of two rounds meet with probability 1/buckets,
and those of one round never do. The seats lead to the buckets through a fixed
shuffle, so that no two points meet for every key when rows are added together.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from .labels import Labels
from .plan import Plan

Name = tuple[tuple[int, ...], bytes]


def name_of(labels: Labels) -> Name:
    """The key of a sum's table, which sums with the same labels share."""
    return labels.shape, labels.tobytes()


class Deal(NamedTuple):
    bucket_of: Int[ArrayLike, " labels"]  # −1 for the label of zeros.
    # For each distinct sum, the places that each bucket takes, padded with −1.
    tables: Mapping[Name, Int[ArrayLike, "*groups buckets width"]]


class Rounds:
    """The points of a plan in rounds of `buckets` seats.

    Points that occur equally often in every sum sit together, which gives each bucket
    its even share of every contraction, however the rounds are rotated. So do the
    points that a loop takes in one group of trips.

    **Attributes:** `count`, the number of rounds; `round_of` each label; and `fixed`,
    the deal in which each seat is its bucket.
    """

    def __init__(self, plan: Plan, buckets: int):
        sums = {name_of(x): x for x in plan.summed_labels(buckets)}
        sums = {name: plan.point_of[x] for name, x in sums.items()}
        points, labels = np.unique(plan.point_of[:-1]), len(plan.point_of)
        rng = np.random.default_rng(0)
        # The longest sum's points come first, so that they span the fewest rounds.
        by_length = sorted(sums.values(), key=np.size)
        counts = (-np.bincount(x.ravel(), minlength=labels) for x in by_length)
        groups = (_group_of(x, labels) for x in by_length if x.ndim > 1)
        keys = (key[points] for key in (*groups, *counts))
        order = np.lexsort([rng.permutation(points), *keys])
        position = np.full(labels, -1, np.int32)
        position[points[order]] = np.arange(len(points))
        self.count = -(-len(points) // buckets)
        self._shuffle = rng.permutation(buckets).astype(np.int32)

        tables, self._round_of_column = {}, {}
        for name, x in sums.items():
            tables[name], self._round_of_column[name] = _seated(position[x], buckets)
        self.round_of, seat_of = np.divmod(position[plan.point_of], buckets)
        self.fixed = Deal(np.where(self.round_of < 0, -1, seat_of), tables)

    def rotated(self, bits: Int[Array, " count"]) -> Deal:
        """The deal after each round has been rotated by its own random `bits`."""
        buckets = len(self._shuffle)
        # Behind the barrier, XLA's slow constant folder leaves the gathers alone.
        shifts = jax.lax.optimization_barrier((bits % buckets).astype(jnp.int32))

        def moved(seats: np.ndarray, shifts: Array) -> Array:
            return jax.lax.rem(seats + shifts, np.int32(buckets))

        seat_of = moved(self.fixed.bucket_of[:-1], shifts[self.round_of[:-1]])  # pyright: ignore
        bucket_of = jnp.asarray(self._shuffle)[seat_of]
        seats = np.argsort(self._shuffle).astype(np.int32)[:, None]
        tables = {
            name: jnp.take_along_axis(
                jnp.asarray(self.fixed.tables[name]),
                moved(
                    seats[(None,) * (rounds.ndim - 1)],
                    buckets - shifts[rounds[..., None, :]],
                ),
                axis=-2,
                mode="promise_in_bounds",
            )
            for name, rounds in self._round_of_column.items()
        }
        return Deal(jnp.pad(bucket_of, (0, 1), constant_values=-1), tables)


def _group_of(grouped: Int[np.ndarray, "groups places"], labels: int) -> Labels:
    """For each label, a group in which it occurs."""
    group = np.zeros(labels, np.intp)
    group[grouped] = np.arange(len(grouped))[:, None]
    return group


def _seated(
    position: Int[np.ndarray, "*groups places"], buckets: int
) -> tuple[Int[np.ndarray, "*groups buckets width"], Int[np.ndarray, "*groups width"]]:
    """The places at each seat, padded with −1, and the round of each column."""
    if position.ndim > 1:
        tables, rounds = zip(*(_seated(x, buckets) for x in position), strict=True)
        pads = [(0, max(map(len, rounds)) - len(x)) for x in rounds]
        padded = zip(tables, pads, strict=True)
        tables = [np.pad(x, ((0, 0), pad), constant_values=-1) for x, pad in padded]
        return np.stack(tables), np.stack([*map(np.pad, rounds, pads, strict=True)])
    places = np.flatnonzero(position >= 0)
    rounds, seats = np.divmod(position[places].astype(np.intp), buckets)
    # A point that has several places takes a column for each.
    keys = rounds * len(position) + place_in_group(position[places])
    keys, column = np.unique(keys, return_inverse=True)
    table = np.full((buckets, len(keys)), -1, np.int32)
    table[seats, column] = places
    return table, keys // len(position)


def place_in_group(groups: Labels) -> Labels:
    """Number the entries 0, 1, … within each set of equal ones."""
    order = np.argsort(groups, kind="stable")
    first = np.searchsorted(groups[order], groups[order])
    return (np.arange(len(order)) - first)[np.argsort(order)]


def members(
    group: Int[np.ndarray, " places"], groups: int
) -> Int[np.ndarray, "groups width"]:
    """The places in each group, padded with −1. A negative group is left out."""
    places = np.flatnonzero(group >= 0)
    column = place_in_group(group[places])
    table = np.full((groups, column.max(initial=-1) + 1), -1, np.int32)
    table[group[places], column] = places
    return table
