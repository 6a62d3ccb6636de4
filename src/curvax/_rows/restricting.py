"""A linear program with some values set to zero, and where it can be split so."""

from collections.abc import Collection, Sequence

import jax.numpy as jnp
from jax.extend.core.primitives import add_jaxvals_p

from .program import Operation, Program, Value, total_size
from .recording import is_linear, only_term, settled

# These hand each residual on by itself, as the split of a concatenated residual does.
_SORTINGS = {"split", "unstack", "reshape", "squeeze", "transpose", "mul", "div", "neg"}


def restricted(
    program: Program, zeroed: Collection[Value], sources: Sequence[Value] = ()
) -> tuple[Program, dict[Value, Value]]:
    """`program` with zeros read in place of some values, and what those were.

    With `sources`, its inputs are what is added to each of them.
    """
    added = {x: Value(x) for x in sources}
    operations, now, before = [], {}, {}

    def settle(old: Value, new: Value) -> None:
        if old in zeroed:
            before[old], new = new, Value.zero(old)
        if old in added and new.is_zero:
            new = added[old]
        elif old in added:
            terms, new = [new, added[old]], Value(old)
            operations.append(Operation(add_jaxvals_p, {}, terms, [new]))
        now[old] = new

    for value in program.inputs:
        settle(value, value)
    for original in program.operations:
        op = original._replace(inputs=[now.get(x, x) for x in original.inputs])
        if not op.varying():
            zeros = all(op.inputs[i].is_zero for i in original.varying())
            vanishes = zeros and is_linear(original)
            outputs = map(Value.zero, op.outputs) if vanishes else settled(op, [])
        elif kept := only_term(op):
            outputs = [kept]
        else:
            operations.append(op)
            outputs = op.outputs
        for old, new in zip(original.outputs, outputs, strict=True):
            settle(old, new)
    inputs = [*added.values()] or program.inputs
    return Program(inputs, operations, [now.get(x, x) for x in program.outputs]), before


def linear_from(program: Program) -> set[Value]:
    """The real values after which every operation is linear."""
    spoilt = set()
    for op in reversed(program.operations):
        if not spoilt.isdisjoint(op.outputs) or not is_linear(op):
            spoilt.update(op.inputs)
    return {
        x for x in program.values() if jnp.issubdtype(x.dtype, jnp.floating)
    } - spoilt


def terms_of(program: Program) -> set[Value]:
    """The terms of the residual, in which a reverse pass is linear whatever it does."""
    readers, terms = program.readers(), {*program.inputs}
    for op in program.operations:
        first, *others = op.varying().values()
        alone = not others and first in terms and len(readers[first]) == 1
        sorts = op.name in _SORTINGS and total_size(op.outputs) == first.size
        if alone and sorts and is_linear(op) and op.outputs[0].dtype == first.dtype:
            terms.update(op.outputs)
    return terms
