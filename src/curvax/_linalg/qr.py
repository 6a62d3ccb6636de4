"""Dense least squares by QR.

LAPACK factors all but narrow matrices. For those Gram-Schmidt keeps up with it, and
under `vmap` it runs on the whole batch at once.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._workarounds import dot, pivoted_qr, qr, solve_upper

_MAX_NARROW = 12
# A unit column is dependent on the others if less than this many eps of it is left.
_DEPENDENT = 16


def dense_entries(m: int, n: int) -> int:
    """The numbers held: J and its factors, with and without the damping."""
    return 4 * (m * n + min(m, n) ** 2)


def rank_revealing_qr(
    columns: Float[Array, "n m"], eps: float
) -> tuple[Float[Array, "k m"], Float[Array, "k n"], Int[Array, ""]]:
    """Qᵀ, R and the rank of A = QR, given A's columns, each of norm one or zero.

    Where a column depends on the others, Qᵀ and R have a row of zeros.
    """
    if len(columns) <= _MAX_NARROW:
        basis = _gram_schmidt(columns, _DEPENDENT * eps)
        core = dot(basis, columns.T)
        return basis, jnp.triu(core), jnp.sum(jnp.any(basis != 0, 1), dtype=jnp.int32)
    q, r, order = pivoted_qr(columns.T)
    kept = jnp.abs(jnp.diag(r)) > _DEPENDENT * eps
    core = jnp.where(kept[:, None], jnp.zeros_like(r).at[:, order].set(r), 0)
    return jnp.where(kept[:, None], q.T, 0), core, jnp.sum(kept, dtype=jnp.int32)


def damped_pseudoinverse(
    matrix: Float[Array, "k n"], damping: Float[Array, ""]
) -> Float[Array, "n k"]:
    """(AᵀA + μI)⁻¹Aᵀ, from [A; √μ·I] = QR, as R⁻¹ times the top of Q transposed."""
    k, n = matrix.shape
    if k < n:
        return damped_pseudoinverse(matrix.T, damping).T
    root = jnp.sqrt(damping)
    stacked = jnp.vstack([matrix, root * jnp.eye(n, dtype=matrix.dtype)])
    if n <= _MAX_NARROW:
        q = _gram_schmidt(stacked.T, 0.0).T
        return dot(q[k:] / root, q[:k].T)  # The bottom of Q is √μ·R⁻¹.
    q, r = qr(stacked)
    return solve_upper(r, q[:k].T)


def _gram_schmidt(rows: Float[Array, "n m"], least: float) -> Float[Array, "n m"]:
    """Orthonormal rows, with zeros for those of which no more than `least` is left."""

    def add(index: Array, basis: Array) -> Array:
        row = rows[index]
        for _ in range(2):  # Twice is enough, by Kahan and Parlett.
            row -= dot(dot(basis, row), basis)
        size = jnp.linalg.norm(row)
        return basis.at[index].set(jnp.where(size > least, row / size, 0))

    return jax.lax.fori_loop(0, len(rows), add, jnp.zeros_like(rows))
