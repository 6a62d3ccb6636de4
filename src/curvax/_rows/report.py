"""Say why a plan is not batched, and where in the user's code."""

import itertools
import linecache
import os
import site
import sysconfig
import warnings
from collections import Counter
from typing import Any, NamedTuple

import jax

from .cuts import origins_of
from .plan import USUAL_RANK, Plan
from .program import Operation
from .recording import independent_trip, is_linear
from .rules import LIGHT, RULES

# A cause is worth telling if it costs this share of what the worst one does.
_LEAST_SHARE = 0.1

_APART = (
    "Keep the term that needs it short, or give that term its own evaluation of the "
    "network on fewer points: it costs a pass for each of its rows."
)
_CUMULATIVE = (
    "Write a running integral as an equation for its derivative, or integrate for each "
    "point over quadrature nodes of its own, inside `vmap`."
)
_SUM = (
    "Many sums over the points feed further computation, as in `BatchNorm`, attention "
    "or a separable network. Normalise each point alone, as `LayerNorm` does, and take "
    "derivatives with `jax.grad` rather than by a matrix. A separable network needs no "
    "change."
)
_STENCIL = "It links too many points. Take derivatives with `jax.grad` at each point."
_INDEXING = (
    "Index the points and then evaluate the network, as in `vmap(u)(x[index])`, or "
    "index once, with a few numbers for each point."
)
_LOOP = (
    "Use `jax.vmap` or `jax.lax.map` over the points, with a carry that is only added "
    "to. A loop over layers or time steps is batched up to 16 trips, and a Python loop "
    "at any length."
)
_SOLVE = "Multiply each point by the inverse, if the matrix is small and well behaved."
# From a primitive of the reverse pass to what the user wrote, and how to rewrite it.
_ADVICE = {
    "cumsum": ("cumsum", _CUMULATIVE),
    "dot_general": ("matmul", _SUM),
    "reduce_sum": ("broadcast", _SUM),
    "broadcast_in_dim": ("sum", _SUM),
    "fft": ("fft", "Take derivatives with `jax.grad` at each point."),
    "conv_general_dilated": ("convolution", _STENCIL),
    "add_any": ("add", _STENCIL),
    "add": ("add", _STENCIL),
    "pad": ("slice", _STENCIL),
    "split": ("concatenate", _STENCIL),
    "scatter-add": ("gather", _INDEXING),
    "dynamic_update_slice": ("dynamic_slice", _INDEXING),
    "gather": ("scatter", "Give each sum its own points, and add them up in `vmap`."),
    "scan": ("scan", _LOOP),
    "while": ("while_loop", _LOOP),
    "cond": ("cond", "Compute both branches, and choose with `jnp.where`."),
    "shard_map": ("shard_map", "Shard the points in `args`, and use `jax.vmap`."),
    "custom_linear_solve": ("linear solve", _SOLVE),
    "linear_solve": ("linear solve", _SOLVE),
    "triangular_solve": ("linear solve", _SOLVE),
}
_MIXES = "It mixes the points, or a `custom_vjp` rule mixes saved values into it."
_UNKNOWN = "curvax cannot follow the points through it. Write it with `jax.numpy`."
_LINKED = "It links many points. Write it as a function that acts on each point alone."


class SketchWarning(UserWarning):
    """A sketch is not batched. It is still exact, but takes longer."""


class SketchCause(NamedTuple):
    """An operation that keeps a sketch from being batched.

    **Attributes:** the `operation`'s name; the `file` and `line` at which your code
    calls it, or None if no code of yours does; and `advice` on how to rewrite it.
    """

    operation: str
    file: str | None
    line: int | None
    advice: str

    def __str__(self) -> str:
        if self.file is None or self.line is None:
            return f"- `{self.operation}`. {self.advice}"
        code = linecache.getline(self.file, self.line).strip()
        lines = f"- `{self.operation}` at {self.file}:{self.line}", code, self.advice
        return "\n    ".join(filter(None, lines))


class SketchReport(NamedTuple):
    """What `explain_sketch` returns. Print it to read it.

    **Attributes:** the sketch's `kind`, and unless that is `"batched"` its `causes`, a
    tuple of `SketchCause` with the costliest first.
    """

    kind: str
    causes: tuple[SketchCause, ...]

    def __str__(self) -> str:
        if not self.causes:
            return f"The sketch is {self.kind}."
        head = f"The sketch is {self.kind}, not batched, and so is slower. The cause:"
        return "\n".join([head, *map(str, self.causes)])


def report_of(plan: Plan) -> SketchReport:
    if (kind := plan.kind()) == "batched":
        return SketchReport(kind, ())
    if plan.is_linked():
        return SketchReport(kind, (SketchCause("metric", None, None, _LINKED),))
    costs: list[tuple[Operation, int]] = []
    if plan.falls_back():
        origins = origins_of(plan)
        heavy = (op for op in plan.unsummed() if op.name not in LIGHT)
        costs += ((origins[id(op)], USUAL_RANK * op.work()) for op in heavy)
    for cut in plan.cuts:
        rows = (min(x.size, USUAL_RANK) * cut.tail.work() for x in cut.values)
        costs += zip(cut.causes, rows, strict=True)
    for _, _, tail, causes in plan.placed:
        costs += ((op, tail.largest_point * tail.pass_work()) for op in causes)

    distinct = {id(op): op for op, _ in costs}
    distinct = {name: _cause(op) for name, op in distinct.items()}
    totals: Counter[SketchCause] = Counter()
    for op, work in costs:
        totals[distinct[id(op)]] += work
    least = _LEAST_SHARE * max(totals.values(), default=0)
    causes = tuple(cause for cause, work in totals.most_common() if work >= least)
    return SketchReport(kind, causes)


def _cause(op: Operation) -> SketchCause:
    # A loop over points would be batched, but for something in its body.
    trip = independent_trip(op) if op.name == "scan" else None
    for inner in trip.program.operations if trip else ():
        if not is_linear(inner):
            return _cause(inner)
    otherwise = op.name, _MIXES if op.name in RULES else _UNKNOWN
    name, advice = _ADVICE.get(op.name, otherwise)
    frame = _users_frame(op)
    where = (frame.file_name, frame.line_num) if frame else (None, None)
    return SketchCause(name, *where, f"{advice} {_APART}")


def _users_frame(op: Operation) -> Any:
    """The innermost frame outside installed packages, or failing that outside JAX."""
    ours = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frames = []
    for traceback in filter(None, op.source):
        # Beyond a frame of ours lies the call of the solver, not the residual.
        frames += itertools.takewhile(
            lambda frame: not frame.file_name.startswith(ours), traceback.frames
        )
    core = os.path.dirname(jax.__file__), sysconfig.get_path("stdlib"), "<frozen"
    packages = *site.getsitepackages(), site.getusersitepackages()
    others = [x for x in frames if not x.file_name.startswith(core)]
    own = [x for x in others if not x.file_name.startswith(packages)]
    return next(iter(own or others), None)


_told: set[SketchCause] = set()


def warn_once(report: SketchReport) -> None:
    """Warn, unless this process has been told of all the causes before.

    Python's own record of warnings is cleared whenever a library changes a filter.
    """
    if not _told.issuperset(report.causes):
        _told.update(report.causes)
        warnings.warn(str(report), SketchWarning, stacklevel=2)
