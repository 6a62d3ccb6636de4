"""Closures as pytrees, so that `jit` can tell what they compute from what they hold."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jax.extend import core
from jaxtyping import Array, PyTree


class Closed(eqx.Module):
    """A function of one pytree `like` this, with every array that it uses as a leaf.

    What `equinox.filter_closure_convert` returns also keeps them inside its jaxpr,
    where they would outlive their trace.
    """

    jaxpr: core.Jaxpr
    stored: list[Array]
    outputs: Any = eqx.field(static=True)

    def __init__(self, fn: Callable, like: PyTree):
        jaxpr, outputs = jax.make_jaxpr(fn, return_shape=True)(like)
        self.jaxpr = jaxpr.replace(constvars=[], invars=jaxpr.all_invars)
        self.stored, self.outputs = jaxpr.consts, jax.tree.structure(outputs)

    def __call__(self, x: PyTree[Array]) -> PyTree[Array]:
        arguments = *self.stored, *jax.tree.leaves(x)
        return self.outputs.unflatten(eval_jaxpr(self.jaxpr, (), *arguments))


@dataclasses.dataclass(frozen=True)
class _Program:
    """A function of the held arrays and of `y`, which equals another by its `text`."""

    text: Hashable
    run: Callable[[list[Array], PyTree[Array]], PyTree] = dataclasses.field(
        compare=False
    )

    def __call__(self, held: list[Array], y: PyTree[Array]) -> PyTree:
        return self.run(held, y)


def opened(fn: Callable, y: PyTree[Array]) -> Callable:
    """`fn` as it is now, as a pytree whose leaves are the arrays that it closes over.

    `jit` knows a function by its identity. So it compiles again for each new lambda,
    and keeps the old data of a function whose variables have been rebound. Closures
    opened here share a compilation just if they and their derivatives have the same
    code. `y` must not be traced.
    """
    traced, shape = jax.make_jaxpr(lambda y: fn(y), return_shape=True)(y)
    jaxpr, tree = traced.jaxpr, jax.tree.structure(shape)
    held = [jnp.asarray(x) for x in traced.consts]

    def run(held: list[Array], y: PyTree[Array]) -> PyTree:
        return tree.unflatten(eval_jaxpr(jaxpr, held, *jax.tree.leaves(y)))

    def linearised(held: list[Array], y: PyTree[Array]) -> tuple[PyTree, PyTree]:
        return jax.linearize(lambda y: run(held, y), y)

    text = jax.jit(linearised).lower(held, y).as_text()
    # The text does not say which Python function a callback calls.
    return eqx.Partial(_Program(object() if "callback" in text else text, run), held)
