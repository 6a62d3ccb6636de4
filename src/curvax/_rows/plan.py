"""Split a reverse pass into what runs once and what runs for every bucket."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import PyTree

from .._trees import Structure
from .labels import Labels, Points
from .program import Operation, Program, Value, record
from .rules import LIGHT, Contraction, gives_zero, propagate

# The places along a batch that one point may always fill.
_LONGEST_CHAIN = 16
# Work a bucket, in units of the unknowns, that belongs to the weights, not the batch.
_WEIGHT_WORK = 32


class Plan(NamedTuple):
    """`shared` runs once on the signs. `repeated` runs for each bucket.

    A repeated operation with a contraction sums over its bucket's points alone.
    Any other sees shared values with the other buckets' entries set to zero. That is
    what a pass for this bucket alone would give it, so it may be any operation.
    """

    program: Program
    shared: list[Operation]
    repeated: list[tuple[Operation, Contraction | None]]
    labels: dict[Value, Labels]
    point_of: Labels  # For each label, the lowest-numbered residual of its point.
    largest_point: int  # The most residuals that one point has.

    @property
    def unknowns(self) -> int:
        return sum(value.size for value in self.program.outputs)

    @property
    def residuals(self) -> int:
        return len(self.point_of) - 1

    @property
    def points(self) -> int:
        return len(np.unique(self.point_of[:-1]))

    def passes(self, rank: int) -> int:
        """The reverse passes that give every point its share of `rank` rows.

        A pass gives a point one row. On a grid a point is a whole slice, and has
        more residuals than a row's share.
        """
        needed = -(-rank * self.largest_point // self.residuals)
        return rank // (rank // needed)

    def _contractions(self) -> list[Contraction]:
        return [sum_ for _, sum_ in self.repeated if sum_ is not None]

    def summed_labels(self) -> list[Labels]:
        """For each contraction, the label at each place along its axis."""
        return [sum_.labels for sum_ in self._contractions()]

    def pass_work(self) -> int:
        """The work of one plain reverse pass."""
        return sum(op.work() for op in self.program.operations)

    def bucket_work(self) -> int:
        """The work that each further row adds, its share of a pass included."""
        own = sum(op.work() for op, sum_ in self.repeated if sum_ is None)
        return own + self.pass_work() * self.largest_point // self.residuals

    def shared_entries(self) -> int:
        """The numbers that all buckets read, and that are held meanwhile."""
        read = {
            x
            for op, sum_ in self.repeated
            for x in op.inputs
            if x in self.labels or sum_ is not None
        }
        return sum(x.size for x in read)

    def bucket_entries(self, buckets: int) -> int:
        """Roughly the numbers that one bucket holds while it is computed."""
        entries = 0
        for op, sum_ in self.repeated:
            if sum_ is None:
                masked = sum(x.size for x in op.inputs if x in self.labels)
                entries += op.entries() + masked
            else:
                entries += op.entries() + sum(x.size for x in op.inputs) // buckets
        return entries

    def kind(self) -> Literal["batched", "partial", "plain"]:
        masked, heavy, fell_back = set(self.labels), 0, False
        for op, contraction in self.repeated:
            if contraction is not None:
                continue
            if touches := not masked.isdisjoint(op.inputs):
                masked.update(op.outputs)
            if op.name not in LIGHT:
                heavy += op.work()
                fell_back |= touches
        if self.largest_point == self.residuals > 1:
            return "plain"  # All residuals form one point, so each row takes a pass.
        if not fell_back and heavy <= _WEIGHT_WORK * self.unknowns:
            return "batched"
        mostly = 2 * self.bucket_work() > self.pass_work()
        return "plain" if mostly or not self._contractions() else "partial"


def make_plan(
    pull: Callable[[PyTree], PyTree], residuals: Structure, blocks: Labels | None = None
) -> Plan:
    """The plan for `pull`, the product with Jᵀ.

    `blocks` names, for each residual, one that must belong to the same point.
    """
    program = record(pull, residuals, gives_zero)
    ends = np.cumsum([value.size for value in program.inputs])
    given_up: set[int] = set()
    while True:
        plan = _follow(program, blocks, given_up)
        residuals = _chained(plan)
        leaves = set(np.searchsorted(ends, residuals, side="right").tolist())
        if leaves <= given_up:
            return plan
        given_up |= leaves


def _chained(plan: Plan) -> Labels:
    """The residuals of points that have swallowed much of a batch.

    A stencil links each row to the next, and so makes one point of them all. The
    sketch would be right, but every term would pay a pass for each of their rows.
    """
    chained = np.zeros(len(plan.point_of), bool)
    for labels in plan.labels.values():
        points, counts = np.unique(plan.point_of[labels], return_counts=True)
        chained[points[counts > max(_LONGEST_CHAIN, labels.size // 4)]] = True
    return np.flatnonzero(chained[plan.point_of[:-1]])


def _follow(program: Program, blocks: Labels | None, given_up: set[int]) -> Plan:
    """Follow the labels of every input leaf but those in `given_up`."""
    points = Points(sum(value.size for value in program.inputs))
    if blocks is not None:
        points.unite(np.arange(len(blocks)), blocks)
    inputs = program.input_labels()
    labels = {x: inputs[x] for leaf, x in enumerate(inputs) if leaf not in given_up}

    shared, repeated = [], []
    for op in program.operations:
        # A bucket sees zeros at the others' points, so sharing must keep them zero.
        outcome = propagate(points, op, labels) if gives_zero(op) else None
        if isinstance(outcome, list):
            shared.append(op)
            labels.update(zip(op.outputs, outcome, strict=True))
        else:
            repeated.append((op, outcome))
    largest = int(np.bincount(points.root).max())
    return Plan(program, shared, repeated, inputs | labels, points.root, largest)
