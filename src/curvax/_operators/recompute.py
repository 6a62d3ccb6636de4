"""Make the loops over chunks of points in a function keep only their inputs."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.extend import core
from jaxtyping import PyTree

from .._rows.recording import scan_parts

# A loop over points carries at most this share of what a trip reads and writes. One
# over layers or time steps carries more, and recomputing it would save little.
_CARRIED_SHARE = 0.25


def recomputing(fn: Callable[[PyTree], PyTree], y: PyTree) -> Callable | None:
    """`fn` with `jax.checkpoint` around the body of each such loop, if it has any."""
    jaxpr, shapes, static = eqx.filter_make_jaxpr(lambda y: fn(y))(y)
    if (rewritten := _rewritten(jaxpr)) is jaxpr:
        return None

    def run(y: PyTree) -> PyTree:
        arrays = core.jaxpr_as_fun(rewritten)(*jax.tree.leaves(y))
        return eqx.combine(jax.tree.structure(shapes).unflatten(arrays), static)

    return run


def _rewritten(jaxpr: Any) -> Any:
    """The jaxpr with those checkpoints, or itself if it needs none."""
    bodies = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "jit":
            bodies[id(eqn)] = _rewritten(eqn.params["jaxpr"])
        elif eqn.primitive.name == "scan" and _is_over_points(eqn):
            body = eqn.params["jaxpr"]
            kept = jax.checkpoint(core.jaxpr_as_fun(body), prevent_cse=False)
            bodies[id(eqn)] = jax.make_jaxpr(kept)(*body.in_avals)
    eqns = [
        eqn.replace(params=eqn.params | {"jaxpr": bodies[id(eqn)]})
        if id(eqn) in bodies and bodies[id(eqn)] is not eqn.params["jaxpr"]
        else eqn
        for eqn in jaxpr.eqns
    ]
    if all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True)):
        return jaxpr
    return jaxpr.replace(eqns=eqns)


def _is_over_points(scan: Any) -> bool:
    body, (_, carries, stacks) = scan.params["jaxpr"], scan_parts(scan)
    carried = sum(math.prod(x.shape) for x in body.in_avals[carries])
    moved = sum(math.prod(x.shape) for x in (*body.in_avals[stacks], *body.out_avals))
    # An effect, such as printing, would happen again in every product.
    return not scan.effects and carried <= _CARRIED_SHARE * (moved - carried)
