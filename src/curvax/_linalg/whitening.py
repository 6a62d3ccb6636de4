"""An operator, preconditioned from both sides so that it stays symmetric."""

import lineax as lx
from jaxtyping import Array, Float, PyTree

from .._checks import check_shapes
from .._operators.base import AbstractSymmetricOperator
from .._operators.damped_gram import Eigenpairs
from .._operators.products import Block, Rows, batch_size, products
from .._operators.woodbury import (
    WoodburyInverseLinearOperator,
    WoodburyLinearOperator,
)
from .._trees import Structure, detached, flat_mv, ravel, unravel


def checked_preconditioner(
    preconditioner: object, operator: lx.AbstractLinearOperator
) -> Eigenpairs | None:
    """The eigenpairs of a Woodbury operator, or of the one whose inverse is given."""
    if preconditioner is None:
        return None
    if isinstance(preconditioner, WoodburyInverseLinearOperator):
        preconditioner = preconditioner.operator
    if not isinstance(preconditioner, WoodburyLinearOperator):
        raise TypeError(
            f"`preconditioner` is a {type(preconditioner).__name__}. Pass a "
            "`WoodburyLinearOperator`, as of `nystrom(operator, rank, key=key)`."
        )
    structures = preconditioner.in_structure(), operator.in_structure()
    check_shapes(*structures, "the preconditioner's input")
    return detached(preconditioner)._eigenpairs()


class Whitened(AbstractSymmetricOperator):
    """M^(−½)(A + damping·I)M^(−½), given the eigenpairs of M."""

    operator: lx.AbstractLinearOperator
    damping: Float[Array, ""]
    pairs: Eigenpairs

    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        v = self.pairs.power(-0.5, ravel(vector))
        image = self.pairs.power(-0.5, flat_mv(self.operator)(v) + self.damping * v)
        return unravel(self.in_structure(), image)

    def _block(self, count: int) -> Block | None:
        def times(rows: Rows) -> Rows:
            rows = self.pairs.power(-0.5, rows)
            images = products(self.operator, rows) + self.damping * rows
            return self.pairs.power(-0.5, images)

        return Block(times, 1.0) if batch_size(self.operator, count) > 1 else None

    def in_structure(self) -> Structure:
        return self.operator.in_structure()
