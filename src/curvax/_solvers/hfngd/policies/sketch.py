"""The default policy: a fresh row sketch at every step."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jaxtyping import Array, Float, PRNGKeyArray

from ...._checks import check_count
from ...._devices import one_at_a_time
from ...._linalg.sketch.cost import affordable_rank, sketch_entries
from ...._linalg.sketch.kernel import folded, lower_kernel, shifted_cholesky
from ...._linalg.sketch.plan import Plan, make_plan
from ...._linalg.sketch.sketch import RowSketch, draw
from ...._trees import column_norms
from ..budget import check_step_fits, spare_entries
from ..model import Model, Residuals, Scalar, Shape, Unknowns
from ..parts import (
    SKETCH,
    AbstractCurvature,
    AbstractPreconditionerPolicy,
    Count,
    Factor,
    Prepare,
    Report,
)

_FIRST_RANK = 128

# A square matrix by columns, repeated to fill the largest rank. Kept flat, it is
# not transposed for LAPACK every time that it enters a loop.
Packed = Float[Array, " top*top"]


def _unpacked(packed: Packed, rank: int) -> Float[Array, "k k"]:
    return packed[: rank**2].reshape(rank, rank).T


class _State(NamedTuple):
    level: Count  # The index of the rank in use.
    least_shift: Scalar


class SketchPolicy(AbstractPreconditionerPolicy):
    """Precondition with (YᵀY + μI)⁻¹ for a row sketch Y of the Jacobian.

    The rank starts near 128 and doubles whenever the sketch fills up. A step costs
    a few products, k²n operations and kn numbers.

    **Arguments:**

    - `max_rank`: the largest rank. The memory budget lowers it, and so does a
        residual whose batch is not found.
    """

    max_rank: int = 1024

    def __check_init__(self) -> None:
        check_count(self.max_rank, "max_rank")

    def init(self, shape: Shape) -> _State:
        return _State(jnp.int32(0), jnp.zeros((), shape.dtype))

    def _ranks(self, model: Model, plan: Plan) -> list[int]:
        """The ranks that a step may use, each twice the one before."""
        devices = model.devices.count
        top = affordable_rank(plan, self.max_rank, spare_entries(model), devices)
        needed = sketch_entries(plan, top, devices)
        check_step_fits(model, needed, "A step with the smallest sketch")
        levels = max(1, (top // _FIRST_RANK).bit_length())
        return [top >> (levels - 1) << level for level in range(levels)]

    def build(
        self, model: Model, state: _State, prepare: Prepare, key: PRNGKeyArray
    ) -> tuple[AbstractCurvature, _State]:
        plan = make_plan(model.linear.pull, model.outputs)
        ranks = self._ranks(model, plan)
        key = model.devices.after((model.size, model.linear.aux), key)
        sketch = draw(plan, model.linear.inputs, ranks[-1], key)
        return _Sketched(model, prepare, sketch, ranks, state), state

    def adapt(self, curvature: "_Sketched", state: _State, report: Report) -> _State:
        # A sketched step gains from noise; a preconditioner wants rows to spare.
        crowded = jnp.where(report.exact | ~report.accepted, 0.5, 0.8)
        grows = report.factor.fill > crowded.astype(report.factor.fill.dtype)
        grows &= state.level + 1 < len(curvature.ranks)
        # Far below the damping that the sketch can resolve, a smaller shift only
        # blows up the directions that it missed.
        resolved = report.factor.effective_damping / 10
        return _State(
            state.level + grows.astype(jnp.int32),
            jnp.where(grows | ~(report.factor.fill > 0.5), 0, resolved),
        )


def _packed(top: int, square: Float[Array, "k k"]) -> Packed:
    flat = jax.lax.optimization_barrier(square.T.ravel())
    return jnp.tile(flat, top**2 // len(flat))  # XLA pads with zeros far slower.


def _kernel(top: int, rank: int, rows: Array, scale: Unknowns) -> Packed:
    return _packed(top, lower_kernel(rows, scale, rank))


def _cholesky(
    top: int, rank: int, kernel: Packed, shift: Scalar, signs: Array
) -> tuple[Packed, Scalar]:
    lower, fill = shifted_cholesky(_unpacked(kernel, rank), shift, signs)
    return _packed(top, lower), fill


class _Sketched(AbstractCurvature):
    """Shapes are those of the largest rank; a smaller one adds its rows together."""

    def __init__(
        self,
        model: Model,
        prepare: Prepare,
        sketch: RowSketch,
        ranks: list[int],
        state: _State,
    ):
        columns = column_norms(folded(sketch.factor, ranks[0]))
        super().__init__(model, model.devices.gather(columns), prepare)
        self.scale = model.devices.replicate(self.scale)
        self.sketch, self.ranks, self.level = sketch, ranks, state.level
        self.rank = jnp.asarray(ranks, jnp.int32)[state.level]
        self.kind = getattr(SKETCH, sketch.kind)
        kernel = functools.partial(_kernel, ranks[-1])
        self.kernel = self._at_rank(kernel, sketch.factor, self.scale)
        trace = jnp.sum((self.scale * self.columns) ** 2)
        self.least_shift = jnp.maximum(self.floor * trace, state.least_shift)

    def _at_rank(self, fn: Callable, *args: Array) -> Any:
        """`fn(rank, *args)`. Under vmap too, only the rank in use is computed."""
        branches = [functools.partial(fn, rank) for rank in self.ranks]
        switch = one_at_a_time(lambda level, *xs: jax.lax.switch(level, branches, *xs))
        return switch(self.level, *args)

    def factor(self, damping: Scalar) -> Factor:
        def attempt(carry: tuple) -> tuple:
            shift = 8 * carry[0]
            inputs = self.kernel, shift, self.sketch.signs
            cholesky = functools.partial(_cholesky, self.ranks[-1])
            return shift, *self._at_rank(cholesky, *inputs), carry[3] + 1

        def failed(carry: tuple) -> Array:
            return jnp.isnan(carry[2]) & (carry[3] < 6)

        # Near the floor, rounding in YYᵀ can outweigh the shift.
        shift = jnp.maximum(damping, self.least_shift) / 8
        start = shift, jnp.zeros_like(self.kernel), jnp.full_like(shift, jnp.nan), 0
        shift, lower, fill, _ = jax.lax.while_loop(failed, attempt, start)
        return Factor(damping, shift, fill, lower)

    def _pseudoinverse(self, factor: Factor, w: Float[Array, " top"]) -> Unknowns:
        """Yᵀ(YYᵀ + shift·I)⁻¹w, for w given at the largest rank."""

        def solve(rank: int, lower: Array, w: Array) -> Array:
            folded = jnp.sum(w.reshape(-1, rank), axis=0)
            z = jsl.cho_solve((_unpacked(lower, rank), True), folded)
            return jnp.tile(z, len(w) // rank)

        image = self._at_rank(solve, factor.data, w) @ self.sketch.factor
        return self.scale * self.model.devices.gather(image)

    def _image(self, v: Unknowns) -> Float[Array, " top"]:
        devices = self.model.devices
        scaled = devices.split(devices.replicate(self.scale * v), 0)
        return devices.replicate(self.sketch.factor @ scaled)

    def precondition(self, factor: Factor, v: Unknowns) -> Unknowns:
        return v - self._pseudoinverse(factor, self._image(v))

    def estimate(
        self, factor: Factor, b: Residuals, minus: Unknowns | None = None
    ) -> tuple[Unknowns, Count]:
        w = self.sketch.apply(b).astype(b.dtype)
        if minus is not None:
            w -= self._image(minus)
        return -self._pseudoinverse(factor, w), jnp.int32(0)
