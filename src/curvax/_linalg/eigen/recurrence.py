"""The reorthogonalised Lanczos recurrence, on flat vectors held as rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ..._workarounds import dot, qr
from .ritz import leading_eigh

Product = Callable[[Float[Array, " n"]], Float[Array, " n"]]

# The basis is read this many rows at a time. XLA copies a slice before it multiplies
# by it; a thin one is then still in cache for both products of a projection.
_CHUNK = 8
# Each pass gains a factor of 1/eps, so only a full basis needs more than four.
_MAX_PASSES = 5


def project(
    basis: Float[Array, "m n"],
    first: Int[ArrayLike, ""],
    count: Int[ArrayLike, ""],
    block: Float[Array, "b n"],
) -> tuple[Float[Array, "b n"], Float[Array, "b m"]]:
    """Remove from `block` its components along `basis[first:count]`."""
    chunk = min(len(basis), _CHUNK)

    def remove(carry: tuple) -> tuple:
        begin, block, components = carry
        at = jnp.minimum(begin, len(basis) - chunk)
        rows = jax.lax.dynamic_slice_in_dim(basis, at, chunk)
        index = at + jnp.arange(chunk, dtype=at.dtype)
        wanted = (index >= begin) & (index < count)
        along = jnp.where(wanted[None], dot(block, rows.T), 0)
        along_so_far = jax.lax.dynamic_slice_in_dim(components, at, chunk, 1) + along
        components = jax.lax.dynamic_update_slice_in_dim(
            components, along_so_far, at, 1
        )
        # Written out, since XLA's product is slow for so few rows.
        for i in range(chunk):
            block -= along[:, i, None] * rows[None, i]
        return begin + chunk, block, components

    components = jnp.zeros((len(block), len(basis)), basis.dtype)
    carry = jnp.asarray(first, jnp.int32), block, components
    return jax.lax.while_loop(lambda carry: carry[0] < count, remove, carry)[1:]


def next_block(
    basis: Float[Array, "m n"],
    count: Int[ArrayLike, ""],
    block: Float[Array, "b n"],
    noise: Float[Array, " n+m"],
    first: Int[ArrayLike, ""] = 0,
) -> tuple[Float[Array, "b n"], Float[Array, "b m"], Float[Array, "b b"]]:
    """Orthonormalise `block` against `basis[first:count]` and within itself.

    Returns `rows`, `along` and `coupling` with block = along·basis + coupling·rows.
    The first pass is the three-term recurrence, against the last two blocks. Whole
    passes follow until one cancels nothing, which is usually the first.

    Breakdown needs no branch: every pass adds a trace of `noise`, smaller than
    rounding, and that is what remains of a row that lay in the span of the others.
    """
    size, n = block.shape
    count = jnp.asarray(count, jnp.int32)
    faint = jnp.finfo(block.dtype).eps / (16 * n**0.5)

    def one_pass(carry: tuple) -> tuple:
        passes, _, rows, along, coupling = carry
        since = jnp.maximum(first, jnp.where(passes == 0, count - 2 * size, 0))
        rows, components = project(basis, since, count, rows.reshape(size, n))
        shifts = [
            jax.lax.dynamic_slice_in_dim(noise, count + i, n) for i in range(size)
        ]
        q, r = qr((rows + faint * jnp.stack(shifts)).T)
        cancelled = jnp.max(jnp.abs(jnp.abs(r) - jnp.eye(size, dtype=r.dtype))) > 0.25
        again = (passes == 0) | (cancelled & (passes + 1 < _MAX_PASSES))
        along += dot(coupling, components)
        return passes + 1, again, q.T.ravel(), along, dot(coupling, r.T)

    largest = jnp.max(jnp.abs(block))
    block = block / jnp.where(largest == 0, 1, largest)
    along = jnp.zeros((size, len(basis)), basis.dtype)
    # The rows are carried flat, or XLA would transpose them on every pass.
    carry = 0, True, block.ravel(), along, jnp.eye(size, dtype=basis.dtype)
    *_, rows, along, coupling = jax.lax.while_loop(lambda c: c[1], one_pass, carry)
    return rows.reshape(size, n), largest * along, largest * coupling


class Tridiagonal(NamedTuple):
    """An orthonormal basis of a Krylov space, and the projection of A on it."""

    basis: Float[Array, "m n"]
    lower: Float[Array, "m m"]  # the projection's lower triangle
    following: Float[Array, " n"]  # the vector that would come next
    coupling: Float[Array, ""]  # with that vector
    asymmetry: Float[Array, ""]  # the largest |uᵀAv − vᵀAu| in the basis

    def ritz_pairs(
        self, steps: Int[ArrayLike, ""]
    ) -> tuple[Float[Array, " m"], Float[Array, "m n"]]:
        values, rotation = leading_eigh(self.lower, steps)
        return values, dot(rotation, self.basis)


def tridiagonalise(
    mv: Product,
    start: Float[Array, " n"],
    max_steps: int,
    steps: Int[ArrayLike, ""],
    key: PRNGKeyArray,
) -> Tridiagonal:
    """The Lanczos factorisation after `steps` steps, of one product each."""
    noise = jax.random.uniform(key, (start.size + max_steps,), start.dtype, -1, 1)

    def step(j: Array, carry: tuple) -> tuple:
        vector, basis, diagonal, subdiagonal, asymmetry = carry
        basis = jax.lax.dynamic_update_index_in_dim(basis, vector, j, 0)
        rows, along, coupling = next_block(basis, j + 1, mv(vector)[None], noise)
        # Above the diagonal, a symmetric A leaves only the last step's coupling.
        index = jnp.arange(max_steps, dtype=j.dtype)
        skew = along[0] - jnp.where(index == j - 1, subdiagonal, 0)
        return (
            rows[0],
            basis,
            diagonal.at[j].set(along[0, j]),
            subdiagonal.at[j].set(coupling[0, 0]),
            jnp.maximum(asymmetry, jnp.max(jnp.where(index < j, jnp.abs(skew), 0))),
        )

    # QR gives a unit vector whatever the scale of `start`, and even if that is zero.
    vector = qr(start[:, None])[0][:, 0]
    basis = jnp.zeros((max_steps, start.size), start.dtype)
    band = jnp.zeros(max_steps, start.dtype)
    steps = jnp.asarray(steps, jnp.int32)
    carry = vector, basis, band, band, band[0]
    vector, basis, diagonal, subdiagonal, asymmetry = jax.lax.fori_loop(
        jnp.int32(0), steps, step, carry
    )
    lower = jnp.diag(diagonal) + jnp.diag(subdiagonal[:-1], -1)
    return Tridiagonal(basis, lower, vector, subdiagonal[steps - 1], asymmetry)


def single_run(
    mv: Product,
    start: Float[Array, " n"],
    max_steps: int,
    steps: Int[ArrayLike, ""],
    key: PRNGKeyArray,
) -> tuple[Float[Array, " m"], Float[Array, "m n"]]:
    """The Ritz pairs of one run of single-vector Lanczos, fully reorthogonalised.

    `max_steps` is static and sizes the result; `steps` may be traced. The run makes
    min(`steps`, `max_steps`, n) products and about 2·steps²·n operations besides; one
    `eigh` and one matrix product at the end are of the full size. After a breakdown
    it goes on from a direction drawn from `key`.

    Returns the Ritz values, descending, and the Ritz vectors as rows. Values and rows
    past the number of steps are zero.
    """
    steps = jnp.minimum(jnp.asarray(steps, jnp.int32), min(max_steps, start.size))
    return tridiagonalise(mv, start, max_steps, steps, key).ritz_pairs(steps)
