"""A low-rank operator plus damping, and its inverse."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from .._checks import check_fits, checked_damping, error_if
from .._trees import Structure, dtype_of, flat_mv, ravel, unravel
from .._workarounds import cho_solve, one_at_a_time
from .base import AbstractSymmetricOperator
from .low_rank import AbstractLowRankOperator, TruncatedEigenLinearOperator


class WoodburyLinearOperator(AbstractSymmetricOperator):
    """M = low_rank + damping·I.

    **Arguments:**

    - `low_rank`: a `TruncatedEigenLinearOperator`, a `GramLinearOperator` or a
        `RowSketch`.
    - `damping`: a number ≥ 0.
    - `complement`: for VΛVᵀ with orthonormal V, the value that M takes on the
        complement of V in place of the damping. λ_k + damping is the Nyström scaling.
    """

    low_rank: AbstractLowRankOperator
    damping: Float[Array, ""]
    complement: Float[Array, ""] | None

    def __init__(
        self,
        low_rank: AbstractLowRankOperator,
        damping: ArrayLike,
        *,
        complement: ArrayLike | None = None,
    ):
        if not isinstance(low_rank, AbstractLowRankOperator):
            raise TypeError(
                f"`low_rank` is a {type(low_rank).__name__}. Pass a "
                "`TruncatedEigenLinearOperator`, a `GramLinearOperator` or a row "
                "sketch."
            )
        dtype = dtype_of(low_rank.in_structure())
        self.low_rank = low_rank
        self.damping = checked_damping(damping, dtype)
        self.complement = None
        if complement is not None:
            if not isinstance(low_rank, TruncatedEigenLinearOperator):
                raise TypeError(
                    "`complement` needs eigenvectors. Pass a "
                    "`TruncatedEigenLinearOperator`, or leave `complement` out."
                )
            self.complement = error_if(
                checked_damping(complement, dtype, "complement"),
                ~_is_orthonormal(low_rank._rows(), jnp.finfo(dtype).eps ** 0.5),
                "`complement` needs orthonormal eigenvectors. Orthonormalise them, or "
                "leave `complement` out.",
            )

    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        v = ravel(vector)
        product = flat_mv(self.low_rank)(v) + self.damping * v
        if self.complement is not None:
            assert isinstance(self.low_rank, TruncatedEigenLinearOperator)
            rows = self.low_rank._rows()
            product += (self.complement - self.damping) * (v - rows @ v @ rows)
        return unravel(self.in_structure(), product)

    def _diagonal(self) -> Float[Array, " n"]:
        if self.complement is not None:
            return super()._diagonal()
        return self.low_rank._diagonal() + self.damping

    def in_structure(self) -> Structure:
        return self.low_rank.in_structure()

    def inverse(self) -> "WoodburyInverseLinearOperator":
        """M⁻¹, positive definite and backward stable however small the damping.

        Orthonormal eigenvectors are used as they are. Any other factor is first
        orthogonalised, at 4k²n operations and a second k × n array. A product then
        costs 8kn operations.
        """
        if self.complement is None:
            rank, n = jax.eval_shape(lambda: self.low_rank._factor()).shape
            check_fits(
                f"The inverse at rank {rank:,}",
                2 * rank * n + 4 * min(rank, n) * rank,
                self.damping.dtype,
                "Lower the rank.",
            )
        fixed = jax.lax.stop_gradient(self)
        low_rank, damping = fixed.low_rank, fixed.damping
        complement = damping if fixed.complement is None else fixed.complement
        complement = error_if(
            complement,
            jnp.minimum(complement, damping) == 0,
            "With no damping a low-rank operator has no inverse. Pass a `damping` > 0.",
        )
        basis, triangle = _factorise(low_rank, damping, fixed.complement is None)
        return WoodburyInverseLinearOperator(self, basis, triangle, complement)


class WoodburyInverseLinearOperator(AbstractSymmetricOperator):
    """What `WoodburyLinearOperator.inverse` returns.

    With orthonormal rows Q that span the low-rank part, and QMQᵀ = TᵀT, this is
    Qᵀ(TᵀT)⁻¹Q + (I − QᵀQ)/complement.
    """

    operator: WoodburyLinearOperator
    basis: Float[Array, "k n"]
    triangle: Float[Array, "k k"]
    complement: Float[Array, ""]

    @eqx.filter_jit
    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        def solve(_: object, v: Float[Array, " n"]) -> Float[Array, " n"]:
            core = functools.partial(cho_solve, self.triangle.T)
            return woodbury_solve(self.basis, core, self.complement, v)

        # Derivatives come from M itself, since those of QR fail at deficient rank.
        solution = jax.lax.custom_linear_solve(
            flat_mv(self.operator), ravel(vector), solve, symmetric=True
        )
        return unravel(self.in_structure(), solution)

    def in_structure(self) -> Structure:
        return self.operator.in_structure()

    def inverse(self) -> WoodburyLinearOperator:
        return self.operator


def woodbury_solve(
    basis: Float[Array, "k n"],
    core: Callable[[Float[Array, " k"]], Float[Array, " k"]],
    complement: Float[Array, ""],
    v: Float[Array, " n"],
) -> Float[Array, " n"]:
    """Apply `core` within the span of `basis`, and divide by `complement` outside."""
    inside = basis @ v
    outside = v - inside @ basis
    # Project twice: rounding leaves a trace of the basis in `outside`, and dividing
    # by a tiny damping would let that swamp the answer.
    trace = basis @ outside
    return (core(inside + trace) - trace / complement) @ basis + outside / complement


@one_at_a_time
def _orthogonalise(
    factor: Float[Array, "k n"], damping: Float[Array, ""]
) -> tuple[Float[Array, "k n"], Float[Array, "k k"]]:
    q, r = jnp.linalg.qr(factor.T)
    # A second QR factors RRᵀ + damping·I without squaring R.
    shift = jnp.sqrt(damping) * jnp.eye(len(r), dtype=r.dtype)
    return q.T, jnp.linalg.qr(jnp.concatenate([r.T, shift]), mode="r")


def _is_orthonormal(rows: Float[Array, "k n"], tolerance: ArrayLike) -> Bool[Array, ""]:
    """Whether the rows that are not zero are orthonormal, by one probe."""
    probe = jax.random.normal(jax.random.key(0), rows.shape[:1], rows.dtype)
    probe = jnp.where(jnp.any(rows != 0, axis=1), probe, 0)
    error = rows @ (probe @ rows) - probe
    return jnp.linalg.norm(error) <= tolerance * jnp.linalg.norm(probe)


@jax.jit(static_argnums=2)
def _factorise(
    low_rank: AbstractLowRankOperator, damping: Float[Array, ""], check: bool
) -> tuple[Float[Array, "k n"], Float[Array, "k k"]]:
    def orthogonalise() -> tuple[Array, Array]:
        return _orthogonalise(low_rank._factor(), damping)

    if not isinstance(low_rank, TruncatedEigenLinearOperator):
        return orthogonalise()
    rows = low_rank._rows()
    ready = rows, jnp.diag(jnp.sqrt(low_rank.eigenvalues.astype(rows.dtype) + damping))
    if not check:
        return ready
    if len(rows) > rows.shape[1]:
        return orthogonalise()
    orthonormal = _is_orthonormal(rows, 100 * jnp.finfo(rows.dtype).eps)
    return jax.lax.cond(orthonormal, lambda: ready, orthogonalise)
