"""Whether the sketch of a residual function is batched, and if not, why."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
from jaxtyping import ArrayLike, PyTree

from .._checks import real_arrays
from .._rows.report import SketchCause, SketchReport, report_of
from .jacobian import linearise
from .sketch import plan_of

_ONE_MODE = (
    "JAX can differentiate it in one mode only, so the whole Jacobian is formed. Use "
    "`jax.lax.scan` for loops, and `diffrax.DirectAdjoint` for ODEs."
)


def explain_sketch(
    fn: Callable, y: PyTree[ArrayLike], args: Any = None
) -> SketchReport:
    """Whether the row sketch of `fn(y, args)` is batched, and if not, why.

    It names each operation at fault, the line of your code that calls it, and how to
    rewrite it, as a `SketchWarning` does. `fn` is traced, and nothing is compiled or
    run. The kind is `"dense"` if JAX can differentiate `fn` in one mode only.
    """
    reports = []

    def trace(y: PyTree, args: Any) -> None:
        linear = linearise(lambda y: (real_arrays(fn(y, args), "fn(y, args)"), None), y)
        if linear.is_two_way():
            reports.append(report_of(plan_of(linear.jacobian())))
        else:
            cause = SketchCause("while_loop", None, None, _ONE_MODE)
            reports.append(SketchReport("dense", (cause,)))

    eqx.filter_eval_shape(trace, real_arrays(y, "y"), args)
    return reports[0]
