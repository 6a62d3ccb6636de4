"""The memory that a function works in, read from its jaxpr."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jaxtyping import PyTree


def working_bytes(fn: Callable, inputs: PyTree) -> int:
    """The most bytes of intermediate values that are alive at once, without fusion."""
    return _peak(jax.make_jaxpr(fn)(inputs))


def _bytes(var: Any) -> int:
    aval = var.aval
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def _peak(jaxpr: Any) -> int:
    given, peak = {*jaxpr.invars, *jaxpr.constvars}, 0

    def own(atoms: list) -> dict[Any, int]:
        variables = (x for x in atoms if not isinstance(x, core.Literal))
        return {x: _bytes(x) for x in variables if x not in given}

    alive = own(jaxpr.outvars)
    for eqn in reversed(jaxpr.eqns):
        alive |= own(eqn.invars)
        inner = max(map(_peak, core.jaxprs_in_params(eqn.params)), default=0)
        # A call's own peak includes its outputs.
        outputs = sum(alive.pop(x, 0) for x in eqn.outvars)
        peak = max(peak, sum(alive.values()) + max(inner, outputs))
    return peak
