"""The paper's Algorithm 1: top eigenpairs, kept up from step to step."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ...._checks import check_count, check_fits, check_tolerances
from ...._linalg.eigen.recurrence import single_run
from ...._linalg.eigen.ritz import sweep
from ...._operators.gauss_newton import GaussNewtonLinearOperator
from ...._operators.low_rank import TruncatedEigenLinearOperator
from ...._operators.products import own_block
from ...._operators.woodbury import WoodburyLinearOperator
from ...._trees import flat_mv
from ..controls.base import Step
from ..curvature import AbstractCurvature, PreconditionedSystem
from ..model import Count, Flag, Model, Scalar, Unknowns
from .base import AbstractPolicy, AbstractRoughCurvature, Approximation

# The basis, its products and two arrays of working space, in units of the basis.
_COPIES = 4
# The vectors in a block product.
_BLOCK = 128


class _Basis(NamedTuple):
    """Ritz pairs. Values and rows past `rank` are zero."""

    values: Float[Array, " capacity"]
    rows: Float[Array, "capacity n"]
    rank: Count
    epoch: Count


class EigenPolicy(AbstractPolicy):
    """Precondition with (VΛVᵀ + μI)⁻¹ for Ritz pairs of G.

    Every `interval` steps the rank k grows if λ_k > `alpha`·μ, and one run of k
    Lanczos steps gives new pairs. In between, Lanczos runs again if
    ‖GV − VΛ‖_F > `epsilon`·‖Λ‖_F; otherwise `sweeps` sweeps of orthogonal iteration
    refresh the pairs. A step costs k products, or 2k, and 4n·`max_rank` numbers.

    **Arguments:**

    - `rank`, `increment`, `max_rank`: where k starts, how it grows and where it
        stops. It also stops at n and at half of the memory budget.
    - `interval`, `alpha`, `epsilon`, `sweeps`: as above. The paper gives a value for
        the first alone.
    - `nystrom`: whether to put λ_k + μ in place of μ on the complement of V.
    """

    rank: int = 250
    increment: int = 50
    max_rank: int = 1500
    interval: int = 10
    alpha: float = 100.0
    epsilon: float = 0.1
    sweeps: int = 1
    nystrom: bool = False

    def __check_init__(self) -> None:
        for name in "rank", "max_rank", "interval", "sweeps":
            check_count(getattr(self, name), name)
        check_tolerances(
            increment=self.increment, alpha=self.alpha, epsilon=self.epsilon
        )

    def init(self, y: Unknowns, residuals: int, memory: int) -> _Basis:
        n, dtype = len(y), y.dtype
        rank = min(self.rank, self.max_rank, n)
        cure = "Lower `rank`, or raise `HFNGD(memory=...)`."
        check_fits(f"A basis of rank {rank}", _COPIES * rank * n, dtype, cure, memory)
        # The linearisation's size is not known yet, so it is left half of the budget.
        fitting = max(rank, memory // (2 * _COPIES * n * dtype.itemsize))
        capacity = min(self.max_rank, n, fitting)
        rows = jnp.zeros((capacity, n), dtype)
        return _Basis(rows[:, 0], rows, jnp.int32(rank), jnp.int32(0))

    def factor(
        self,
        model: Model,
        approximation: Approximation,
        scale: Unknowns,
        state: _Basis,
        key: PRNGKeyArray,
    ) -> tuple[AbstractCurvature, _Basis, Count]:
        model._budget.check(_COPIES * state.rows.size, "A step with this basis")
        start_key, run_key = jax.random.split(key)
        operator = model.operator.scaled(model.unflatten(scale))
        (capacity, n), rank = state.rows.shape, state.rank
        due = state.epoch % self.interval == 0

        def unfinished(carry: tuple[_Basis, Flag, Count]) -> Flag:
            return ~carry[1] & (carry[2] < self.sweeps)

        def refresh(carry: tuple[_Basis, Flag, Count]) -> tuple[_Basis, Flag, Count]:
            basis, _, count = carry
            products = _products(operator, basis.rows, rank)
            drift = jnp.linalg.norm(products - basis.values[:, None] * basis.rows)
            stale = (count == 0) & (
                drift > self.epsilon * jnp.linalg.norm(basis.values)
            )
            basis = jax.lax.cond(stale, lambda: basis, lambda: _swept(basis, products))
            return basis, stale, count + 1

        def lanczos() -> _Basis:
            start = jax.random.normal(start_key, (n,), state.rows.dtype)
            values, rows = single_run(flat_mv(operator), start, capacity, rank, run_key)
            return _Basis(values, rows, rank, state.epoch)

        kept, stale, sweeps = jax.lax.while_loop(
            unfinished, refresh, (state, due, jnp.int32(0))
        )
        basis = jax.lax.cond(stale, lanczos, lambda: kept)
        # A Jacobian that is not finite is for the solver to report, not the operator.
        finite = jnp.all(jnp.isfinite(basis.values))
        values = jnp.where(finite, jnp.maximum(basis.values, 0), 0)
        pairs = TruncatedEigenLinearOperator(values, jnp.where(finite, basis.rows.T, 0))
        lift = values[rank - 1] if self.nystrom else jnp.zeros_like(values[0])
        woodbury = WoodburyLinearOperator(pairs, 1, complement=1)
        curvature = _Eigen(model, approximation.columns, scale, rank, woodbury, lift)
        products = rank * (sweeps + stale.astype(jnp.int32))
        return curvature, basis._replace(epoch=state.epoch + 1), products

    def adapt(self, curvature: "_Eigen", state: _Basis, step: Step) -> _Basis:
        due = state.epoch % self.interval == 0
        too_large = state.values[state.rank - 1] > self.alpha * step.direction.damping
        grown = jnp.minimum(state.rank + self.increment, len(state.rows))
        return state._replace(rank=jnp.where(due & too_large, grown, state.rank))


def _products(
    operator: GaussNewtonLinearOperator, rows: Float[Array, "capacity n"], rank: Count
) -> Float[Array, "capacity n"]:
    """G times the first `rank` rows, by blocks if that pays. The rest are zero."""
    block = own_block(operator, min(_BLOCK, len(rows)))
    size = min(_BLOCK, len(rows)) if block else 1
    times = block.times if block else lambda rows: flat_mv(operator)(rows[0])[None]

    def write(number: Count, images: Array) -> Array:
        part = times(jax.lax.dynamic_slice_in_dim(rows, number * size, size))
        return jax.lax.dynamic_update_slice_in_dim(images, part, number * size, 0)

    count = (rank + size - 1) // size
    return jax.lax.fori_loop(jnp.int32(0), count, write, jnp.zeros_like(rows))


def _swept(basis: _Basis, products: Float[Array, "capacity n"]) -> _Basis:
    """One sweep, on the least of a few static sizes that holds the rank."""
    capacity = len(products)

    def at_size(size: int) -> _Basis:
        done = sweep(basis.rows[:size], products[:size])
        return basis._replace(
            values=basis.values.at[:size].set(done.values),
            rows=basis.rows.at[:size].set(done.next_rows),
        )

    sizes = sorted({-(-capacity // share) for share in (4, 2, 1)})
    index = jnp.searchsorted(jnp.asarray(sizes, jnp.int32), basis.rank)
    return jax.lax.switch(index, [functools.partial(at_size, n) for n in sizes])


class _Eigen(AbstractRoughCurvature):
    woodbury: WoodburyLinearOperator
    lift: Scalar  # What the complement of V gets on top of the damping.

    def damped(self, damping: Scalar) -> PreconditionedSystem:
        shift = jnp.maximum(damping, self.least_shift)
        woodbury = self.woodbury.with_damping(shift)
        woodbury = eqx.tree_at(lambda m: m.complement, woodbury, shift + self.lift)
        return PreconditionedSystem(
            damping, shift, 0 * shift, self, woodbury.inverse().mv
        )
