"""Run a plan: the shared operations once, then the rest for each bucket."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._chunks import Chunk, over_chunks
from .dealing import name_of
from .labels import Labels
from .plan import Loop, Plan
from .program import Value
from .rules import Contraction
from .sums import Operand, Outer, by_point, combine, contract

Arrays = dict[Value, Array]
# The operands of each sum. Unlike a plain dict, this pytree does not sort its keys.
Held = OrderedDict[Any, Any]


class Share(NamedTuple):
    """What one bucket takes of the shared values."""

    # From the labels of a sum to the bucket's places, and their weights if any.
    places: Callable[[Labels], tuple[Int[Array, " width"], Array | None]]
    masked: Callable[[Value], Array]


def run_shared(plan: Plan, arrays: Arrays, totals: Callable | None = None) -> Held:
    """Add the shared values to `arrays`, and return the operands of the sums.

    `totals` runs a loop. By default all its trips are one group.
    """
    held = Held()
    for step in plan.shared:
        if not isinstance(step, Loop):
            step.run(arrays)
            continue
        run = totals or _run_group
        held[step.scan.outputs[0]], stacks = run(step, arrays)
        arrays.update(
            zip(step.scan.outputs[len(step.trip.starts) :], stacks, strict=True)
        )
    for op, sum_ in plan.repeated:
        if isinstance(sum_, Contraction):
            operands = [jnp.asarray(x.read(arrays)) for x in op.inputs]
            held[op.outputs[0]] = [*map(Operand.of, by_point(op, sum_, operands))]
    return held


def merged(held: Held) -> Held:
    """Operands that `vmap` has stacked, with all their places along one axis."""
    return jax.tree.map(lambda x: x.reshape(len(x) * x.shape[1], *x.shape[2:]), held)


def _run_group(
    loop: Loop, arrays: Arrays, chunk: Chunk | None = None
) -> tuple[Held, list[Array]]:
    """The operands of the sums in a chunk of trips, and that chunk of the stacks."""
    program, slices, starts = loop.trip
    slices = {own: stack for own, stack in slices.items() if not own.is_zero}

    def trip(stacked: list[Array]) -> tuple[Held, list[Array]]:
        own = arrays | dict(zip(slices, stacked, strict=True))
        for op in program.setup:
            op.run(own)
        held = run_shared(loop.plan, own)
        held.update((x, [Operand.of(own[x][None])]) for x in loop.plan.masked())
        return held, [x.read(own) for x in program.outputs[len(starts) :]]

    stacks = [jnp.asarray(x.read(arrays)) for x in slices.values()]
    stacks = [*map(chunk.of, stacks)] if chunk else stacks
    size = len(chunk.new) if chunk else loop.scan.params["length"]
    held, stacks = jax.vmap(trip, axis_size=size)(stacks)
    return merged(held), stacks


def _added(loop: Loop, held: Held, sums: dict[Value, Labels], places: Callable) -> list:
    """What a group of trips adds to each carry, for one bucket."""

    def masked(value: Value) -> Array:
        return jnp.sum(held[value][0].take(*places(sums[value])), axis=0)

    read = run_repeated(loop.plan, held, Share(places, masked), sums)
    return [*map(read, loop.plan.outputs)]


def run_groups(
    loop: Loop, arrays: Arrays, tables: Mapping, buckets: int, chunk_size: int
) -> tuple[Held | list[Array], list[Array]]:
    """What a loop adds to its carries in every bucket, and its stacks."""
    if loop.is_one_group(buckets):
        return _run_group(loop, arrays)
    sums, size = loop.grouped_sums(buckets), loop.group_size(buckets)
    names = {id(x): x for x in sums.values()}
    names = {key: name_of(x) for key, x in names.items()}

    def add_group(carry: tuple[list, list], trips: Chunk) -> tuple[list, list]:
        held, parts = _run_group(loop, arrays, trips)
        group = trips.indices[-1] // size

        def added(bucket: Int[Array, ""]) -> list[Array]:
            def places(labels: Labels) -> tuple[Array, None]:
                return tables[names[id(labels)]][group, bucket], None

            return _added(loop, held, sums, places)

        def add(totals: list[Array], chunk: Chunk) -> list[Array]:
            def updated(total: Array, rows: Array) -> Array:
                new = jnp.where(chunk.new[:, None], rows.reshape(len(rows), -1), 0)
                return chunk.into(total, chunk.of(total) + new)

            return [*map(updated, totals, jax.vmap(added)(chunk.indices), strict=True)]

        totals = over_chunks(add, carry[0], buckets, chunk_size)
        return totals, [*map(trips.into, carry[1], parts, strict=True)]

    totals = [jnp.zeros((buckets, x.size), x.dtype) for x in loop.trip.starts]
    stacks = [jnp.zeros(x.shape, x.dtype) for x in loop.scan.outputs[len(totals) :]]
    return over_chunks(add_group, (totals, stacks), loop.scan.params["length"], size)


def run_repeated(
    plan: Plan,
    held: Held,
    share: Share,
    sums: dict[Value, Labels],
    totals: Mapping[Value, list[Array]] = {},
) -> Callable[[Value], Array]:
    """Run one bucket's operations, and return the function that reads its values.

    `totals` has what the loops of several groups have added in this bucket.
    """
    own: dict[Value, Any] = {}

    def read(value: Value) -> Array:
        if value in plan.labels and value not in own:
            own[value] = share.masked(value)
        if isinstance(x := value.read(own), Outer):
            x = own[value] = x.multiplied().reshape(value.shape)
        return x

    for op, sum_ in plan.repeated:
        if isinstance(sum_, Contraction):
            (key,) = op.outputs
            outputs = [contract(op, held[key], *share.places(sums[key]))]
        elif isinstance(sum_, Loop):
            if (added := totals.get(key := op.outputs[0])) is None:
                added = _added(sum_, held[key], sum_.grouped_sums(None), share.places)
            pairs = zip(sum_.trip.starts, added, strict=True)
            outputs = [read(start) + x.reshape(start.shape) for start, x in pairs]
        elif outer := combine(op, [own.get(value) for value in op.inputs]):
            outputs = [outer]
        else:
            outputs = op(*map(read, op.inputs))
        own.update(zip(op.outputs, outputs, strict=False))
    return read
