"""A sum of operators over the batches of a data set."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from .._checks import check_count, check_real_operator, checked_damping, real_arrays
from .._trees import Structure, dtype_of, flat_mv, ravel, structure_of, unravel
from .base import AbstractDampedOperator
from .low_rank import GramLinearOperator
from .products import Block, Rows, own_block, products

Term = Callable[[PyTree[Array], PyTree[Array]], lx.AbstractLinearOperator]


class BatchSumLinearOperator(AbstractDampedOperator):
    """Σ `term(y, batch)` + damping·I, over the batches of `data`.

    A product builds one batch's operator at a time and then drops it, so the memory is
    that of one batch beside the data. It costs one linearisation more for each batch,
    which `multiply` shares between its vectors. The sum is tagged as its terms are,
    and `lineax.diagonal` adds theirs.

    **Arguments:**

    - `term`: a function that gives a symmetric operator on pytrees like `y`, such as a
        `GaussNewtonLinearOperator`. Its loss should sum over the batch, not average.
    - `y`: the parameters.
    - `data`: a pytree of arrays whose first axis runs over the examples.
    - `batch_size`: the examples in a batch. The last batch may have fewer.
    - `damping`: a number ≥ 0.
    """

    _terms: tuple[Term, Term]  # For a full batch, and for a shorter last one.
    y: PyTree[Array]
    data: PyTree[Array]
    batch_size: int = eqx.field(static=True)
    damping: Float[Array, ""]
    _positive: bool = eqx.field(static=True)

    def __init__(
        self,
        term: Term,
        y: PyTree[ArrayLike],
        data: PyTree[ArrayLike],
        batch_size: int,
        damping: ArrayLike = 0.0,
    ):
        check_count(batch_size, "batch_size")
        self.y = real_arrays(y, "y")
        self.data = jax.tree.map(jnp.asarray, data)
        lengths = {(*x.shape, 0)[0] for x in jax.tree.leaves(self.data)}
        if len(lengths) != 1 or 0 in lengths:
            raise ValueError(
                f"`data` is {eqx.tree_pformat(data)}. Pass arrays whose first axes all "
                "have the same length, the number of examples."
            )
        self.batch_size = min(int(batch_size), *lengths)
        sizes = self.batch_size, (lengths.pop() - 1) % self.batch_size + 1
        full, last = (jax.tree.map(lambda x, n=n: x[:n], self.data) for n in sizes)
        self._terms = _followed(term, self.y, full), _followed(term, self.y, last)
        self.damping = checked_damping(damping, dtype_of(self.y))
        self._positive = self._of_first_term(self._checked_tag)

    def _checked_tag(self, term: lx.AbstractLinearOperator) -> bool:
        check_real_operator(term, "term(y, batch)")
        if not lx.is_symmetric(term) or term.in_structure() != self.in_structure():
            raise ValueError(
                "`term(y, batch)` must be tagged symmetric and act on pytrees like y."
            )
        return lx.is_positive_semidefinite(term)

    def _of_first_term[T](self, fn: Callable[[lx.AbstractLinearOperator], T]) -> T:
        """A static fact about the first batch's operator, which is only traced."""

        def trace(y: PyTree, data: PyTree) -> T:
            return fn(
                self._terms[0](y, jax.tree.map(lambda x: x[: self.batch_size], data))
            )

        return eqx.filter_eval_shape(trace, self.y, self.data)

    def _sum(self, fn: Callable[[Any, Array], Array], zeros: Array) -> Array:
        """The sum of `fn(term, number)` over the batches."""
        size = self.batch_size
        full, rest = divmod(len(jax.tree.leaves(self.data)[0]), size)

        @jax.checkpoint  # Or reverse mode would hold every batch's operator.
        def add(total: Array, number: Array) -> tuple[Array, None]:
            start = number * size
            batch = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), self.data
            )
            return total + fn(self._terms[0](self.y, batch), number), None

        total, _ = jax.lax.scan(add, zeros, jnp.arange(full))
        if rest:
            last = jax.tree.map(lambda x: x[-rest:], self.data)
            total += fn(self._terms[1](self.y, last), jnp.asarray(full))
        return total

    @eqx.filter_jit
    def sketch(self, rank: int, *, key: PRNGKeyArray) -> GramLinearOperator:
        """The sum Y of a `sketch` of each term, so that E[YᵀY] is the terms' sum.

        It has no damping, and the terms must be of Gauss-Newton form.
        """
        check_count(rank, "rank")
        if not self._of_first_term(lambda term: hasattr(term, "sketch")):
            raise TypeError("These terms have no sketch. Use `nystrom` instead.")

        def factor(term: Any, number: Array) -> Array:
            return term.sketch(rank, key=jax.random.fold_in(key, number)).factor

        zeros = jnp.zeros((rank, self.in_size()), self.damping.dtype)
        return GramLinearOperator(self._sum(factor, zeros), self.in_structure())

    @eqx.filter_jit
    def _diagonal(self) -> Float[Array, " n"]:
        zeros = jnp.zeros(self.in_size(), self.damping.dtype)
        return self._sum(lambda term, _: lx.diagonal(term), zeros) + self.damping

    def _block(self, count: int) -> Block:
        def times(rows: Rows) -> Rows:
            return self._sum(lambda term, _: products(term, rows), self.damping * rows)

        def gain(term: lx.AbstractLinearOperator) -> float:
            # A linearisation costs about as much as a product.
            return 2 * (block.gain if (block := own_block(term, count)) else 1.0)

        return Block(times, self._of_first_term(gain))

    @eqx.filter_jit
    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        v = ravel(vector)
        total = self._sum(lambda term, _: flat_mv(term)(v), self.damping * v)
        return unravel(self.in_structure(), total)

    def in_structure(self) -> Structure:
        return structure_of(self.y)

    def _is_positive_semidefinite(self) -> bool:
        return self._positive


def _followed(term: Term, y: PyTree[Array], batch: PyTree[Array]) -> Term:
    """`term`, with the traced arrays that it closes over as leaves.

    Otherwise the derivatives of eigenpairs and of f(A) would not see them.
    """
    converted = eqx.filter_closure_convert(lambda y, batch: term(y, batch), y, batch)
    own = {id(x) for x in jax.tree.leaves(term)}
    held = (x for x in jax.tree.leaves(converted) if id(x) not in own)
    return converted if any(isinstance(x, Tracer) for x in held) else term
