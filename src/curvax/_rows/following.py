"""Follow the residuals through a program, and so find its batch."""

from typing import NamedTuple

import numpy as np

from .labels import SHORT_CHAIN, Labels, Points, longest_chain
from .plan import Loop, Plan
from .program import Operation, Program, Value, total_size
from .recording import independent_trip, is_linear_program
from .rules import Contraction, gives_zero, propagate

# A point may fill this many times its even share of a concatenation.
_UNEVEN = 8


class Chain(NamedTuple):
    """An operation after which one point would fill much of a batch.

    A mean does so, and a stencil links each row to the next. The sketch would be
    right, but every term would pay a pass for each row of that point.
    """

    op: Operation
    labels: dict[Value, Labels]  # Of the values before it.


def follow(program: Program, blocks: Labels | None = None) -> Plan | Chain:
    """The plan for `program` as it is, or the first chain in it.

    `blocks` names, for each residual, one that must belong to the same point.
    """
    points = Points(total_size(program.inputs))
    if blocks is not None:
        points.unite(np.arange(len(blocks)), blocks)
    if any(op.name == "conv_general_dilated" for op in program.operations):
        _unite_images(program, points)
    labels, shared, repeated = program.input_labels(), [], []
    for op in program.operations:
        unions = points.unions
        if op.name == "scan" and (found := _loop(points, op, labels)):
            sum_, made = found
            shared.append(sum_)
            repeated.append((op, sum_))
            seen = [*{id(x): x for x in sum_.sums.values()}.values()]
        elif isinstance(sum_ := _outcome(points, op, labels), list):
            shared.append(op)
            made, seen = dict(zip(op.outputs, sum_, strict=True)), []
        else:
            repeated.append((op, sum_))
            made, seen = {}, []
        seen += made.values()
        if points.unions > unions:
            seen += (labels[x] for x in op.inputs if x in labels)
        if any(_is_chained(points, x, op) for x in seen):
            return Chain(op, labels)
        labels |= made
    largest = int(np.bincount(points.root).max())
    found = shared, repeated, program.outputs, labels, points.root, largest
    return Plan(program, *found)


def _outcome(
    points: Points, op: Operation, labels: dict[Value, Labels]
) -> list[Labels] | Contraction | None:
    # A bucket sees zeros at the others' points, so sharing must keep them zero.
    return propagate(points, op, labels) if gives_zero(op) else None


def _is_chained(points: Points, labels: Labels, op: Operation) -> bool:
    if labels.size <= SHORT_CHAIN:
        return False
    live = points.root[labels[labels != points.nothing]]
    counts = np.unique(live, return_counts=True)[1]
    most = longest_chain(len(live))
    if op.name == "concatenate" and len(counts):
        most = min(most, _UNEVEN * len(live) // len(counts))
    return int(counts.max(initial=0)) > max(SHORT_CHAIN, most)


def _unite_images(program: Program, points: Points) -> None:
    """Join the pixels of each image first, or a sum would take an image's longer side
    for the batch."""
    labels = program.input_labels()
    for op in program.operations:
        before = points.root.copy()
        if isinstance(outcome := _outcome(points, op, labels), list):
            labels.update(zip(op.outputs, outcome, strict=True))
        else:
            points.root = before


def _loop(
    points: Points, scan: Operation, labels: dict[Value, Labels]
) -> tuple[Loop, dict[Value, Labels]] | None:
    """The loop of a scan with independent trips, and the labels of its stacks."""
    trips = scan.params["length"]
    trip = independent_trip(scan) if trips else None
    if trip is None or not is_linear_program(trip.program):
        return None
    program, carries = trip.program, len(trip.starts)
    stacks = [trip.slices.get(x, x) for x in program.inputs]
    if not total_size(stacks) or not all(x in labels for x in stacks):
        return None
    plan = _trip_plan(program, carries)

    # The trip numbers its own residuals. `outer` has their labels in every trip.
    columns = (
        np.broadcast_to(labels[stack], (trips, *x.shape)).reshape(trips, x.size)
        for x, stack in zip(program.inputs, stacks, strict=True)
    )
    outer = np.hstack([*columns])
    first = np.full((trips, plan.residuals + 1), points.nothing)
    np.minimum.at(first, (np.arange(trips)[:, None], plan.point_of[None, :-1]), outer)
    first = first[:, plan.point_of]
    points.unite(first[:, :-1], outer)

    inner = plan.sums() | {x: plan.labels[x].ravel() for x in plan.masked()}
    distinct = {plan.point_of[x].tobytes(): x for x in inner.values()}
    distinct = {name: first[:, x] for name, x in distinct.items()}
    sums = {x: distinct[plan.point_of[own].tobytes()] for x, own in inner.items()}
    made = {}
    for own, stack in zip(
        program.outputs[carries:], scan.outputs[carries:], strict=True
    ):
        zeros = np.full([1] * len(own.shape), plan.residuals)
        made[stack] = points.tidy(first[:, plan.labels.get(own, zeros)])
    return Loop(scan, trip, plan, sums), made


def _trip_plan(program: Program, carries: int) -> Plan:
    """The plan of one trip: by its points if it can be, or else as a single point.

    What follows a sum runs once for all trips, so it may not use a trip's own data.
    """
    plan = follow(program)
    if isinstance(plan, Plan):
        plan = plan._replace(outputs=program.outputs[:carries])
        stacked = all(x in plan.labels or x.is_zero for x in program.outputs[carries:])
        alike = all(x.varies or x.is_known for op in plan.unsummed() for x in op.inputs)
        whole = all(plan.labels[x].size == 1 for x in plan.masked())
        if stacked and alike and whole and not (plan.loops() or plan.falls_back()):
            return plan
    size = total_size(program.inputs)
    varying = (x for x in program.outputs if x.varies)
    labels = {x: np.zeros([1] * len(x.shape), np.intp) for x in varying}
    point_of = np.append(np.zeros(size, np.intp), size)
    found = program.operations, [], program.outputs[:carries], labels, point_of
    return Plan(program, *found, size)
