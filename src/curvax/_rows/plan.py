"""A reverse pass, split into what runs once and what runs for every bucket."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from .._devices import Devices
from .._workarounds import chunk_entries
from .labels import Labels, longest_chain
from .program import Operation, Program, Value, total_size
from .recording import LOOP_ENTRIES, Trip
from .rules import LIGHT, Contraction

# Numbers that a CPU holds for a chunk of buckets.
CHUNK_ENTRIES = 2**22
# Further reverse passes that a batched sketch may take, and that any sketch may.
FEW_PASSES, MAX_PASSES = 16, 256
# The rank at which plans are compared. A term with more rows gains nothing from a cut.
USUAL_RANK = 1024
# Work a bucket, in units of the unknowns, that belongs to the weights, not the batch.
_WEIGHT_WORK = 32
# A group of trips holds this many times the numbers in the rows that it adds to.
_GROUP_OVER_ROWS = 4


class Loop(NamedTuple):
    """A scan over chunks of points. Groups of its trips run side by side, as a batch.

    `plan` is that of one trip. Its sums run over the trips of a group as well.
    """

    scan: Operation
    trip: Trip
    plan: "Plan"
    sums: dict[Value, Labels]  # For each sum, the outer labels, as trips × places.

    def trip_entries(self) -> int:
        return self.trip.program.peak_entries() + 2 * self.plan.shared_entries()

    def group_size(self, buckets: int | None) -> int:
        """The trips in a group, which is all of them if `buckets` is None."""
        trips = self.scan.params["length"]
        if buckets is None:
            return trips
        rows = buckets * total_size(self.trip.starts)
        entries = max(_GROUP_OVER_ROWS * rows, chunk_entries(CHUNK_ENTRIES))
        most = min(entries, chunk_entries(LOOP_ENTRIES)) // max(self.trip_entries(), 1)
        return -(-trips // -(-trips // max(most, 1)))

    def is_one_group(self, buckets: int | None) -> bool:
        return self.group_size(buckets) == self.scan.params["length"]

    def grouped_sums(self, buckets: int | None) -> dict[Value, Labels]:
        """The labels of each sum as groups × places, or as places for one group.

        The last group is moved back to fit, and has −1 at the trips that it repeats.
        """
        trips, size = self.scan.params["length"], self.group_size(buckets)

        def grouped(labels: Labels) -> Labels:
            if size == trips:
                return labels.ravel()
            repeats = np.full((-trips % size, labels.shape[1]), -1)
            head, rest = np.split(labels, [trips - trips % size])
            return np.vstack([head, repeats, rest]).reshape(-1, size * labels.shape[1])

        distinct = {id(x): x for x in self.sums.values()}
        distinct = {name: grouped(x) for name, x in distinct.items()}
        return {value: distinct[id(x)] for value, x in self.sums.items()}

    def entries(self, buckets: int | None) -> int:
        """The numbers that it holds for all buckets."""
        rows = 0 if self.is_one_group(buckets) else buckets or 0
        stacks = [*self.trip.slices.values(), *self.scan.outputs]
        held = total_size(x for x in stacks if x.varies)
        held += 2 * rows * total_size(self.trip.starts)
        return held + self.group_size(buckets) * self.trip_entries()


class Cut(NamedTuple):
    """A few entries that were taken out of the pass, such as the cotangent of a mean.

    `tail` is the rest of the pass from those entries. A *basis* holds its result for
    each of them, and a bucket combines those rows by what it finds in `values`.
    Without a basis, every bucket runs the tail.
    """

    values: list[Value]
    tail: Program
    causes: list[Operation]
    has_basis: bool

    @property
    def rows(self) -> int:
        return total_size(self.values)

    def chunk_size(self) -> int:
        """The rows of the basis to compute at once."""
        if Devices(self.tail.constants()).mesh:
            return self.rows  # Other collectives could overtake those inside a loop.
        most = chunk_entries(CHUNK_ENTRIES) // max(self.tail.peak_entries(), 1)
        return max(1, min(most, self.rows))


class Placed(NamedTuple):
    """Entries that were taken out of the pass where they were to join other points.

    The cotangents of `u[index]` are such entries. `tail` is the plan of the rest of the
    pass from where they land, which is batched. A bucket adds up the rows of the tail
    at which its own entries land, each times that entry.
    """

    # Each value, and the scatter that places it, or None if it stays where it is.
    sources: list[tuple[Value, Operation | None]]
    labels: Labels  # Of all their entries, flattened.
    tail: "Plan"
    causes: list[Operation]


class Plan(NamedTuple):
    """`shared` runs once on the signs. `repeated` runs for each bucket.

    A repeated operation with a contraction or a loop sums over its bucket's points
    alone. Any other sees shared values with the other buckets' entries set to zero.
    That is what a pass for this bucket alone would give it, so it may be any operation.

    A row is the sum of `outputs`, and of what the `cuts` and the `placed` entries add.
    """

    program: Program
    shared: Sequence[Operation | Loop]
    repeated: list[tuple[Operation, Contraction | Loop | None]]
    outputs: list[Value]
    labels: dict[Value, Labels]
    point_of: Labels  # For each label, the lowest-numbered residual of its point.
    largest_point: int  # The most residuals that one point has.
    cuts: Sequence[Cut] = ()
    placed: Sequence[Placed] = ()

    @property
    def unknowns(self) -> int:
        return total_size(self.outputs)

    @property
    def residuals(self) -> int:
        return len(self.point_of) - 1

    @property
    def points(self) -> int:
        return len(np.unique(self.point_of[:-1]))

    def for_rank(self, rank: int) -> "Plan":
        """The plan in which no cut takes more passes than the sketch has rows."""
        cuts = [cut._replace(has_basis=cut.rows <= rank) for cut in self.cuts]
        return self._replace(cuts=cuts)

    def passes(self, rank: int) -> int:
        """The reverse passes that give every point its share of `rank` rows.

        A pass gives a point one row. On a grid a point is a whole slice, and has
        more residuals than a row's share.
        """
        needed = -(-rank * self.largest_point // self.residuals)
        return rank // (rank // needed)

    def loops(self) -> list[Loop]:
        return [step for step in self.shared if isinstance(step, Loop)]

    def unsummed(self) -> list[Operation]:
        """The operations that each bucket runs in full."""
        return [op for op, sum_ in self.repeated if sum_ is None]

    def sums(self) -> dict[Value, Labels]:
        """For each contraction's result, the label at each place along its axis."""
        sums = ((op, x) for op, x in self.repeated if isinstance(x, Contraction))
        return {op.outputs[0]: sum_.labels for op, sum_ in sums}

    def summed_labels(self, buckets: int | None) -> Iterator[Labels]:
        """The labels of all that a bucket takes its own places from."""
        yield from self.sums().values()
        for loop in self.loops():
            yield from loop.grouped_sums(buckets).values()
        yield from (placed.labels for placed in self.placed)

    def masked(self) -> list[Value]:
        """The shared values that each bucket reads whole."""
        read = [x for op in self.unsummed() for x in op.inputs] + self.outputs
        read += [x for loop in self.loops() for x in loop.trip.starts]
        return [*dict.fromkeys(x for x in read if x in self.labels)]

    def pass_work(self) -> int:
        """The work of one plain reverse pass."""
        return self.program.work()

    def _own_work(self) -> int:
        inner = [loop.plan for loop in self.loops()] + [x.tail for x in self.placed]
        own = sum(op.work() for op in self.unsummed())
        return own + sum(plan._own_work() for plan in inner)

    def bucket_work(self) -> int:
        """The work that each further row adds, its share of a pass included."""
        tails = sum(cut.tail.work() for cut in self.cuts if not cut.has_basis)
        share = self.pass_work() * self.largest_point // self.residuals
        return self._own_work() + tails + share

    def _basis_work(self) -> int:
        tails = [(cut.rows, cut.tail) for cut in self.cuts if cut.has_basis]
        tails += [(x.tail.largest_point, x.tail.program) for x in self.placed]
        return sum(passes * tail.work() for passes, tail in tails)

    def usual_work(self) -> int:
        """The work of a whole sketch of the usual rank."""
        plan = self.for_rank(USUAL_RANK)
        return USUAL_RANK * plan.bucket_work() + plan._basis_work()

    def shared_entries(self, buckets: int | None = None) -> int:
        """The numbers that all buckets read, and that are held meanwhile."""
        sums = (op for op, sum_ in self.repeated if isinstance(sum_, Contraction))
        entries = total_size({*self.masked(), *(x for op in sums for x in op.inputs)})
        entries += sum(loop.entries(buckets) for loop in self.loops())
        for _, labels, tail, _ in self.placed:
            one = tail.shared_entries() + tail.program.peak_entries()
            entries += tail.largest_point * one + 3 * len(labels)
        for cut in (cut for cut in self.cuts if cut.has_basis):
            entries += cut.rows * self.unknowns
            entries += cut.chunk_size() * cut.tail.peak_entries()
        return entries

    def bucket_entries(self, buckets: int, copies: float = 1) -> int:
        """Roughly the numbers that one bucket holds while it is computed.

        The buckets share `copies` of the places in each sum.
        """
        entries = 0
        for op, sum_ in self.repeated:
            if sum_ is None:
                masked = total_size(x for x in op.inputs if x in self.labels)
                entries += op.entries() + masked
            elif isinstance(sum_, Loop):
                entries += sum_.plan.bucket_entries(buckets, sum_.group_size(buckets))
                entries += total_size(sum_.trip.starts)
            else:
                taken = int(copies * total_size(op.inputs)) // buckets
                entries += op.entries() + taken
        for _, labels, tail, _ in self.placed:
            entries += tail.bucket_entries(buckets, len(labels) / tail.points)
            entries += tail.largest_point * total_size(tail.masked()) + self.unknowns
            entries += 4 * len(labels) // buckets
        for cut in self.cuts:
            entries += cut.rows + self.unknowns
            entries += 0 if cut.has_basis else cut.tail.peak_entries()
        return entries

    def falls_back(self) -> bool:
        """Whether each bucket runs more than the operations on the weights."""
        masked, heavy, fell_back = set(self.labels), 0, False
        for op in self.unsummed():
            if touches := not masked.isdisjoint(op.inputs):
                masked.update(op.outputs)
            if op.name not in LIGHT:
                heavy += op.work()
                fell_back |= touches
        return fell_back or heavy > _WEIGHT_WORK * self.unknowns

    def is_linked(self) -> bool:
        """Whether one point has so many residuals that a pass gives few rows."""
        return self.largest_point > longest_chain(self.residuals)

    def kind(self) -> Literal["batched", "partial", "plain"]:
        if self.is_linked() or self.largest_point == self.residuals > 1:
            return "plain"
        plan = self.for_rank(min(USUAL_RANK, self.residuals // 2))
        long = (cut for cut in self.cuts if cut.rows > FEW_PASSES)
        few = sum(cut.rows * cut.tail.work() for cut in long) <= self.pass_work()
        few &= plan._basis_work() <= FEW_PASSES * self.pass_work()
        if few and all(cut.has_basis for cut in plan.cuts) and not self.falls_back():
            return "batched"
        mostly = 2 * plan.bucket_work() > self.pass_work()
        sums = self.sums() or self.loops() or self.placed
        return "plain" if mostly or not sums else "partial"
