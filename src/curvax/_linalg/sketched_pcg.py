"""A least-squares solver that preconditions itself with a row sketch."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from .._checks import check_count, check_fits, check_real_operator, check_tolerances
from .._devices import Devices, default_memory
from .._operators.folding import fill_of, lower_kernel, shifted_cholesky
from .._operators.sketch import draw
from .._rows.cost import affordable_rank, sketch_entries
from .._rows.plan import make_plan
from .._trees import (
    binary_scale,
    column_norms,
    dtype_of,
    flat_mv,
    norm,
    ravel,
    reciprocal,
    unravel,
)
from .._workarounds import cho_solve
from .pcg import AbstractCGSolver, Vector, conjugate_gradients

_MAX_FILL = 0.9
_INNER_RTOL = 1e-4  # Of one round of refinement.


class _State(eqx.Module):
    tall: lx.AbstractLinearOperator
    scale: Vector  # D, by which the columns of A are scaled.
    rows: Float[Array, "k n"]
    lower: Float[Array, "k k"]
    wide: bool = eqx.field(static=True)  # Whether the system is with Aᵀ, not A.


class _Round(NamedTuple):
    z: Vector
    moved: Float[Array, ""]  # How far the last correction moved the fit.
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    stalled: Bool[Array, ""]


class SketchedPCG(AbstractCGSolver[_State]):
    """Least squares by PCG on the normal equations, preconditioned by a row sketch.

    Pass it as `linear_solver` to `optimistix.LevenbergMarquardt`. The damping rows
    of that solver's system [J; √λ·I] are recognised, and kept out of the sketch.
    It also takes any real operator of full rank whose scaled columns have a condition
    number below about eps^(−1/2).

    It refines the solution on the residual b − Ax until a correction is below `rtol`
    times the solution, or at the level of rounding.

    **Arguments:**

    - `rtol`: that tolerance.
    - `max_steps`, `truncate`: as in `PCG`.
    - `max_rank`, `memory`, `key`: as in `SketchPolicy` and `HFNGD`.

    **Statistics:** `"num_steps"` and `"converged"`.
    """

    rtol: float = 1e-10
    max_steps: int | None = None
    truncate: bool = False
    max_rank: int = 1024
    memory: int | None = None
    key: PRNGKeyArray | None = None

    def __check_init__(self) -> None:
        check_tolerances(rtol=self.rtol)
        check_count(self.max_rank, "max_rank")
        if self.memory is not None:
            check_count(self.memory, "memory")

    def init(
        self, operator: lx.AbstractLinearOperator, options: dict[str, Any]
    ) -> _State:
        check_real_operator(operator, "operator")
        wide = operator.out_size() < operator.in_size()
        tall = lx.linearise(operator.T if wide else operator)
        key = jax.random.key(0) if self.key is None else self.key
        probe_key, sketch_key = jax.random.split(key)
        dtype = dtype_of(tall.in_structure())

        pull, root_damping = _without_damping(tall, probe_key)
        plan = make_plan(pull, tall.out_structure())
        devices = Devices(plan.program.constants()).count
        memory = self.memory or default_memory()
        rank = affordable_rank(plan, self.max_rank, memory // dtype.itemsize, devices)
        needed = sketch_entries(plan, rank, devices)
        check_fits("The smallest sketch", needed, dtype, "Raise `memory`.", memory)
        sketch = draw(plan, tall.in_structure(), rank, sketch_key)
        # D makes the damping one. A floor in proportion to each column keeps the
        # factorisation sound, whatever the units of the unknowns.
        floor = (jnp.finfo(dtype).eps * tall.in_size()) ** 0.5
        scale = reciprocal(jnp.hypot(root_damping, floor * column_norms(sketch.factor)))
        scale = jnp.where(scale > 0, scale, jnp.max(scale))
        kernel = lower_kernel(sketch.factor, scale, rank)

        def crowded(carry: tuple) -> Array:
            shift, _, fill = carry
            return ~(fill <= _MAX_FILL) & (shift < jnp.trace(kernel) + 1)

        def raise_shift(carry: tuple) -> tuple:
            shift = 8 * carry[0]
            lower, probed = shifted_cholesky(kernel, shift)
            return shift, lower, fill_of(probed, shift)

        start = jnp.asarray(1 / 8, dtype), kernel, jnp.ones((), dtype)
        _, lower, _ = jax.lax.while_loop(crowded, raise_shift, start)
        return _State(tall, scale, sketch.factor, lower, wide)

    def compute(
        self, state: _State, vector: PyTree[Array], options: dict[str, Any]
    ) -> tuple[PyTree[Array], lx.RESULTS, dict[str, Any]]:
        scale, push, pull = state.scale, flat_mv(state.tall), flat_mv(state.tall.T)
        b = ravel(vector).astype(scale.dtype)
        unit = binary_scale(scale * b if state.wide else b)
        b, eps = b / unit, jnp.finfo(b.dtype).eps
        max_steps = self._step_cap(len(scale))

        def precondition(v: Vector) -> Vector:
            weights = cho_solve(state.lower, state.rows @ (scale * v))
            return v - scale * (weights @ state.rows)

        def refine(now: _Round) -> _Round:
            image = push(scale * now.z)
            gradient = scale * (b - pull(image) if state.wide else pull(b - image))
            size = binary_scale(gradient)
            inner = max(self.rtol, _INNER_RTOL)
            run = conjugate_gradients(
                lambda v: scale * pull(push(scale * v)),
                precondition,
                gradient / size,
                max_steps - now.steps,
                lambda run: run.has_fallen_by(inner),
            )
            correction = size * run.x
            z, change = now.z + correction, norm(correction)
            solved = run.has_fallen_by(inner) | ~jnp.any(gradient)
            moved = jnp.sqrt(jnp.abs(run.x @ gradient)) * jnp.sqrt(size)
            stalled = (solved | run.broke_down) & ~(2 * moved < now.moved)
            # A stall is rounding's doing if the correction hardly moves the fit.
            harmless = moved <= eps**0.75 * norm(image if state.wide else b)
            rtol = jnp.where(stalled, max(self.rtol, eps ** (1 / 3)), self.rtol)
            small = change <= rtol.astype(z.dtype) * norm(z)
            converged = (solved & small) | (stalled & harmless)
            return _Round(z, moved, now.steps + run.steps, converged, stalled)

        no, inf = jnp.array(False), jnp.full((), jnp.inf, b.dtype)
        end = jax.lax.while_loop(
            lambda now: ~now.converged & ~now.stalled & (now.steps < max_steps),
            refine,
            _Round(jnp.zeros_like(scale), inf, jnp.int32(0), no, no),
        )
        finite = jnp.all(jnp.isfinite(b))
        result = self._result(
            finite=finite, converged=end.converged, stalled=end.stalled
        )
        x = unravel(state.tall.in_structure(), unit * scale * end.z)
        stats = {"num_steps": end.steps, "converged": end.converged & finite}
        return state.tall.mv(x) if state.wide else x, result, stats

    def transpose(
        self, state: _State, options: dict[str, Any]
    ) -> tuple[_State, dict[str, Any]]:
        return dataclasses.replace(state, wide=not state.wide), options


def _without_damping(
    tall: lx.AbstractLinearOperator, key: PRNGKeyArray
) -> tuple[Any, Vector]:
    """For A = [J; diag(d)], the product with [J; 0]ᵀ, and d. Otherwise Aᵀ, and 0."""
    pull, inputs, outputs = tall.T.mv, tall.in_structure(), tall.out_structure()
    ones = jnp.ones(tall.in_size(), dtype_of(inputs))
    if not (isinstance(outputs, tuple) and len(outputs) == 2 and outputs[1] == inputs):
        return pull, 0 * ones

    zero = jax.tree.map(jnp.zeros_like, outputs[0])
    probe = jax.random.normal(key, ones.shape, ones.dtype)
    diagonal, image = jax.lax.map(
        lambda v: ravel(pull((zero, unravel(inputs, v)))), jnp.stack([ones, probe])
    )
    found = jnp.allclose(image, diagonal * probe, rtol=1e-4, atol=0)

    def pull_first(w: tuple[PyTree, PyTree]) -> PyTree:
        return pull((w[0], jax.tree.map(lambda x: jnp.where(found, 0, x), w[1])))

    return pull_first, jnp.where(found, diagonal, 0)
