"""Take out of a reverse pass what would spoil its batch, and give it a pass of its own.

The pass is linear. So a value may be set to zero where it is read, if what it would
have added to the result, its *tail*, is computed apart.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from .._trees import Structure
from .._workarounds import chunk_entries
from .following import Chain, follow
from .labels import Labels
from .plan import FEW_PASSES, MAX_PASSES, USUAL_RANK, Cut, Placed, Plan
from .program import Operation, Program, Value, total_size
from .recording import LOOP_ENTRIES, record
from .restricting import linear_from, restricted, terms_of
from .rules import LIGHT, PLACINGS, SUMS

_JOINS = {*SUMS, "sub"}
# Cuts of up to so many entries are tried together, the narrowest first.
_WIDTHS = 4, FEW_PASSES, MAX_PASSES, USUAL_RANK

Values = frozenset[Value]


class _Choice(NamedTuple):
    cause: Operation  # What the user wrote that made it necessary.
    # As a `Cut`; or as `Placed` entries, which are its own or those of its scatter.
    how: str = "cut"


Choices = dict[Value, _Choice]


def make_plan(
    pull: Callable[[PyTree], PyTree], residuals: Structure, blocks: Labels | None = None
) -> Plan:
    """The plan for `pull`, the product with Jᵀ.

    `blocks` names, for each residual, one that must belong to the same point.
    """
    planner = _Planner(record(pull, residuals), blocks)
    plan, choices = planner.without_chains({})
    while plan.falls_back():
        trials = map(planner.without_chains, planner.narrow_cuts(plan, choices))
        if not (better := next((x for x in trials if _pays(x[0], plan)), None)):
            break
        plan, choices = better
    return plan


def _pays(new: Plan, old: Plan) -> bool:
    """Whether more cuts are worth compiling: they halve the work, or end a fallback."""
    return (2 if new.falls_back() else 1) * new.usual_work() < old.usual_work()


class _Planner:
    def __init__(self, program: Program, blocks: Labels | None):
        self.program, self.blocks = program, blocks

    # Only a program that needs a cut pays for these two.
    @functools.cached_property
    def _linear_from(self) -> set[Value]:
        return linear_from(self.program)

    @functools.cached_property
    def _cuttable(self) -> set[Value]:
        return self._linear_from | terms_of(self.program)

    def _narrower(self, value: Value, others: Values) -> Values:
        better = value in self._cuttable and value.size < total_size(others)
        return frozenset([value]) if better else others

    def _narrowest(self, program: Program) -> dict[Value, Values]:
        """For each value, few entries on which alone it depends."""
        cuts = {x: frozenset([x]) for x in program.inputs}
        for op in program.operations:
            before = _union(cuts[x] for x in op.varying().values())
            cuts |= {x: self._narrower(x, before) for x in op.outputs}
        return cuts

    def _tail(self, values: Sequence[Value]) -> Program:
        return restricted(self.program, {*self.program.inputs}, values)[0]

    def _batched_tail(self, values: Sequence[Value]) -> Plan | None:
        """The plan of a tail, if a few passes give all its rows."""
        if not all(x in self._linear_from and x.size for x in values):
            return None
        plan = follow(self._tail(values))
        if isinstance(plan, Chain) or plan.falls_back():
            return None
        # Its loops would have to run as one group.
        held = sum(loop.entries(None) for loop in plan.loops())
        small = held <= chunk_entries(LOOP_ENTRIES)
        return plan if small and plan.largest_point <= FEW_PASSES else None

    def without_chains(self, choices: Choices) -> tuple[Plan, Choices]:
        """The plan with these cuts, and with those that its chains and gathers need."""
        while True:
            main, before = restricted(self.program, choices)
            scattered = {x for x in choices if choices[x].how == "scattered"}
            scatters, kept = {}, []
            for op in main.operations:
                if scattered.isdisjoint(op.outputs):
                    kept.append(op)
                else:
                    scatters[op.outputs[0]] = op
            main = main._replace(operations=kept)
            found = follow(main, self.blocks)
            if isinstance(found, Chain):
                choices = choices | self._break(found, main)
                continue
            sources = {
                x: (op.inputs[PLACINGS[op.name]], op)
                if (op := scatters.get(x))
                else (before[x], None)
                for x in choices
                if choices[x].how != "cut" and not before[x].is_zero
            }
            # A later cut may have cost some entries their labels.
            lost = [x for x in sources if sources[x][0] not in found.labels]
            more = {x: _Choice(choices[x].cause) for x in lost} or self._gathers(found)
            if not more:
                return self._assembled(found, choices, before, sources), choices
            choices = choices | more

    def _break(self, chain: Chain, main: Program) -> Choices:
        """Cut the input of the chain's operation that depends on the fewest entries."""
        op, narrowest = chain.op, self._narrowest(main)
        inputs = (x for x in reversed(op.inputs) if x in chain.labels)
        value = min(inputs, key=lambda x: total_size(narrowest[x]))
        cause = _written(op, value, main)
        # A stencil's entries are too many to cut, and of many points.
        many = min(total_size(narrowest[value]), chain.labels[value].size) > FEW_PASSES
        if many and op.name in _JOINS and self._batched_tail([value]):
            return {value: _Choice(cause, "placed")}
        return dict.fromkeys(narrowest[value], _Choice(cause))

    def _gathers(self, plan: Plan) -> Choices:
        """The scatters into zeros that no rule could follow, and that can be placed."""
        return {
            op.outputs[0]: _Choice(op, "scattered")
            for op in plan.unsummed()
            if op.name in PLACINGS
            and op.inputs[0].is_zero
            and op.inputs[PLACINGS[op.name]] in plan.labels
            and self._batched_tail(op.outputs)
        }

    def narrow_cuts(self, plan: Plan, choices: Choices) -> Iterable[Choices]:
        """More and more cuts, each of which spares the buckets a heavy operation."""
        narrowest = self._narrowest(restricted(self.program, choices)[0])
        origins, needs, wanted, spared = origins_of(plan), {}, {}, Counter()
        for op, sum_ in plan.repeated:
            inputs = op.varying().values()
            loose = [needs[x] for x in inputs if x not in plan.labels]
            # A sum of values with different points is mended by cutting just one.
            apart = min((narrowest[x] for x in inputs), key=total_size)
            whole = [apart] if op.name in _JOINS else [narrowest[x] for x in inputs]
            need = _union(loose or whole)
            needs |= {x: self._narrower(x, need) for x in op.outputs}
            if sum_ is None and op.name not in LIGHT:
                wanted.setdefault(need, origins[id(op)])
                spared[need] += op.work()
        least, tried = spared.total() / USUAL_RANK, {}
        for width in _WIDTHS:
            needed = (x for x in wanted if total_size(x) <= width and spared[x] > least)
            cuts = {x: _Choice(wanted[need]) for need in needed for x in need}
            if cuts.keys() != tried.keys():
                tried = cuts
                yield choices | cuts

    def _by_tail(self, values: Collection[Value]) -> list[list[Value]]:
        """`values`, together where their tails share their heaviest operation."""
        groups: dict[Value | None, list[Value]] = {}
        for value in (x for x in self.program.values() if x in values):
            operations = self._tail([value]).operations
            heaviest = max(operations, key=Operation.work, default=None)
            groups.setdefault(heaviest and heaviest.outputs[0], []).append(value)
        return [*groups.values()]

    def _assembled(
        self,
        plan: Plan,
        choices: Choices,
        before: dict[Value, Value],
        sources: Mapping[Value, tuple[Value, Operation | None]],
    ) -> Plan:
        cuts, placed = [], []
        cut = {x for x in choices if x not in sources and not before[x].is_zero}
        for group in self._by_tail({x for x in cut if x.size}):
            causes, few = (
                [choices[x].cause for x in group],
                total_size(group) <= MAX_PASSES,
            )
            cuts.append(Cut([before[x] for x in group], self._tail(group), causes, few))
        for together in self._by_tail(sources):
            joint = self._batched_tail(together)
            for group in [together] if joint else [[x] for x in together]:
                entries = [sources[x] for x in group]
                labels = [np.broadcast_to(plan.labels[x], x.shape) for x, _ in entries]
                tail = joint or self._batched_tail(group)
                assert tail
                flat = np.concatenate(labels, axis=None)
                placed.append(
                    Placed(entries, flat, tail, [choices[x].cause for x in group])
                )
        return plan._replace(program=self.program, cuts=cuts, placed=placed)


def _union(sets: Iterable[Values]) -> Values:
    return frozenset().union(*sets)


def _written(op: Operation, value: Value, program: Program) -> Operation:
    """`op`, or if it only adds up cotangents, what gave it `value`."""
    makers = (x for x in program.operations if value in x.outputs)
    return next(makers, op) if op.name == "add_any" else op


def origins_of(plan: Plan) -> dict[int, Operation]:
    """For the id of each repeated operation, the one at which its points were lost."""
    origins, lost_at = {}, {}
    for op, _ in plan.repeated:
        earlier = (
            lost_at[x] for x in op.inputs if x in lost_at and x not in plan.labels
        )
        origins[id(op)] = next(earlier, op)
        lost_at |= dict.fromkeys(op.outputs, origins[id(op)])
    return origins
