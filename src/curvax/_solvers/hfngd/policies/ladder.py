"""The ranks that a sketch climbs through, and where its factorisation is refined."""

from collections.abc import Callable
from typing import NamedTuple

from ...._rows.cost import affordable_rank, nested_ranks, sketch_entries
from ...._rows.plan import Plan

# A sketch is full once the effective dimension is this share of its rank.
FULL = 0.8
# Up to this rank, factoring a sketch costs about as much as drawing it.
CHEAP_RANK = 1024


class Rung(NamedTuple):
    rank: int
    refined: bool


class Ladder(NamedTuple):
    """The plain rungs by rank, then the refined ones, and the numbers they hold."""

    rungs: tuple[Rung, ...]
    entries: int

    def wider(self) -> list[int]:
        """For each rung, the next of a higher rank, or itself."""
        return self._next(lambda own, other: other.rank > own.rank)

    def finer(self) -> list[int]:
        """For each plain rung, the next refined one that is as wide, or itself."""
        return self._next(
            lambda own, other: other.refined > own.refined and other.rank >= own.rank
        )

    def _next(self, is_better: Callable[[Rung, Rung], bool]) -> list[int]:
        rungs = list(enumerate(self.rungs))
        return [
            next((j for j, other in rungs[i:] if is_better(own, other)), i)
            for i, own in rungs
        ]


def tallest_ladder(plan: Plan, max_rank: int, entries: int, devices: int) -> Ladder:
    """The best that fits in `entries`, with few rungs, which are slow to compile.

    Short of memory, it gives up the dear refined ranks, then refinement, then rank.
    """
    dimension = min(plan.unknowns, plan.residuals)
    while max_rank > CHEAP_RANK and FULL * max_rank / 2 > dimension:
        max_rank //= 2  # Half as many rows could never fill up.
    ranks = nested_ranks(affordable_rank(plan, max_rank, entries, devices))
    least = max(k for k in ranks if k <= CHEAP_RANK)
    for top in reversed([k for k in ranks if k >= least]):
        refined = [Rung(k, True) for k in ranks if least <= k <= top]
        plain = [Rung(k, False) for k in ranks if k <= least]
        if top == least and top > plan.unknowns:
            plain.pop()
        # Each holds its whitened rows and four squares, and the work takes two copies.
        rows = (sum(k for k, _ in refined) + 2 * top) * plan.unknowns // devices
        squares = sum(4 * k**2 for k, _ in refined)
        if (needed := sketch_entries(plan, top, devices) + rows + squares) <= entries:
            return Ladder((*plain, *refined), needed)
    plain = tuple(Rung(k, False) for k in ranks)
    return Ladder(plain, sketch_entries(plan, ranks[-1], devices))
