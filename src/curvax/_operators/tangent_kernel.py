"""The tangent kernel JJᵀ of a function."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from .._checks import check_count, check_fits
from .._trees import Structure, dtype_of
from .._workarounds import dot
from .base import AbstractDampedOperator, plus_damping
from .gauss_newton import GaussNewtonLinearOperator
from .products import Block, Rows, products
from .row_blocks import RowBlock, gain_of_rows, over_rows, rows_may_pay
from .sketch import RowSketch, plan_of


class TangentKernelLinearOperator(AbstractDampedOperator):
    """JJᵀ + damping·I, where J is the Jacobian of `fn(y, args)` in `y`.

    For a network's outputs this is the empirical neural tangent kernel. It acts on
    pytrees like the output, and has the nonzero eigenvalues of JᵀJ. The arguments and
    the cost of a product are those of `GaussNewtonLinearOperator`. `lineax.diagonal`
    is exact, and costs what `gram_diagonal` does.

    **Attributes:** `jacobian` is J as an operator, and `residual` is `fn(y, args)`.
    """

    jacobian: lx.AbstractLinearOperator
    residual: PyTree[Array]
    damping: Float[Array, ""]

    def __init__(
        self,
        fn: Callable,
        y: PyTree[ArrayLike],
        args: Any = None,
        damping: ArrayLike = 0.0,
    ):
        twin = GaussNewtonLinearOperator(fn, y, args, damping)
        self.jacobian, self.residual = twin.jacobian, twin.residual
        self.damping = twin.damping

    @eqx.filter_jit
    def sketch(
        self, rank: int, *, key: PRNGKeyArray, memory: int | None = None
    ) -> RowSketch:
        """Y = SJᵀ for a CountSketch S of `rank` rows, with E[YᵀY] = JJᵀ.

        It has no damping. It costs `rank` forward passes, and rank × (m + n) numbers,
        which are refused past `memory` bytes.
        """
        check_count(rank, "rank")
        m, n, dtype = self.in_size(), self.jacobian.in_size(), self.damping.dtype
        cure = "Lower `rank` or raise `memory`."
        check_fits(f"A sketch of rank {rank}", rank * (m + n), dtype, cure, memory)
        first, second = jax.random.split(key)
        signs = jax.random.rademacher(first, (1, n), dtype)
        buckets = jax.random.permutation(second, jnp.arange(n) % rank)
        mixed = signs * jax.nn.one_hot(buckets, rank, dtype=dtype, axis=0)
        factor = products(self.jacobian, mixed)
        return RowSketch(factor, self.in_structure(), signs, buckets[None], "plain")

    @eqx.filter_jit
    def _diagonal(self) -> Float[Array, " m"]:
        def write(diagonal: Array, block: RowBlock) -> Array:
            return block.put(diagonal, jnp.sum(block.rows**2, axis=1))

        zeros = jnp.zeros(self.in_size(), self.damping.dtype)
        plan, unknowns = plan_of(self.jacobian), self.jacobian.in_structure()
        return over_rows(write, zeros, plan, unknowns) + self.damping

    def _block(self, count: int) -> Block | None:
        if not rows_may_pay(self.jacobian, count):
            return None
        plan, unknowns = plan_of(self.jacobian), self.jacobian.in_structure()

        def times(rows: Rows) -> Rows:
            def pull(total: Array, block: RowBlock) -> Array:
                return total + dot(block.take(rows.T).T, block.rows)

            def push(images: Array, block: RowBlock) -> Array:
                return block.put(images, dot(block.rows, pulled.T))

            zeros = jnp.zeros((len(rows), plan.unknowns), dtype_of(unknowns))
            pulled = over_rows(pull, zeros, plan, unknowns, tall=True)
            images = over_rows(push, jnp.zeros_like(rows.T), plan, unknowns, tall=True)
            return images.T + self.damping * rows

        gain = gain_of_rows(plan, count, sides=2)
        return Block(times, gain) if gain > 1 else None

    @eqx.filter_jit
    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        image = self.jacobian.mv(self.jacobian.T.mv(vector))
        return plus_damping(image, self.damping, vector)

    def in_structure(self) -> Structure:
        return self.jacobian.out_structure()
