"""All that works around XLA or LAPACK, each on the platform that needs it."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, ArrayLike, Bool, Float, Int

# After each call OpenBLAS's threads spin for 2²⁸ cycles or so, on the cores that XLA
# needs next. It reads this exponent on loading, which JAX leaves until first use.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")


def dot(a: Array, b: Array) -> Array:
    """`a @ b` in the operands' own precision. A GPU would round float32 to ten bits."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def chunk_entries(on_cpu: int) -> int:
    """The numbers to work on at once: a CPU's cache, or enough to fill a GPU."""
    return on_cpu if jax.default_backend() == "cpu" else 16 * on_cpu


def unfolded[Tree](tree: Tree) -> Tree:
    """`tree`, hidden from XLA's constant folder, which is slow on a whole solve."""
    return jax.lax.optimization_barrier(tree)


def select[Tree](flag: Bool[ArrayLike, ""], if_true: Tree, if_false: Tree) -> Tree:
    """`jnp.where`, leaf by leaf.

    A CPU would compile a kernel for every leaf, and none for a conditional. A GPU would
    wait for the host at a conditional.
    """
    return jax.lax.platform_dependent(
        if_true,
        if_false,
        cpu=lambda a, b: jax.lax.cond(flag, lambda: a, lambda: b),
        default=lambda *trees: jax.tree.map(functools.partial(jnp.where, flag), *trees),
    )


def one_at_a_time(fn: Callable) -> Callable:
    """`fn`, which `vmap` turns into a loop on a CPU. It must close over no tracer.

    There a batched LAPACK call blocks one of XLA's threads while others do its work,
    so as many independent calls as there are threads wait for ever. Wrap those that
    can run side by side. Reverse mode cannot pass through the result.
    """
    wrapped = jax.custom_batching.custom_vmap(fn)

    @wrapped.def_vmap
    def _(size: int, batched: list, *args: Any) -> tuple[Any, Any]:
        def at(index: Array) -> Any:
            return jax.tree.map(lambda b, x: x[index] if b else x, batched, list(args))

        axes = jax.tree.map(lambda b: 0 if b else None, batched)
        out = jax.lax.platform_dependent(
            cpu=lambda: jax.lax.map(lambda i: wrapped(*at(i)), jnp.arange(size)),
            default=lambda: jax.vmap(fn, tuple(axes))(*args),
        )
        return out, jax.tree.map(lambda _: True, out)

    return wrapped


class ByColumns(NamedTuple):
    """A square matrix in LAPACK's order, or XLA would transpose it at every solve."""

    entries: Float[Array, " entries"]

    @classmethod
    def of(cls, matrix: Float[Array, "n n"]) -> "ByColumns":
        return cls(matrix.T.ravel())

    @property
    def matrix(self) -> Float[Array, "n n"]:
        return self.entries.reshape(math.isqrt(len(self.entries)), -1).T


@one_at_a_time
def qr(matrix: Float[Array, "m n"]) -> tuple[Array, ...]:
    return tuple(jnp.linalg.qr(matrix))


@one_at_a_time
def eigh(matrix: Float[Array, "n n"]) -> tuple[Array, ...]:
    return tuple(jnp.linalg.eigh(matrix))


@one_at_a_time
def singular_rows(matrix: Float[Array, "k n"]) -> tuple[Array, Array]:
    """The singular values and the right vectors, as rows. QR goes first, for speed."""
    q, r = jnp.linalg.qr(matrix.T)
    left, values, _ = jnp.linalg.svd(r, full_matrices=False)
    return values, dot(left.T, q.T)


@one_at_a_time
def cho_solve(lower: Float[Array, "n n"], b: Float[Array, " n"]) -> Float[Array, " n"]:
    """(LLᵀ)⁻¹b, where L is the lower triangle of `lower`."""
    return jsl.cho_solve((lower, True), b)


@one_at_a_time
def solve_lower(lower: Float[Array, "n n"], b: Float[Array, "n ..."]) -> Array:
    return jsl.solve_triangular(lower, b, lower=True)


@one_at_a_time
def solve_rows(lower: Float[Array, "*b k k"], rows: Float[Array, "*b k n"]) -> Array:
    """`solve_lower` from the other side, so that LAPACK needs no transposed copy."""
    solve = jax.lax.linalg.triangular_solve
    return solve(lower, rows.mT, lower=True, transpose_a=True).mT


@one_at_a_time
def solve_upper(upper: Float[Array, "n n"], b: Float[Array, "n ..."]) -> Array:
    return jsl.solve_triangular(upper, b)


@one_at_a_time
def pivoted_qr(matrix: Float[Array, "m n"]) -> tuple[Array, ...]:
    return tuple(jsl.qr(matrix, mode="economic", pivoting=True))


def compiled_once(fn: Callable[[Array], Array], x: Array) -> Array:
    """`fn(x)`, kept apart from its neighbours so that every such call shares kernels.

    Fused with what comes before and after, each call would compile anew on a CPU.
    """
    fn = jax.jit(fn)
    if jax.typeof(x).sharding.mesh.size > 1:
        return fn(x)  # The collectives in such a call could be overtaken by others.

    def apart(x: Array) -> Any:
        return set_xla_metadata(fn(x), inlineable="false")

    return jax.lax.platform_dependent(x, cpu=apart, default=fn)


class OneOf(eqx.Module):
    """One of several pytrees of different shapes, chosen at run time.

    XLA needs fixed shapes, so all are held, and those not chosen may hold anything.
    """

    index: Int[Array, ""]
    options: tuple

    def apply(self, fn: Callable, *args: Any) -> Any:
        """A cheap `fn(chosen, *args)`, whose shapes are the same for every option.

        A GPU computes it for all of them, rather than wait for the host to choose.
        """
        fn = jax.jit(fn)

        def for_all() -> Any:
            outputs = (fn(option, *args) for option in self.options)
            return jax.tree.map(
                functools.partial(jax.lax.select_n, self.index), *outputs
            )

        return jax.lax.platform_dependent(
            cpu=lambda: self._switch([fn] * len(self.options), args), default=for_all
        )

    def map(self, fn: Callable, *args: Any) -> "OneOf":
        """The choice of `fn(option, *args)`. What `fn` passes through is not copied."""
        fn = jax.jit(fn)
        kept, blanks = zip(
            *(_passed_through(fn, x, *args) for x in self.options), strict=True
        )

        def computed(index: int, option: Any, *args: Any) -> list:
            outputs = jax.tree.map(jnp.zeros_like, list(blanks))
            outputs[index] = jax.tree.map(
                lambda blank, x: None if blank is None else x,
                blanks[index],
                fn(option, *args),
                is_leaf=lambda x: x is None,
            )
            return outputs

        branches = [functools.partial(computed, i) for i in range(len(kept))]
        return OneOf(
            self.index,
            tuple(map(eqx.combine, self._switch(branches, args), kept, strict=True)),
        )

    def _switch(self, fns: list[Callable], args: tuple) -> Any:
        def branch(index: int, options: tuple, args: tuple) -> Any:
            return fns[index](options[index], *args)

        branches = [functools.partial(branch, index) for index in range(len(fns))]
        switch = one_at_a_time(lambda index, *xs: jax.lax.switch(index, branches, *xs))
        return switch(self.index, self.options, args)


def _passed_through(fn: Any, *args: Any) -> tuple[Any, Any]:
    """The outputs of a jitted `fn` that are its inputs, and the others' shapes."""
    traced = fn.trace(*args)
    jaxpr, (shapes, treedef) = traced.jaxpr, jax.tree.flatten(traced.out_info)
    given = dict(zip(map(id, jaxpr.invars), jax.tree.leaves(args), strict=True))
    kept = [given.get(id(output)) for output in jaxpr.outvars]
    others = (
        shape if x is None else None for x, shape in zip(kept, shapes, strict=True)
    )
    return treedef.unflatten(kept), treedef.unflatten(others)
