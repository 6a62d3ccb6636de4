"""Tell one problem from another, whatever machine rounded its numbers."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._bounds import box_of
from .._devices import placed_like
from .._trees import ravel, structure_of, unravel
from .stepping import Stepper
from .team import on_host

# Files hold fingerprints, so the blocks and the weights are part of their format.
_BLOCKS = 64
# The units of rounding by which the unknowns are nudged. Another machine's arithmetic
# changes a residual about as much as a nudge of a few units does.
_NUDGE = 64


class Fingerprint(NamedTuple):
    """The residual at one point: its loss, and a weighted sum of each block of rows.

    The weights are random, so a change of sign or order shows. `tolerances` bounds
    what rounding can do to each sum.
    """

    loss: float
    rows: int
    sums: list[float]
    tolerances: list[float]

    def matches(self, other: "Fingerprint") -> bool:
        if self.rows != other.rows:
            return False
        gaps = np.abs(np.subtract(self.sums, other.sums))
        return bool(np.all(gaps <= np.add(self.tolerances, other.tolerances)))

    def has_loss(self, loss: float) -> bool:
        gap = abs((2 * loss) ** 0.5 - (2 * self.loss) ** 0.5)
        return bool(gap <= np.hypot.reduce(self.tolerances))


def fingerprint(stepper: Stepper, y: PyTree[Array], args: PyTree) -> Fingerprint:
    """It costs three evaluations of the residual, two of them to measure its noise."""
    residual = on_host(stepper.residual(y, args))
    eps = _rounding((y, args, residual))
    # Unlike NumPy's newer generators, this one promises the same numbers for ever.
    random = np.random.RandomState(0)
    count = len(residual)
    weights = random.uniform(1, 2, count) * random.choice([-1, 1], count)

    def nudged(x: Array) -> Array:
        factors = 1 - _NUDGE * eps * random.random_sample(x.shape)
        return placed_like(x, (on_host(x) * factors).astype(x.dtype))

    values, box = _finite(residual), box_of(stepper.options, y)
    tolerances = eps**0.5 * np.abs(values)
    for _ in range(2):
        point = jax.tree.map(nudged, y)
        if box is not None:
            point = unravel(structure_of(y), box.clip(ravel(point)))
        nearby = on_host(stepper.residual(point, args))
        with np.errstate(invalid="ignore"):
            tolerances += np.abs(_finite(nearby - residual))
    # A row can be small and steady by chance.
    tolerances += np.median(tolerances)
    starts = np.unique(np.arange(_BLOCKS) * count // _BLOCKS)
    return Fingerprint(
        float(np.hypot.reduce(residual, dtype=float) ** 2 / 2),
        count,
        np.add.reduceat(weights * values, starts).tolist(),
        np.hypot.reduceat(np.abs(weights) * tolerances, starts).tolist(),
    )


def same_point(a: PyTree[Array], b: PyTree[Array]) -> bool:
    """Whether each entry agrees to half of its digits, or of a typical entry's."""

    def agree(a: Array, b: Array) -> bool:
        rtol, first, second = _rounding(a) ** 0.5, on_host(a), on_host(b)
        typical = np.quantile(np.abs(first), 0.5, method="lower") if a.size else 0
        return np.allclose(first, second, rtol, rtol * float(typical))

    return jax.tree.all(jax.tree.map(agree, a, b))


def _rounding(tree: PyTree) -> float:
    """The rounding unit of float64, or of float32 if any array is narrower."""
    arrays = filter(eqx.is_inexact_array, jax.tree.leaves(tree))
    narrow = any(jnp.finfo(x.dtype).bits < 64 for x in arrays)
    return float(np.finfo(np.float32 if narrow else np.float64).eps)


def _finite(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, 0).astype(float)
