"""The row of a bucket: what the plan gives it, and what the plan's tails add."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._chunks import Chunk, over_chunks
from .._trees import dtype_of, ravel, unravel
from .._workarounds import dot, unfolded
from .cost import chunk_size
from .dealing import Deal, members, name_of, place_in_group
from .labels import Labels
from .plan import Cut, Placed, Plan
from .program import Operation, Value, total_size
from .running import Held, Share, merged, run_groups, run_repeated, run_shared
from .sums import Operand


def _basis(cut: Cut) -> Float[Array, "rows n"]:
    """The result of the tail for each of the cut's entries."""
    inputs = cut.tail.input_structure()

    def row(index: Int[Array, ""]) -> Float[Array, " n"]:
        unit = jax.nn.one_hot(index, cut.rows, dtype=dtype_of(inputs))
        return ravel(cut.tail(unravel(inputs, unit)))

    def write(basis: Array, chunk: Chunk) -> Array:
        return chunk.into(basis, jax.vmap(row)(chunk.indices).astype(basis.dtype))

    outputs = cut.tail.outputs
    basis = jnp.zeros((cut.rows, total_size(outputs)), dtype_of(outputs))
    return over_chunks(write, basis, cut.rows, cut.chunk_size())


def _targets(value: Value, scatter: Operation | None) -> Int[Array, " entries"]:
    """Where each entry of `value` lands in the flattened result, or −1 for nowhere."""
    if scatter is None:
        return jnp.arange(value.size, dtype=jnp.int32)
    out, params = scatter.outputs[0], scatter.params
    indices = [x.read({}) for x in scatter.inputs[1:] if x is not value]

    def place(entries: Array) -> Array:
        zeros = jnp.zeros(out.shape, jnp.int32)
        if scatter.name == "dynamic_update_slice":
            return scatter(zeros, entries, *indices)[0]
        clips = params["mode"] is jax.lax.GatherScatterMode.CLIP
        numbers, mode = params["dimension_numbers"], "clip" if clips else "drop"
        return jax.lax.scatter_add(zeros, indices[0], entries, numbers, mode=mode)

    places = jnp.arange(1, out.size + 1, dtype=jnp.int32).reshape(out.shape)
    entries = jax.ShapeDtypeStruct(value.shape, jnp.int32)
    return jax.linear_transpose(place, entries)(places)[0].ravel() - 1


def _placed_rows(placed: Placed) -> Callable[[Array, Array], Float[Array, " n"]]:
    """The function from some placed entries and their values to what they add.

    Pass p runs the tail on residual p of every point, and so holds their rows.
    """
    tail, inputs = placed.tail, placed.tail.program.input_structure()
    passes, pass_of = tail.largest_point, place_in_group(tail.point_of[:-1])

    def run_pass(index: Int[Array, ""]) -> tuple[Held, Held]:
        chosen = (jnp.asarray(pass_of, index.dtype) == index).astype(dtype_of(inputs))
        arrays = dict(zip(tail.program.inputs, unravel(inputs, chosen), strict=True))
        return run_shared(tail, arrays), Held((x, arrays[x]) for x in tail.masked())

    held, whole = jax.vmap(run_pass)(jnp.arange(passes, dtype=jnp.int32))
    held, sizes = merged(held), [x.size for x in tail.program.inputs]
    starts = np.cumsum([0, *sizes[:-1]]).tolist()
    targets = (_targets(*source) for source in placed.sources)
    pairs = zip(targets, starts, strict=True)
    targets = jnp.concatenate([jnp.where(x < 0, -1, x + start) for x, start in pairs])
    where = np.stack([pass_of, tail.point_of[:-1]], axis=1).astype(np.int32)
    # An entry that lands nowhere takes the label of zeros, which is in no sum.
    where = np.vstack([where, np.array([0, tail.residuals], np.int32)])
    where = jnp.asarray(where)[unfolded(targets)]

    def add(entries: Int[Array, " width"], weights: Float[Array, " width"]) -> Array:
        index, point = where[entries].T
        point = jnp.where(entries < 0, tail.residuals, point)

        def places(labels: Labels) -> tuple[Array, Array]:
            points = np.where(labels == tail.residuals, -1, tail.point_of[labels])
            found = jnp.asarray(members(points, tail.residuals + 1))[point]
            found = jnp.where(found < 0, -1, found + len(labels) * index[:, None])
            return found.ravel(), jnp.repeat(weights, found.shape[1])

        def masked(value: Value) -> Array:
            shares = jnp.zeros((passes, tail.residuals + 1), weights.dtype)
            shares = shares.at[index, point].add(weights).at[:, -1].set(0)
            shares = shares[:, tail.point_of[tail.labels[value]]].astype(value.dtype)
            return jnp.sum(shares * whole[value], axis=0)

        read = run_repeated(tail, held, Share(places, masked), tail.sums())
        return ravel([*map(read, tail.outputs)])

    return add


Row = Callable[[Int[Array, ""]], Float[Array, " n"]]


def row_functions(plan: Plan, buckets: int) -> Callable[[list[Array], Deal], Row]:
    """From signs and a deal to the function that gives Jᵀ times a bucket's signs.

    What depends on neither is computed here, once.
    """
    bases = [_basis(cut) if cut.has_basis else None for cut in plan.cuts]
    adders, most = [*map(_placed_rows, plan.placed)], chunk_size(plan, buckets)

    def with_signs(signs: list[Array], deal: Deal) -> Row:
        # Behind the barrier, XLA's slow constant folder leaves the gathers alone.
        bucket_of, tables = jax.lax.optimization_barrier(deal)
        arrays = dict(zip(plan.program.inputs, signs, strict=True))
        groups = functools.partial(
            run_groups, tables=tables, buckets=buckets, chunk_size=most
        )
        held = run_shared(plan, arrays, groups)
        summed = [
            x.scan.outputs[0] for x in plan.loops() if not x.is_one_group(buckets)
        ]
        entries = [
            Operand.of(ravel([arrays[x] for x, _ in placed.sources]))
            for placed in plan.placed
        ]

        def row(bucket: Int[Array, ""]) -> Float[Array, " n"]:
            mine = {name: x[bucket] for name, x in tables.items() if x.ndim == 2}

            def masked(value: Value) -> Array:
                keep = bucket_of[plan.labels[value]] == bucket
                return jnp.where(keep, arrays[value], jnp.zeros((), value.dtype))

            share = Share(lambda labels: (mine[name_of(labels)], None), masked)
            totals = {key: [x[bucket] for x in held[key]] for key in summed}
            read = run_repeated(plan, held, share, plan.sums(), totals)
            total = ravel([*map(read, plan.outputs)])
            for cut, basis in zip(plan.cuts, bases, strict=True):
                found = [*map(read, cut.values)]
                if basis is None:
                    total += ravel(cut.tail(found))
                else:
                    total += dot(ravel(found).astype(basis.dtype), basis)
            for placed, add, values in zip(plan.placed, adders, entries, strict=True):
                places = mine[name_of(placed.labels)]
                total += add(places, values.take(places))
            return total

        return row

    return with_signs
