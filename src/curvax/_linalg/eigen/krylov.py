"""The part of block Lanczos that touches vectors of length n."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..._trees import flat_mv
from ..._workarounds import dot
from .chebyshev import Filter
from .recurrence import next_block

# The share of random noise in a warm start, from which a missed eigenvector can grow.
_WARM_NOISE = 1e-3


class Task(eqx.Module):
    """What stays fixed through a solve."""

    operator: lx.AbstractLinearOperator
    key: PRNGKeyArray
    start: Float[Array, "k n"] | None
    block_size: int
    vectorise: bool


class Vectors(NamedTuple):
    basis: Float[Array, "m+b n"]
    noise: Float[Array, " n+m+b"]


class Order(NamedTuple):
    """One round of work on the basis: rotate it, draw a block, and take steps."""

    rotate: Bool[Array, ""]
    rotation: Float[Array, "kept m+b"]
    draw: Int[Array, ""]  # the serial number of a fresh block to draw, or 0 for none
    begin: Int[Array, ""]  # the steps multiply the rows from `begin` to `end`
    end: Int[Array, ""]
    filter: Filter
    measure: Bool[Array, ""]  # whether to multiply rows without adding any
    projection: Float[Array, "m m+b"]


def _when[T](condition: Bool[Array, ""], change: Callable[[T], T], value: T) -> T:
    """`lax.cond` without its copy of `value`."""
    body = lambda carry: (False, change(carry[1]))  # noqa: E731
    return jax.lax.while_loop(lambda carry: carry[0], body, (condition, value))[1]


@eqx.filter_jit(donate="all-except-first")
def advance(
    given: tuple[Task, Order], vectors: Vectors
) -> tuple[Vectors, Float[Array, "m m+b"]]:
    """Carry out an order, keeping p(A)·basis[:end] = projection·basis[:end + b]."""
    task, order = given
    b, (rows, n) = task.block_size, vectors.basis.shape
    mv = flat_mv(task.operator)

    def rotate(basis: Array) -> Array:
        return jax.lax.dynamic_update_slice(basis, dot(order.rotation, basis), (0, 0))

    def draw(vectors: Vectors) -> Vectors:
        # `fold_in` would do too, but is as slow to compile as the draw itself.
        data = jax.random.key_data(task.key) + order.draw.astype(jnp.uint32)
        key = jax.random.wrap_key_data(data, impl=jax.random.key_impl(task.key))
        draws = jax.random.uniform(key, (b + 1, n + rows), vectors.noise.dtype, -1, 1)
        block = draws[:b, :n]
        if task.start is not None:
            k = len(task.start)
            warm = dot(draws[:b, n : n + k], task.start)
            warm += _WARM_NOISE * (k / n) ** 0.5 * block
            block = jnp.where(order.begin == 0, warm, block)
        return Vectors(_put(vectors.basis, block, order.begin), draws[b])

    basis = _when(order.rotate, rotate, vectors.basis)
    basis, noise = _when(order.draw > 0, draw, Vectors(basis, vectors.noise))

    # A fresh block passes through one idle step, which only orthonormalises it. So the
    # product and the orthogonalisation are each compiled once.
    def step(carry: tuple) -> tuple:
        at, idle, basis, projection = carry
        block = jax.lax.dynamic_slice_in_dim(basis, at, b, allow_negative_indices=False)
        apply = lambda row: order.filter.apply(mv, row, idle)  # noqa: E731
        images = jax.vmap(apply)(block) if task.vectorise else jax.lax.map(apply, block)
        count = jnp.where(idle, at, at + b)
        first = jnp.where(order.measure, at, 0)
        block, along, coupling = next_block(basis, count, images, noise, first)
        along = jax.lax.dynamic_update_slice_in_dim(along, coupling, count, 1)
        basis = _put(basis, block, jnp.where(order.measure, rows - b, count))
        return count, False, basis, _put(projection, along, at)

    carry = order.begin, order.draw > 0, basis, order.projection
    *_, basis, projection = jax.lax.while_loop(lambda c: c[0] < order.end, step, carry)
    return Vectors(basis, noise), projection


def _put(matrix: Array, rows: Array, at: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(
        matrix, rows, at, 0, allow_negative_indices=False
    )
