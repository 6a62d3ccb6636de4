"""What a sketch costs in memory, and the rank that is worth having."""

import bisect

from .._workarounds import chunk_entries
from .plan import CHUNK_ENTRIES, MAX_PASSES, Plan

LEAST_RANK = 8
# Training starts on a folded copy of Y, with between this many rows and twice that.
_FEW_ROWS = 256
# Numbers that a CPU holds for a block of Y's columns.
BLOCK_ENTRIES = 2**21
# A sketch may cost `MAX_PASSES` reverse passes, or this much work if that is more.
_FREE_WORK = 10**9


def chunk_size(plan: Plan, buckets: int) -> int:
    """How many buckets to compute at once, so that the chunks are nearly equal."""
    fitting = max(
        1, chunk_entries(CHUNK_ENTRIES) // max(plan.bucket_entries(buckets), 1)
    )
    count = -(-buckets // 2 ** (fitting.bit_length() - 1))
    return -(-buckets // count)


def nested_ranks(top: int) -> tuple[int, ...]:
    """The ranks that a step may use, each twice the one before, up to about `top`."""
    levels = max(1, (top // _FEW_ROWS).bit_length())
    return tuple(top >> (levels - 1) << level for level in range(levels))


def sketch_entries(plan: Plan, rank: int, devices: int = 1) -> int:
    """The numbers that each device holds to draw a sketch and factor its kernel."""
    plan, passes = plan.for_rank(rank), plan.passes(rank)
    buckets, rows = rank // passes, rank * plan.unknowns // devices
    chunk = chunk_size(plan, buckets) * plan.bucket_entries(buckets)
    drawing = plan.shared_entries(buckets) // devices + chunk
    drawing += 3 * passes * plan.residuals
    factoring = 2 * min(rows, chunk_entries(BLOCK_ENTRIES)) + 8 * rank**2
    factoring += sum(nested_ranks(rank)[:-1]) * plan.unknowns // devices
    # Evening out the devices' shares of Y copies them.
    return rows * (1 if devices == 1 else 2) + drawing + factoring


def affordable_rank(plan: Plan, max_rank: int, entries: int, devices: int = 1) -> int:
    """The largest rank that is of use, is worth its cost and fits in `entries`.

    It is no less than the least useful rank, which may not fit.
    """
    work = max(MAX_PASSES * plan.pass_work(), _FREE_WORK)
    wanted = min(max_rank, 4 * min(plan.unknowns, plan.residuals) + LEAST_RANK)
    # A row that is cheaper than its share of YYᵀ is never the larger cost.
    if 2 * plan.bucket_work() > wanted * plan.unknowns:
        wanted = min(wanted, max(MAX_PASSES // 2, work // plan.bucket_work()))
    # The fold is smaller at a power of two, so such a rank may fit where less does not.
    if sketch_entries(plan, wanted, devices) <= entries:
        return wanted
    ranks = range(min(LEAST_RANK, wanted), wanted + 1)
    fitting = bisect.bisect(
        ranks, entries, key=lambda rank: sketch_entries(plan, rank, devices)
    )
    return ranks[max(fitting - 1, 0)]
