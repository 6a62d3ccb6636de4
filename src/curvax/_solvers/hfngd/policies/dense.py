"""The policy for small problems: form the Jacobian and solve directly."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ...._checks import check_fits
from ...._trees import column_norms, norm, reciprocal
from ...._workarounds import one_at_a_time, qr
from ..budget import check_step_fits, spare_entries
from ..model import Model, Residuals, Scalar, Shape, Unknowns
from ..parts import (
    SKETCH,
    AbstractCurvature,
    AbstractPreconditionerPolicy,
    Count,
    Factor,
    Flag,
    Prepare,
    Solve,
)

_PASSES_AT_ONCE = 64
# Up to this many unknowns Gram-Schmidt keeps up with LAPACK, and it suits vmap better.
_MAX_GRAM_SCHMIDT = 12


def dense_entries(shape: Shape) -> int:
    """The numbers held: J and its factors, with and without the damping."""
    m, n = shape.residuals, shape.unknowns
    return 4 * (m * n + min(m, n) ** 2)


class DensePolicy(AbstractPreconditionerPolicy):
    """Form J by n forward passes, and solve by QR in O(mn·min(m, n)) operations.

    A residual with no forward mode takes m reverse passes.
    """

    def init(self, shape: Shape) -> None:
        check_fits(
            "The dense Jacobian",
            dense_entries(shape),
            shape.dtype,
            "Use `SketchPolicy`, or raise `HFNGD(memory=...)`.",
            shape.memory,
        )

    def build(
        self, model: Model, state: Any, prepare: Prepare, key: PRNGKeyArray
    ) -> tuple[AbstractCurvature, Any]:
        check_step_fits(model, dense_entries(model.shape), "A step with the dense J")
        few = model.shape.unknowns <= _MAX_GRAM_SCHMIDT
        kind = _GramSchmidt if few else _Householder
        return kind(model, _transposed_jacobian(model), prepare), state


def _transposed_jacobian(model: Model) -> Float[Array, "n m"]:
    (n, m, dtype, _), linear = model.shape, model.linear
    by_rows = linear.reverse_only and (m <= n or not linear.is_two_way())
    product, count = (model.pull, m) if by_rows else (model.push, n)
    per_pass = m + n + model.footprint // dtype.itemsize
    affordable = (spare_entries(model) - dense_entries(model.shape)) // per_pass
    batch = max(1, min(affordable, _PASSES_AT_ONCE))
    if count <= batch:
        stacked = jax.vmap(product)(jnp.asarray(np.eye(count, dtype=dtype)))
    else:
        stacked = jax.lax.map(
            lambda i: product(jax.nn.one_hot(i, count, dtype=dtype)),
            jnp.arange(count),
            batch_size=batch,
        )
    return stacked.T if by_rows else stacked


class _Factors(NamedTuple):
    """For [J; √shift·I] = QR, the solution for b is −R⁻¹Qᵀ[b; 0]."""

    left: Float[Array, "k m"]  # The transposes of the top of Q, and of R⁻¹.
    right: Float[Array, "k n"]
    x: Unknowns  # The solution for the residual over its norm.


def _row(x: Array, k: Count) -> Array:
    return jax.lax.dynamic_index_in_dim(x, k, allow_negative_indices=False)


class _Dense(AbstractCurvature):
    def __init__(self, model: Model, transposed: Float[Array, "n m"], prepare: Prepare):
        super().__init__(model, column_norms(transposed.T), prepare)
        self.transposed = self.scale[:, None] * transposed
        self.floor = 100 * model.eps**2  # QR does not square the condition number.
        self.rank = jnp.int32(min(transposed.shape))
        self.kind = SKETCH.dense

    @abc.abstractmethod
    def _factors(self, shift: Scalar) -> _Factors: ...

    def factor(self, damping: Scalar) -> Factor:
        shift = jnp.maximum(damping, self.floor)
        data = self._factors(shift)
        return super().factor(damping)._replace(shift=shift, data=data)

    def barely_damps(self, factor: Factor) -> Flag:
        return factor.shift * jnp.sum(factor.data.right**2) < 1e-3

    def precondition(self, factor: Factor, v: Unknowns) -> Unknowns:
        return factor.data.right @ v @ factor.data.right

    def solve(
        self,
        factor: Factor,
        b: Residuals,
        rtol: ArrayLike = 0.0,
        max_steps: int = 0,
        euclidean: bool = False,
    ) -> Solve:
        left, right, x = factor.data
        if b is self.model.residual:
            size, b = self.model.size, b / self.model.unit
        else:
            size = norm(b)
            b = b * reciprocal(size)
            x = -(left @ b) @ right
        projected, gradient = left @ b, self.transposed @ b
        gain = jnp.sum(jnp.concatenate([projected**2, factor.shift * x**2]))
        return Solve(size * x, gradient, gain, jnp.int32(0), jnp.array(True))

    def estimate(
        self, factor: Factor, b: Residuals, minus: Unknowns | None = None
    ) -> tuple[Unknowns, Count]:
        if minus is not None:
            b = b - minus @ self.transposed
        left, right, _ = factor.data
        return -jnp.sum((left @ b)[:, None] * right, axis=0), jnp.int32(0)


class _GramSchmidt(_Dense):
    """Modified Gram-Schmidt on the rows of [Jᵀ, √shift·I].

    It turns the identity block into √shift·R⁻ᵀ, which spares every triangular solve.
    The residual rides along as one more row, which makes its solution as stable as
    Householder's.
    """

    def _factors(self, shift: Scalar) -> _Factors:
        n, m = self.transposed.shape

        def sweep(k: Count, rows: Array) -> Array:
            pivot = _row(rows, k)
            products = rows @ pivot[0]
            inverse, index = jax.lax.rsqrt(_row(products, k)), jnp.arange(n + 1)
            kept = jnp.where(index == k, inverse, 1)
            overlaps = jnp.where(index > k, products * inverse * inverse, 0)
            return kept[:, None] * rows - overlaps[:, None] * pivot

        b = self.model.residual / self.model.unit
        per_root = jax.lax.rsqrt(shift)
        damping = shift * per_root * np.eye(n + 1, n, dtype=shift.dtype)
        rows = jnp.hstack([jnp.vstack([self.transposed, b]), damping])
        rows = jax.lax.fori_loop(0, n, sweep, rows)
        return _Factors(rows[:n, :m], rows[:n, m:] * per_root, rows[n, m:] * per_root)


class _Householder(_Dense):
    """LAPACK's QR reduces J to a square once, and then factors it at each damping."""

    def __init__(self, model: Model, transposed: Float[Array, "n m"], prepare: Prepare):
        super().__init__(model, transposed, prepare)
        self.tall = model.shape.residuals >= model.shape.unknowns
        self.basis, core = qr(self.transposed.T if self.tall else self.transposed)
        self.core = core if self.tall else core.T

    def _factors(self, shift: Scalar) -> _Factors:
        left, right = _damped_qr(self.core, jnp.sqrt(shift))
        if self.tall:
            left = left @ self.basis.T
        else:
            right = right @ self.basis.T
        b = self.model.residual / self.model.unit
        return _Factors(left, right, -(left @ b) @ right)


@one_at_a_time
def _damped_qr(square: Float[Array, "k k"], root: Scalar) -> tuple[Array, Array]:
    identity = jnp.eye(len(square), dtype=square.dtype)
    q, r = jnp.linalg.qr(jnp.vstack([square, root * identity]))
    return q[: len(square)].T, jsl.solve_triangular(r, identity).T
