"""The policy for small problems: form the Jacobian and solve by QR, as MINPACK does."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ...._checks import check_fits
from ...._chunks import Chunk, over_chunks
from ...._linalg.qr import damped_pseudoinverse, dense_entries, rank_revealing_qr
from ...._trees import column_norms, norm, reciprocal
from ...._workarounds import dot
from ..curvature import AbstractCurvature, AbstractDampedSystem, Direction
from ..model import Count, Flag, Model, Residuals, Scalar, Unknowns
from .base import SKETCH, AbstractPolicy, Approximation

_PASSES_AT_ONCE = 64


class DensePolicy(AbstractPolicy):
    """Form J by min(m, n) passes, and solve by QR in O(mn·min(m, n)) operations.

    A residual with one mode of differentiation takes m reverse or n forward passes.
    """

    def init(self, y: Unknowns, residuals: int, memory: int) -> None:
        cure = "Use `SketchPolicy`, or raise `HFNGD(memory=...)`."
        entries = dense_entries(residuals, len(y))
        check_fits("The dense Jacobian", entries, y.dtype, cure, memory)

    def approximate(self, model: Model, key: PRNGKeyArray) -> Approximation:
        (m,), (n,), budget = model.residual.shape, model.y.shape, model._budget
        budget.check(dense_entries(m, n), "A step with the dense J")
        affordable = (budget.spare - dense_entries(m, n)) // (
            budget.per_product + m + n
        )
        product, count, length = (model.pull, m, n) if m < n else (model.push, n, m)

        def write(lines: Array, chunk: Chunk) -> Array:
            units = jax.nn.one_hot(chunk.indices, count, dtype=lines.dtype)
            return chunk.into(lines, jax.vmap(product)(units))

        lines = jnp.zeros((count, length), model.y.dtype)
        lines = over_chunks(write, lines, count, min(affordable, _PASSES_AT_ONCE))
        transposed = lines.T if m < n else lines
        return Approximation(column_norms(transposed.T), SKETCH.dense, transposed)

    def factor(
        self,
        model: Model,
        approximation: Approximation,
        scale: Unknowns,
        state: Any,
        key: PRNGKeyArray,
    ) -> tuple[AbstractCurvature, Any, int]:
        columns = approximation.columns
        normalised = reciprocal(columns)[:, None] * approximation.data
        basis, core, rank = rank_revealing_qr(normalised, model.eps)
        return _Dense(model, columns, scale, rank, normalised, basis, core), state, 0


class _Dense(AbstractCurvature):
    """With C the norms of J's columns, JC⁻¹ = `basis`ᵀ·`core`."""

    normalised: Float[Array, "n m"]  # The transpose of JC⁻¹.
    basis: Float[Array, "k m"]
    core: Float[Array, "k n"]

    @property
    def floor(self) -> float:
        # The core has no rounding left in it, so the damping has only units to undo.
        return self.model.eps**4

    def damped(self, damping: Scalar) -> AbstractDampedSystem:
        shift = jnp.maximum(damping, self.floor)
        core = self.core * (self.columns * self.scale)[None]
        inverse = damped_pseudoinverse(core, shift)
        return _DenseSystem(damping, shift, jnp.zeros_like(shift), self, inverse)

    @property
    def is_singular(self) -> Flag:
        return self.rank < jnp.sum(self.columns > 0, dtype=self.rank.dtype)

    @property
    def has_collapsed(self) -> Flag:
        (n, m), rows = self.normalised.shape, jnp.linalg.norm(self.normalised, axis=0)
        return self.is_singular & (
            jnp.sum(rows > self.model.eps**0.5) <= min(n, m // 2)
        )

    @property
    def firm_rank(self) -> Count:
        firm = jnp.max(jnp.abs(self.core), axis=1) > self.model.eps ** (2 / 3)
        return jnp.sum(firm, dtype=jnp.int32)

    def sensitivities(self, weights: Unknowns, key: Any = None) -> Residuals:
        unit = self.model.unit
        moves = (self.columns * weights / unit)[:, None] * self.normalised
        return unit * jnp.linalg.norm(moves, axis=0)

    @property
    def noise(self) -> Scalar:
        """Row by row, so that a heavy row which is satisfied adds little."""
        model = self.model
        residual = jnp.abs(model.residual) / model.unit
        rounding = model.eps * (residual + self.sensitivities(model.y) / model.unit)
        return jnp.minimum(4 * dot(rounding, residual + rounding), 1 / model.eps)

    def undamped(self, direction: Direction) -> tuple[Unknowns, Scalar]:
        model = self.model
        projected = dot(self.basis, model.residual / model.unit)
        inverse = damped_pseudoinverse(self.core, jnp.full_like(model.size, self.floor))
        change = -model.unit * reciprocal(self.columns) * dot(inverse, projected)
        return change, dot(projected, projected)


class _DenseSystem(AbstractDampedSystem):
    curvature: _Dense
    inverse: Float[Array, "n k"]

    def _solve(
        self, b: Residuals, *stopping: Any, start: Unknowns | None = None
    ) -> Direction:
        dense, size = self.curvature, norm(b)
        projected = dot(dense.basis, b * reciprocal(size))
        x = -dot(self.inverse, projected)
        image = dot(dense.core, dense.columns * dense.scale * x)
        # These terms are positive, so a small gain suffers no cancellation.
        gain = dot(image, image) + 2 * self.shift * dot(x, x)
        gradient = dense.columns * dot(projected, dense.core)
        return self._direction(size * dense.scale * x, gain, gradient)

    def estimate(self, b: Residuals, minus: Unknowns | None = None) -> Direction:
        dense, projected = self.curvature, dot(self.curvature.basis, b)
        if minus is not None:
            projected -= dot(dense.core, dense.columns * minus)
        return self._direction(-dense.scale * dot(self.inverse, projected))
