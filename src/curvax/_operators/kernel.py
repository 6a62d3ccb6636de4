"""The k × k matrices through which YᵀY + μI is inverted, for k rows Y."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._chunks import Chunk, sum_over_chunks
from .._devices import Devices
from .._rows.cost import BLOCK_ENTRIES
from .._workarounds import (
    ByColumns,
    chunk_entries,
    dot,
    one_at_a_time,
    qr,
    solve_lower,
    solve_rows,
    solve_upper,
    unfolded,
)

Scalar = Float[Array, ""]
Square = Float[Array, "k k"]

# Only one triangle of YYᵀ is multiplied, in blocks of at least so many rows. More
# blocks to a side would take longer to compile than they save.
_BLOCK, _MOST_BLOCKS = 256, 4
# A shift that rounding has outweighed rises by this factor, at most so many times.
_RISE, _MOST_RISES = 8, 6


class Rows(NamedTuple):
    """Y = `matrix`·diag(`scale`), which is never formed."""

    matrix: Float[Array, "k n"]
    scale: Float[Array, " n"]

    def times(self, v: Float[Array, " n"]) -> Float[Array, " k"]:
        """Yv."""
        devices = Devices(self.matrix)
        v = devices.split(devices.replicate(self.scale * v), 0)
        return devices.replicate(dot(self.matrix, v))

    def combine(self, z: Float[Array, " k"]) -> Float[Array, " n"]:
        """Yᵀz."""
        return self.scale * Devices(self.matrix).gather(dot(z, self.matrix))

    def gram(self) -> Square:
        """The upper triangle of YYᵀ, in k²n operations. The rest is arbitrary."""
        return Devices(self.matrix).sum_over_columns(_upper_gram, *self)


def _upper_gram(matrix: Float[Array, "k n"], scale: Float[Array, " n"]) -> Square:
    k, n = matrix.shape
    height = max(_BLOCK, -(-k // _MOST_BLOCKS))
    heights = [min(height, k - top) for top in range(0, k, height)]
    # With their places hidden from the compiler, the blocks share one kernel.
    tops = unfolded([jnp.int32(top) for top in range(0, k, height)])

    def products(chunk: Chunk) -> list[list[Array]]:
        weights = jnp.where(chunk.new, chunk.of(scale), 0)[None]
        blocks = [
            jax.lax.dynamic_slice(matrix, (top, chunk.start), (rows, weights.size))
            for top, rows in zip(tops, heights, strict=True)
        ]
        # The barrier stops XLA from scaling a block again for each of its products.
        blocks = jax.lax.optimization_barrier([block * weights for block in blocks])
        return [[dot(a, b.T) for b in blocks[i:]] for i, a in enumerate(blocks)]

    total = sum_over_chunks(products, n, chunk_entries(BLOCK_ENTRIES) // k)
    spare = total[0][0]
    return jnp.block([[spare[: len(x[0])]] * i + x for i, x in enumerate(total)])


class Whitened(NamedTuple):
    """Y = QLB, with orthonormal Q, triangular L and better conditioned rows B."""

    reduction: Float[Array, "rank k"] | None  # Q, if Y has more rows than columns.
    lower: Square
    rows: Float[Array, "k n"]  # B, before its columns are scaled as Y's are.
    metric: Square  # (LᵀL)⁻¹.

    def whiten(self, w: Float[Array, " rank"]) -> Float[Array, " k"]:
        """L⁻¹Qᵀw."""
        reduced = w if self.reduction is None else dot(w, self.reduction)
        return solve_lower(self.lower, reduced)

    def times_metric(self, z: Float[Array, " k"]) -> Float[Array, " k"]:
        """By two solves, since a product with `metric` is not backward stable."""
        return solve_lower(self.lower, solve_upper(self.lower.T, z))


class Kernel(eqx.Module):
    """YYᵀ + μI for every μ, or if Y is `whitened`, BBᵀ + μ(LᵀL)⁻¹."""

    gram: Square  # The upper triangle of YYᵀ, or of BBᵀ.
    least_damping: Scalar  # Below this, rounding in `gram` outweighs the damping.
    whitened: Whitened | None = None

    def cholesky(self, damping: Scalar) -> tuple[ByColumns, Scalar]:
        """The lower factor at this damping, or at the least that rounding allows."""
        least = jnp.maximum(damping, self.least_damping)
        metric = None if self.whitened is None else self.whitened.metric
        return _shifted_cholesky(self.gram, metric, least)


def squared_kernel(rows: Rows) -> Kernel:
    """YYᵀ itself, which resolves dampings down to eps times its trace."""
    gram, info = rows.gram(), jnp.finfo(rows.matrix.dtype)
    return Kernel(gram, jnp.maximum(info.eps / 4 * jnp.trace(gram), _RISE * info.tiny))


def refined_kernel(rows: Rows, damping: Scalar) -> Kernel:
    """Two passes of shifted Cholesky QR, which resolve eps² times the trace.

    The first gives rows B with a condition number near the root of Y's, so their Gram
    matrix is no worse conditioned than Y. `damping` only keeps its product with the
    metric finite where Y is tiny.
    """
    (y, scale), (k, n) = rows, rows.matrix.shape
    info = jnp.finfo(y.dtype)
    reduction, y = qr(y) if k > n else (None, y)
    gram = Rows(y, scale).gram()
    least = jnp.maximum(info.eps**2 * jnp.trace(gram), _RISE * info.tiny)
    rounding = len(y) * info.eps * jnp.diag(gram)
    shifts = jnp.diag(jnp.maximum(info.eps * damping, least) + rounding)
    lower = _shifted_cholesky(gram, shifts, jnp.ones_like(least))[0].matrix
    whitener = solve_lower(lower, jnp.eye(len(y), dtype=y.dtype))
    metric = dot(whitener, whitener.T)
    y = Devices(y).map_columns(solve_rows, lower, y)
    return Kernel(Rows(y, scale).gram(), least, Whitened(reduction, lower, y, metric))


@one_at_a_time
def _shifted_cholesky(
    gram: Square, metric: Square | None, first: Scalar
) -> tuple[ByColumns, Scalar]:
    """The factor of `gram` + shift·`metric`, and the shift from `first` up it took."""

    def attempt(last: tuple[ByColumns, Scalar]) -> tuple[ByColumns, Scalar]:
        shift = _RISE * last[1]
        unit = jnp.eye(len(gram), dtype=gram.dtype) if metric is None else metric
        lower = jax.lax.linalg.cholesky((gram + shift * unit).T, symmetrize_input=False)
        return ByColumns.of(lower), shift

    def failed(last: tuple[ByColumns, Scalar]) -> Array:
        return jnp.isnan(last[0].entries[-1]) & (last[1] < _RISE**_MOST_RISES * first)

    start = ByColumns(jnp.full(gram.size, jnp.nan, gram.dtype)), first / _RISE
    return jax.lax.while_loop(failed, attempt, start)
