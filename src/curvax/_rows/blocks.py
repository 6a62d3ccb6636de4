"""Find the diagonal blocks of a symmetric matrix from the program of its product."""

from collections.abc import Callable

import numpy as np
from jaxtyping import PyTree

from .._trees import Structure, size_of
from .labels import Labels, Points
from .recording import record
from .rules import propagate


class _Blocks(Points):
    """Points without a batch: entries that mix along any axis share a block."""

    def axis(self, labels: Labels) -> None:
        return None


def find_blocks(mv: Callable[[PyTree], PyTree], structure: Structure) -> Labels:
    """For each row of a symmetric matrix, the first row of its block.

    No entry links two blocks. Rows that the rules cannot follow form one block.
    """
    program = record(mv, structure)
    blocks, rows = _Blocks(size_of(structure)), program.input_labels()
    labels = dict(rows)
    for op in program.operations:
        if isinstance(outcome := propagate(blocks, op, labels), list):
            labels.update(zip(op.outputs, outcome, strict=True))
    lost = []
    for own, image in zip(rows.values(), program.outputs, strict=True):
        if image in labels:
            blocks.unite(own, labels[image])
        elif image.varies:
            lost.append(own.ravel())
    # By symmetry, what links a lost row to one that was followed has been seen.
    if lost:
        blocks.collapse(np.concatenate([*lost, [blocks.nothing]]), [0])
    return blocks.root[:-1]
