"""A metric W on the residuals: that of a loss, its blocks, and its square root."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._checks import check_fits, error_if
from .._random import uniform
from .._rows.blocks import find_blocks
from .._rows.dealing import members, place_in_group
from .._rows.labels import Labels
from .._trees import detached, dtype_of, flat_mv, reciprocal
from .._workarounds import dot
from .base import map_in_chunks
from .hessian import HessianLinearOperator

_CONVEXITY_STEPS = 32


def blocks_of(metric: lx.AbstractLinearOperator) -> Labels:
    """For each residual, the first of its diagonal block in W."""
    if lx.is_diagonal(metric):
        return np.arange(metric.in_size())
    return find_blocks(metric.mv, metric.in_structure())


def metric_of(loss: Callable, outputs: PyTree[Array]) -> lx.AbstractLinearOperator:
    """The Hessian of `loss` at `outputs`, tagged, if it is positive semidefinite."""
    if not callable(loss):
        raise TypeError(f"`loss` is {loss!r}. Pass a scalar function of `fn`'s output.")
    hessian = HessianLinearOperator(_of_outputs, outputs, loss)
    return error_if(
        lx.TaggedLinearOperator(hessian, lx.positive_semidefinite_tag),
        _is_indefinite(detached(hessian)),
        "`loss` is not convex at `fn(y, args)`: its Hessian has a negative eigenvalue, "
        "or is not finite. Move what is not convex into `fn`, or use "
        "`HessianLinearOperator`.",
    )


def _of_outputs(outputs: PyTree[Array], loss: Callable) -> Array:
    return loss(outputs)


@eqx.filter_jit
def _is_indefinite(metric: lx.AbstractLinearOperator) -> Bool[Array, ""]:
    """Whether conjugate gradients, on each block alone, meet negative curvature.

    That decides it for narrow blocks, and finds the extreme eigenvalues of wide ones.
    """
    blocks, mv = blocks_of(metric), flat_mv(metric)
    dtype, width = dtype_of(metric.in_structure()), np.bincount(blocks).max()
    start = uniform(jax.random.key(0), 0, jnp.zeros(len(blocks), dtype))
    # A softmax's Hessian is a difference of probabilities, and rounds as they do.
    eps = jnp.finfo(dtype).eps
    slack = eps**0.5 * jnp.max(jnp.abs(mv(start))) + 8 * eps

    def inner(a: Array, b: Array) -> Array:
        return jax.ops.segment_sum(a * b, blocks, len(blocks))[blocks]

    def step(_: Array, carry: tuple) -> tuple:
        residual, direction, found = carry
        image = mv(direction) + slack * direction
        curvature, size = inner(direction, image), inner(residual, residual)
        residual -= size * reciprocal(curvature) * image
        ratio = inner(residual, residual) * reciprocal(size)
        return residual, residual + ratio * direction, found | ~jnp.all(curvature >= 0)

    steps = min(int(width), _CONVEXITY_STEPS)
    return jax.lax.fori_loop(0, steps, step, (start, start, jnp.array(False)))[2]


def square_root(
    metric: lx.AbstractLinearOperator, blocks: Labels, memory: int | None
) -> Callable[[Float[Array, " m"]], Float[Array, " m"]]:
    """s ↦ Ls, where W = LLᵀ and L has the same `blocks`.

    Blocks of w residuals cost w products, mw² operations and mw numbers.
    """
    colour, dtype = place_in_group(blocks), dtype_of(metric.in_structure())
    width = int(colour.max()) + 1
    check_fits(
        f"The square root of a metric that links {width:,} residuals",
        3 * width * len(blocks),
        dtype,
        "Write the metric as a function that acts on each point alone, or apply its "
        "square root inside the residual function.",
        memory,
    )

    def columns_of(number: Array) -> Float[Array, " m"]:
        """That column of every block at once (Curtis, Powell and Reid)."""
        return flat_mv(metric)((jnp.asarray(colour, "int32") == number).astype(dtype))

    columns = map_in_chunks(columns_of, width)
    tables = _by_size(blocks)
    factors, rests = zip(
        *(
            jax.vmap(_pivoted_cholesky, in_axes=1)(_take(columns[: len(x.T)], x))
            for x in tables
        ),
        strict=True,
    )
    # A softmax's Hessian is a difference of probabilities, and rounds as they do.
    slack = jnp.finfo(dtype).eps ** 0.5 * jnp.max(columns, initial=1)
    factors = error_if(
        factors,
        jnp.min(jnp.concatenate(rests, axis=None)) < -slack,
        "The metric is tagged positive semidefinite, but has a negative eigenvalue. "
        "Look for a negative weight.",
    )
    places = np.concatenate(tables, axis=None)
    order = np.argsort(places)[-len(blocks) :]

    def root(signs: Float[Array, " m"]) -> Float[Array, " m"]:
        parts = (_take(signs.astype(dtype), table) for table in tables)
        images = [*map(jax.vmap(dot), parts, factors, strict=True)]
        return jnp.concatenate(images, axis=None)[order].astype(signs.dtype)

    return root


def _by_size(blocks: Labels) -> list[Int[np.ndarray, "blocks width"]]:
    """Each block's residuals, padded with −1, in one table for each octave of size."""
    octaves = np.ceil(np.log2(np.bincount(blocks)[blocks]))
    tables = []
    for octave in np.unique(octaves):
        firsts = np.unique(blocks[octaves == octave])
        number = np.where(octaves == octave, np.searchsorted(firsts, blocks), -1)
        tables.append(members(number, len(firsts)))
    return tables


def _take(array: Float[Array, "... m"], table: Int[np.ndarray, "blocks w"]) -> Array:
    entries = array.at[..., table]
    return entries.get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _pivoted_cholesky(
    matrix: Float[Array, "w w"],
) -> tuple[Float[Array, "w w"], Float[Array, " w"]]:
    """R with RᵀR = `matrix`, which may be singular, and the diagonal that is left."""
    diagonal = jnp.diagonal(matrix)
    noise = len(matrix) * jnp.finfo(matrix.dtype).eps * jnp.abs(diagonal)

    def eliminate(rest_and_rows: tuple, k: Array) -> tuple[tuple, None]:
        rest, rows = rest_and_rows
        pivot = jnp.argmax(jnp.where(rest <= noise, 0, rest))
        spent = rest[pivot] <= noise[pivot]
        row = matrix[pivot] - dot(rows[:, pivot], rows)
        row = jnp.where(spent, 0, row / jnp.sqrt(jnp.where(spent, 1, rest[pivot])))
        # By Cauchy and Schwarz, only rounding over a tiny pivot can reach this bound.
        bound = 2 * jnp.sqrt(jax.lax.stop_gradient(jnp.maximum(rest, 0) + noise))
        row = jnp.where(jnp.abs(row) > bound, jnp.sign(row) * bound, row)
        return (rest - row**2, rows.at[k].set(row)), None

    start = diagonal, jnp.zeros_like(matrix)
    (rest, rows), _ = jax.lax.scan(eliminate, start, jnp.arange(len(matrix)))
    return rows, rest
