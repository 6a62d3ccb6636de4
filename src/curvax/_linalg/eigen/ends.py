"""The bottom of a spectrum, and its two ends together, from searches for the top."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._operators.base import AbstractSymmetricOperator
from ..._operators.products import products
from ..._trees import Structure, flat_mv, norm, ravel, unravel
from ..._workarounds import dot


class Pairs(NamedTuple):
    """What an iteration found, on flat vectors."""

    values: Float[Array, " k"]
    rows: Float[Array, "k n"]
    residual_norms: Float[Array, " k"]
    products: Int[Array, ""]
    scale: Float[Array, ""]  # the estimate of ‖A‖ that `rtol` refers to
    asymmetry: Float[Array, ""]  # the largest |uᵀAv − vᵀAu| that was met
    finished: Bool[Array, ""]  # false if the step cap ended the iteration


# The top k pairs of an operator.
Search = Callable[[lx.AbstractLinearOperator, int], Pairs]


class _Reversed(AbstractSymmetricOperator):
    """−A, but with the vectors of `found` moved to below all else."""

    operator: lx.AbstractLinearOperator
    found: Pairs | None

    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        v, mv = ravel(vector), flat_mv(self.operator)
        if self.found is None:
            return unravel(self.in_structure(), -mv(v))
        rows, scale = self.found.rows, self.found.scale
        along = dot(dot(rows, v), rows)
        image = mv(v - along)
        image -= dot(dot(rows, image), rows)
        lowered = jnp.where(scale > 0, 1.25 * scale, 1) * along
        return unravel(self.in_structure(), -image - lowered)

    def in_structure(self) -> Structure:
        return self.operator.in_structure()

    def _is_positive_semidefinite(self) -> bool:
        return False


def smallest(search: Search, operator: lx.AbstractLinearOperator, k: int) -> Pairs:
    pairs = search(_Reversed(operator, None), k)
    return pairs._replace(values=-pairs.values)


def by_magnitude(search: Search, operator: lx.AbstractLinearOperator, k: int) -> Pairs:
    """The k of largest size among the top k, and the bottom k of what those leave."""
    top, rest = search(operator, k), operator.in_size() - k
    bottom = search(_Reversed(operator, top), min(k, rest)) if rest else None
    return _merged(operator, top, bottom)


@eqx.filter_jit
def _merged(
    operator: lx.AbstractLinearOperator, top: Pairs, bottom: Pairs | None
) -> Pairs:
    parts = [top] if bottom is None else [top, bottom._replace(values=-bottom.values)]
    values = jnp.concatenate([x.values for x in parts])
    chosen = jnp.argsort(-jnp.abs(values))[: len(top.values)]
    values, rows = values[chosen], jnp.concatenate([x.rows for x in parts])[chosen]
    residuals = products(operator, rows) - values[:, None] * rows
    return Pairs(
        values,
        rows,
        jax.vmap(norm)(residuals),
        sum((x.products for x in parts), jnp.int32(len(rows))),
        jnp.maximum(top.scale, jnp.abs(values[0])),
        jnp.maximum(top.asymmetry, parts[-1].asymmetry),
        top.finished & parts[-1].finished,
    )
