"""Deal the points into buckets, evenly. All of this runs while tracing."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Int

from .labels import Labels
from .plan import Plan


class Deal(NamedTuple):
    bucket_of: Int[ArrayLike, "*deals labels"]  # −1 for the label of zeros.
    # For each distinct contraction, the places that each bucket sums, padded with −1.
    tables: Mapping[bytes, Int[ArrayLike, "*deals buckets width"]]


def place_in_group(groups: Labels) -> Labels:
    """Number the entries 0, 1, … within each set of equal ones."""
    order = np.argsort(groups, kind="stable")
    first = np.searchsorted(groups[order], groups[order])
    return (np.arange(len(order)) - first)[np.argsort(order)]


def deal(plan: Plan, buckets: int, seed: int = 0) -> Deal:
    """Shuffle the points, and deal them round the buckets.

    Points that occur equally often in every sum are dealt together, which gives each
    bucket its even share of every contraction, whatever the seed.
    """
    sums = {x.tobytes(): plan.point_of[x] for x in plan.summed_labels()}
    points, labels = np.unique(plan.point_of[:-1]), len(plan.point_of)
    counts = (np.bincount(x, minlength=labels)[points] for x in sums.values())
    order = np.lexsort([np.random.default_rng(seed).permutation(points), *counts])
    bucket = np.full(labels, -1, np.int32)
    bucket[points[order]] = np.arange(len(points)) % buckets
    tables = {name: members(bucket[x], buckets) for name, x in sums.items()}
    return Deal(bucket[plan.point_of], tables)


def members(
    group: Int[np.ndarray, " places"], groups: int
) -> Int[np.ndarray, "groups width"]:
    """The places in each group, padded with −1. A negative group is left out."""
    places = np.flatnonzero(group >= 0)
    column = place_in_group(group[places])
    table = np.full((groups, column.max(initial=-1) + 1), -1, np.int32)
    table[group[places], column] = places
    return table
