"""Search a compiled program for operations that may wait on each other for ever.

The compiled text shows what lineax's primitives, batching rules and the partitioner
hide in a jaxpr.
"""

import re

COLLECTIVE = re.compile(r" (all-\w+|all-to-all|collective-\w+|reduce-scatter)\(")


def unordered_pairs(compiled, is_wanted):
    """Lines that are wanted, or call such lines, of which neither needs the other."""
    pairs, holders = [], set()
    text = re.sub(r"metadata=\{[^}]*\}", "", compiled.as_text())
    for name, body in re.findall(r"^(?:ENTRY )?(%\S+) .*\{\n((?:  .*\n)+)", text, re.M):
        waits_for, found = {}, {}
        for line in body.splitlines():
            own, *used = re.findall(r"%[\w.-]+", line)
            waits_for[own] = set().union(*(waits_for.get(x, ()) for x in used))
            if is_wanted(line) or holders.intersection(used):
                pairs += [(found[x], line) for x in found.keys() - waits_for[own]]
                found[own] = line
                waits_for[own].add(own)
                holders.add(name)
    return pairs


def racing_lapack_calls(compiled):
    """On a CPU each batched call blocks one of XLA's threads while others work."""
    return unordered_pairs(
        compiled, lambda line: "lapack_" in line and 'num_batch_dims="0"' not in line
    )


def racing_collectives(compiled):
    """On a CPU collectives start in order, but one can overtake those inside a loop."""
    pairs = unordered_pairs(compiled, COLLECTIVE.search)
    return [pair for pair in pairs if not all(map(COLLECTIVE.search, pair))]
