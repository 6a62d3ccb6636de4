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


class Deal(NamedTuple):
    bucket_of: Int[ArrayLike, " labels"]  # −1 for the label of zeros.
    # For each distinct contraction, the places that each bucket sums, padded with −1.
    tables: Mapping[bytes, Int[ArrayLike, "buckets width"]]


class Rounds:
    """The points of a plan in rounds of `buckets` seats.

    Points that occur equally often in every sum sit together, which gives each bucket
    its even share of every contraction, however the rounds are rotated.

    **Attributes:** `count`, the number of rounds; and `fixed`, the deal in which each
    seat is its bucket.
    """

    def __init__(self, plan: Plan, buckets: int):
        sums = {x.tobytes(): plan.point_of[x] for x in plan.summed_labels()}
        points, labels = np.unique(plan.point_of[:-1]), len(plan.point_of)
        rng = np.random.default_rng(0)
        # The longest sum's points come first, so that they span the fewest rounds.
        counts = (
            -np.bincount(x, minlength=labels)[points]
            for x in sorted(sums.values(), key=len)
        )
        order = np.lexsort([rng.permutation(points), *counts])
        position = np.full(labels, -1, np.int32)
        position[points[order]] = np.arange(len(points))
        self.count = -(-len(points) // buckets)
        self._shuffle = rng.permutation(buckets).astype(np.int32)

        tables, self._round_of_column = {}, {}
        for name, x in sums.items():
            seats = members(position[x], self.count * buckets)
            seats = seats.reshape(self.count, buckets, seats.shape[1])
            rounds, repeats = np.nonzero(np.any(seats >= 0, axis=1))
            tables[name] = seats[rounds, :, repeats].T
            self._round_of_column[name] = rounds
        self._round_of, seat_of = np.divmod(position[plan.point_of], buckets)
        self.fixed = Deal(np.where(self._round_of < 0, -1, seat_of), tables)

    def rotated(self, bits: Int[Array, " count"]) -> Deal:
        """The deal after each round has been rotated by its own random `bits`."""
        buckets = len(self._shuffle)
        # Behind the barrier, XLA's slow constant folder leaves the gathers alone.
        shifts = jax.lax.optimization_barrier((bits % buckets).astype(jnp.int32))

        def moved(seats: np.ndarray, shifts: Array) -> Array:
            return jax.lax.rem(seats + shifts, np.int32(buckets))

        seat_of = moved(self.fixed.bucket_of[:-1], shifts[self._round_of[:-1]])  # pyright: ignore
        bucket_of = jnp.asarray(self._shuffle)[seat_of]
        seats = np.argsort(self._shuffle).astype(np.int32)[:, None]
        tables = {
            name: jnp.take_along_axis(
                jnp.asarray(self.fixed.tables[name]),
                moved(seats, buckets - shifts[None, rounds]),
                axis=0,
                mode="promise_in_bounds",
            )
            for name, rounds in self._round_of_column.items()
        }
        return Deal(jnp.pad(bucket_of, (0, 1), constant_values=-1), tables)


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
