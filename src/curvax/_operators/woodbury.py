"""A low-rank operator plus damping, and its inverse."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from .._checks import check_fits, check_shapes, checked_damping, error_if
from .._devices import Devices
from .._trees import Structure, dtype_of, flat_mv, ravel, unravel
from .._workarounds import (
    ByColumns,
    cho_solve,
    dot,
    solve_lower,
)
from .base import AbstractDampedOperator, AbstractSymmetricOperator, conformed
from .damped_gram import Eigenpairs, eigenpairs, logdet, root_factor
from .kernel import Kernel, Rows, refined_kernel, squared_kernel
from .low_rank import (
    AbstractLowRankOperator,
    GramLinearOperator,
    TruncatedEigenLinearOperator,
)
from .products import as_columns


class WoodburyLinearOperator(AbstractDampedOperator):
    """M = low_rank + damping·I.

    **Arguments:**

    - `low_rank`: a `TruncatedEigenLinearOperator`, a `GramLinearOperator` or a
        `RowSketch`.
    - `damping`: a number ≥ 0.
    - `complement`: for VΛVᵀ with orthonormal V, the value that M takes on the
        complement of V in place of the damping. λ_k + damping is the Nyström scaling.
    - `scale`: the diagonal of D, as a pytree like a vector. Then M is
        D·low_rank·D + damping·I, and the low-rank part is not copied.
    """

    low_rank: AbstractLowRankOperator
    damping: Float[Array, ""]
    complement: Float[Array, ""] | None
    _scale: Float[Array, " n"] | None
    _kernel: Kernel | None

    def __init__(
        self,
        low_rank: AbstractLowRankOperator,
        damping: ArrayLike,
        *,
        complement: ArrayLike | None = None,
        scale: PyTree[ArrayLike] | None = None,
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
        self.complement = self._scale = self._kernel = None
        if scale is not None:
            check_shapes(scale, low_rank.in_structure(), "`scale`")
            self._scale = ravel(scale).astype(dtype)
        if complement is not None:
            eigen = isinstance(low_rank, TruncatedEigenLinearOperator)
            if not eigen or scale is not None:
                raise TypeError(
                    "`complement` needs eigenvectors. Pass a "
                    "`TruncatedEigenLinearOperator` and no `scale`, or leave "
                    "`complement` out."
                )
            self.complement = error_if(
                checked_damping(complement, dtype, "complement"),
                ~_is_orthonormal(low_rank._rows()),
                "`complement` needs orthonormal eigenvectors. Orthonormalise them, or "
                "leave `complement` out.",
            )

    def _scales(self) -> Float[Array, " n"]:
        ones = jnp.ones(self.in_size(), self.damping.dtype)
        return ones if self._scale is None else self._scale

    def _rows(self) -> Rows:
        return Rows(self.low_rank._factor(), self._scales())

    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        v, scale = ravel(vector), self._scales()
        product = scale * flat_mv(self.low_rank)(scale * v) + self.damping * v
        if self.complement is not None:
            assert isinstance(self.low_rank, TruncatedEigenLinearOperator)
            rows = self.low_rank._rows()
            product += (self.complement - self.damping) * (v - dot(dot(rows, v), rows))
        return unravel(self.in_structure(), product)

    def _diagonal(self) -> Float[Array, " n"]:
        if self.complement is not None:
            return super()._diagonal()
        return self._scales() ** 2 * self.low_rank._diagonal() + self.damping

    def in_structure(self) -> Structure:
        return self.low_rank.in_structure()

    def _positive(self) -> Self:
        least = self.damping
        if self.complement is not None:
            least = jnp.minimum(least, self.complement)
        message = "With no damping a low-rank operator has no inverse. Pass one > 0."
        return error_if(self, least == 0, message)

    def _scaled_factor(self) -> Float[Array, "k n"]:
        return self.low_rank._factor() * self._scales()[None]

    def _eigenpairs(self) -> Eigenpairs:
        """They pass no derivative."""
        fixed = jax.lax.stop_gradient(self._positive())
        if self.complement is not None:
            return _with_complement(fixed)
        return eigenpairs(fixed._scaled_factor(), fixed.damping)

    def logdet(self) -> Float[Array, ""]:
        """log det M, exactly, from a QR factorisation in 4k²n operations."""
        checked = self._positive()
        if self.complement is not None:
            return _with_complement(checked).logdet()
        return logdet(checked._scaled_factor(), checked.damping)

    def sqrt(self) -> "WoodburyLinearOperator":
        """The symmetric root M^½, in 4k²n operations. Its `inverse` is M^(−½)."""
        checked = self._positive()
        root = jnp.sqrt(checked.damping)
        if self.complement is not None:
            values, rows, rest = _with_complement(checked)
            vectors = as_columns(self.in_structure(), rows)
            pairs = TruncatedEigenLinearOperator(jnp.sqrt(values) - root, vectors)
            return WoodburyLinearOperator(pairs, root, complement=jnp.sqrt(rest))
        factor = root_factor(checked._scaled_factor(), checked.damping)
        return WoodburyLinearOperator(
            GramLinearOperator(factor, self.in_structure()), root
        )

    def factor(self, *, refine: bool = True) -> Self:
        """The same, with all the work done that `inverse` shares between dampings.

        For k rows Y, that is two passes of shifted Cholesky QR, at 3k²n operations
        and a second k × n array. With `refine=False` it is YYᵀ alone, at k²n
        operations and no copy. That squares the condition number, which suits a
        preconditioner: the damping is then no less than eps times the trace.
        """
        if self.complement is not None:
            return self
        rank, n = self.low_rank._rank(), self.in_size()
        if refine:
            rows = 2 * rank * n // Devices(self).count
            entries, what = rows + 4 * min(rank, n) * rank, "The inverse"
        else:
            entries, what = 4 * rank**2, "The kernel"
        what = f"{what} at rank {rank:,}"
        check_fits(what, entries, self.damping.dtype, "Lower the rank.", data=self)
        kernel = _kernel_of(jax.lax.stop_gradient(self), refine)
        return eqx.tree_at(
            lambda x: x._kernel, self, kernel, is_leaf=lambda x: x is None
        )

    def inverse(self) -> "WoodburyInverseLinearOperator":
        """M⁻¹, positive definite and backward stable however small the damping.

        After `factor` this costs k³/3 operations, and a product 8kn, or 4kn if it was
        not refined. A damping below eps² times the trace counts as that much.
        """
        operator = self if self._kernel else self._positive().factor()
        fixed = jax.lax.stop_gradient(operator)
        if fixed._kernel is None:
            return WoodburyInverseLinearOperator(operator, fixed.damping, None)
        lower, damping = _cholesky(fixed._kernel, fixed.damping)
        return WoodburyInverseLinearOperator(operator, damping, lower)


class WoodburyInverseLinearOperator(AbstractSymmetricOperator):
    """(YᵀY + μI)⁻¹ = (I − Yᵀ(YYᵀ + μI)⁻¹Y)/μ, from `WoodburyLinearOperator.inverse`.

    **Attributes:** `damping` is the μ in use, which rounding may have raised.
    """

    operator: WoodburyLinearOperator
    damping: Float[Array, ""]
    # The kernel's Cholesky factor. That of orthonormal eigenvectors is diagonal.
    _lower: ByColumns | None

    @property
    def rank(self) -> int:
        """k, the number of Y's rows."""
        return self.operator.low_rank._rank()

    @property
    def fill(self) -> Float[Array, ""]:
        """The effective dimension over the rank, tr YYᵀ(YYᵀ + μI)⁻¹/k, by one probe.

        Near one, a sketch has too few rows to resolve so small a damping.
        """
        if self._lower is None:
            low_rank = self.operator.low_rank
            assert isinstance(low_rank, TruncatedEigenLinearOperator)
            values = low_rank.eigenvalues
            return jnp.mean(values / (values + self.damping))
        # The signs of a sketch's rows are random, so the probe's need not be.
        rank = self.rank
        probe = jnp.asarray(np.resize([1, -1], rank), self.damping.dtype)
        solved = solve_lower(self._lower.matrix, self._whiten(probe))
        outside = rank - len(solved)  # Rows beyond the count of unknowns.
        return jnp.clip(1 - (self.damping * jnp.sum(solved**2) + outside) / rank, 0, 1)

    def _whiten(self, w: Float[Array, " k"]) -> Float[Array, " k"]:
        whitened = self.operator._kernel and self.operator._kernel.whitened
        return whitened.whiten(w) if whitened else w

    def _core(self) -> "_Core":
        operator, kernel = self.operator, self.operator._kernel
        if kernel is None or self._lower is None:
            return _eigen_core(operator)
        solve = functools.partial(cho_solve, self._lower.matrix)
        if kernel.whitened is None:
            return _Core(operator._rows(), solve, None, self.damping)
        rows = Rows(kernel.whitened.rows, operator._scales())
        return _Core(rows, solve, kernel.whitened.times_metric, self.damping)

    @eqx.filter_jit
    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        rows, core, metric, shift = jax.lax.stop_gradient(self)._core()

        def solve(_: object, v: Float[Array, " n"]) -> Float[Array, " n"]:
            z = core(rows.times(v))
            left = v - rows.combine(z)
            if metric is not None:
                # Project twice: rounding leaves a trace of the rows in what is left,
                # and dividing by a tiny damping would let that swamp the answer.
                left -= rows.combine(core(rows.times(left) - shift * metric(z)))
            return left / shift

        # Derivatives come from M itself, since the factors' fail at deficient rank.
        solution = jax.lax.custom_linear_solve(
            flat_mv(self.operator), ravel(vector), solve, symmetric=True
        )
        return unravel(self.in_structure(), solution)

    def least_squares(
        self, w: Float[Array, " k"], *, offset: PyTree[Array] | None = None
    ) -> PyTree[Array]:
        """The x of least ‖Y(x + `offset`) − w‖² + μ‖x‖², which passes no derivative.

        With w = `sketch.apply(r)`, −x is the sketched Gauss-Newton step. It costs 2kn
        operations, and has none of the cancellation of a product with Yᵀw.
        """
        if self._lower is None:
            raise ValueError("With `complement`, M is not YᵀY + μI. Leave it out.")
        check_shapes(w, jax.ShapeDtypeStruct((self.rank,), self.damping.dtype), "`w`")
        fixed, w, offset = jax.lax.stop_gradient((self, w, offset))
        w = jnp.asarray(w, self.damping.dtype)
        if offset is not None:
            w -= fixed.operator._rows().times(
                ravel(conformed(offset, self.in_structure()))
            )
        rows, core, *_ = fixed._core()
        return unravel(self.in_structure(), rows.combine(core(fixed._whiten(w))))

    def in_structure(self) -> Structure:
        return self.operator.in_structure()

    def inverse(self) -> WoodburyLinearOperator:
        return self.operator


class _Core(NamedTuple):
    """M = BᵀE⁻¹B + shift·I, with the solve by BBᵀ + shift·E and the product with E."""

    rows: Rows
    solve: Callable[[Float[Array, " k"]], Float[Array, " k"]]
    metric: Callable[[Float[Array, " k"]], Float[Array, " k"]] | None
    shift: Float[Array, ""]


def _eigen_core(operator: WoodburyLinearOperator) -> _Core:
    """With c on the complement, M = V(Λ + μ − c)Vᵀ + cI, whose core is diagonal."""
    values, rows, shift = _with_complement(operator)
    excess = values - shift
    return _Core(
        Rows(rows, operator._scales()),
        lambda w: excess / values * w,
        lambda z: jnp.where(excess == 0, 0, z / excess),
        shift,
    )


def _with_complement(operator: WoodburyLinearOperator) -> Eigenpairs:
    pairs, rest = operator.low_rank, operator.complement
    assert isinstance(pairs, TruncatedEigenLinearOperator) and rest is not None
    values = pairs.eigenvalues.astype(rest.dtype) + operator.damping
    return Eigenpairs(values, pairs._rows(), rest)


def _is_orthonormal(rows: Float[Array, "k n"]) -> Bool[Array, ""]:
    """Whether the rows that are not zero are orthonormal, by one probe."""
    probe = jax.random.normal(jax.random.key(0), rows.shape[:1], rows.dtype)
    probe = jnp.where(jnp.any(rows != 0, axis=1), probe, 0)
    error = dot(rows, dot(probe, rows)) - probe
    tolerance = jnp.finfo(rows.dtype).eps ** 0.5
    return jnp.linalg.norm(error) <= tolerance * jnp.linalg.norm(probe)


@jax.jit(static_argnums=1)
def _kernel_of(operator: WoodburyLinearOperator, refine: bool) -> Kernel:
    rows = operator._rows()
    return refined_kernel(rows, operator.damping) if refine else squared_kernel(rows)


_cholesky = jax.jit(Kernel.cholesky)
