"""A least-squares solver that preconditions itself with a row sketch."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from .._checks import check_count, check_fits, check_real_operator, check_tolerances
from .._devices import Devices, default_memory
from .._operators.gauss_newton import GaussNewtonLinearOperator
from .._operators.sketch import RowSketch, draw
from .._operators.woodbury import WoodburyInverseLinearOperator, WoodburyLinearOperator
from .._rows.cost import affordable_rank, sketch_entries
from .._rows.cuts import make_plan
from .._trees import (
    binary_scale,
    column_norms,
    detached,
    dtype_of,
    flat_mv,
    ravel,
    reciprocal,
    unravel,
)
from .._workarounds import dot
from .pcg import PCG, AbstractCGSolver, Vector

_INNER_RTOL = 1e-4  # Of one round of refinement.
# Gaussian rows of A, which see what has cancelled or collided in the sketch.
_PROBES = 2
# The least damping, in units of the rounding in the sketch's kernel.
_FLOOR = 16
# The damping rises by the first factor until tr M⁻¹AᵀA is at most the second times the
# rank. A sound sketch passes that when its effective dimension is 0.9 of its rank.
_RISE, _MAX_TRACE = 8, 9

_Inverse = WoodburyInverseLinearOperator


class _State(eqx.Module):
    tall: lx.AbstractLinearOperator
    lengths: Vector  # Of the columns of A, roughly.
    scale: Vector  # D, by which they are scaled.
    preconditioner: _Inverse  # Near the inverse of DAᵀAD.
    wide: bool = eqx.field(static=True)  # Whether the system is with Aᵀ, not A.


class _Round(NamedTuple):
    z: Vector
    image: Float[Array, " m"]  # ADz, which for a wide system is the solution.
    residual: Vector  # Of the normal equations, without D.
    moved: Float[Array, ""]  # How far the last correction moved the image.
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    stalled: Bool[Array, ""]


class SketchedPCG(AbstractCGSolver[_State]):
    """Least squares by PCG on the normal equations, preconditioned by a row sketch.

    Pass it as `linear_solver` to `optimistix.LevenbergMarquardt`. The damping rows
    of that solver's system [J; √λ·I] are recognised, and kept out of the sketch.
    It also takes any real operator of full rank whose scaled columns have a condition
    number below about eps^(−1/2).

    It refines the solution on the residual r = b − Ax until a correction is below
    `rtol` times the solution, or at the level of rounding. A success also needs a
    small residual, computed afresh. With t = max(rtol, √eps), that is
    |aᵀr| ≤ t·‖a‖‖b‖ for every column a. For a wide A it is ‖r‖ ≤ t·‖b‖, with the rows
    scaled to one length. The lengths are those that the sketch estimates.

    **Arguments:**

    - `rtol`: that tolerance.
    - `max_steps`, `truncate`: as in `PCG`.
    - `max_rank`: the most rows that the sketch may have.
    - `memory`, `key`: as in `HFNGD`.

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
        operator, wide = detached(operator), operator.out_size() < operator.in_size()
        tall = lx.linearise(operator.T if wide else operator)
        key = jax.random.key(0) if self.key is None else self.key
        probe_key, sketch_key = jax.random.split(key)
        pull, root_damping, probes = _without_damping(tall, probe_key)
        sketch = self._sketch(tall, pull, sketch_key)

        # D makes the damping one. A floor in proportion to each column keeps the
        # factorisation sound, whatever the units of the unknowns.
        estimates = column_norms(sketch.factor)[None], probes / _PROBES**0.5
        lengths = column_norms(jnp.vstack(estimates)) / 2**0.5
        floor = (_FLOOR * float(jnp.finfo(lengths.dtype).eps) * len(lengths)) ** 0.5
        scale = reciprocal(jnp.hypot(root_damping, floor * lengths))
        inverse = _preconditioner(sketch, scale, probes * scale[None])
        return _State(tall, jnp.hypot(root_damping, lengths), scale, inverse, wide)

    def _sketch(
        self, tall: lx.AbstractLinearOperator, pull: Callable, key: PRNGKeyArray
    ) -> RowSketch:
        """The sketch of the operator whose transpose is `pull`, as large as pays."""
        plan = make_plan(pull, tall.out_structure())
        dtype = dtype_of(tall.in_structure())
        devices = Devices(plan.program.constants()).count
        memory = self.memory or default_memory(tall)
        rank = affordable_rank(plan, self.max_rank, memory // dtype.itemsize, devices)
        needed = sketch_entries(plan, rank, devices)
        check_fits("The smallest sketch", needed, dtype, "Raise `memory`.", memory)
        return draw(plan, tall.in_structure(), rank, key)

    def compute(
        self, state: _State, vector: PyTree[Array], options: dict[str, Any]
    ) -> tuple[PyTree[Array], lx.RESULTS, dict[str, Any]]:
        tall, scale, unknowns = state.tall, state.scale, state.tall.in_structure()
        push, pull, weights = flat_mv(tall), flat_mv(tall.T), reciprocal(state.lengths)
        normal = GaussNewtonLinearOperator.from_jacobian(tall)
        normal = normal.scaled(unravel(unknowns, scale))
        b = ravel(vector).astype(scale.dtype)
        unit = binary_scale(weights * b if state.wide else b)
        b, eps = b / unit, float(jnp.finfo(b.dtype).eps)
        rtol = jnp.asarray(self.rtol, b.dtype)
        max_steps = self._step_cap(len(scale))
        tolerance, norm = jnp.maximum(rtol, eps**0.5), jnp.linalg.norm

        def is_small(residual: Vector, z: Vector) -> Bool[Array, ""]:
            if state.wide:
                rowless = jnp.any((weights == 0) & (b != 0))
                left, whole = norm(weights * residual), norm(weights * b)
                return (left <= tolerance * whole) & ~rowless
            # Rounding in Ax counts, or a huge x would hide its own residual.
            rounding = eps * norm(state.lengths * scale * z)
            largest = jnp.max(jnp.abs(weights * residual))
            return largest + rounding <= tolerance * norm(b)

        def refine(now: _Round) -> _Round:
            # Both settings are traced, which the constructor would refuse.
            inner = eqx.tree_at(
                lambda pcg: (pcg.rtol, pcg.max_steps),
                PCG(max_steps=1),
                (jnp.maximum(rtol, _INNER_RTOL), max_steps - now.steps),
            )
            solution, result, stats = inner.compute(
                inner.init(normal, {}),
                unravel(unknowns, scale * now.residual),
                {"preconditioner": state.preconditioner},
            )
            correction = ravel(solution)
            z = now.z + correction
            if state.wide:  # Here z is far larger than the image, and would blur it.
                image = now.image + push(scale * correction)
                residual = b - pull(image)
            else:
                image = push(scale * z)
                residual = pull(b - image)

            moved = norm(image - now.image)
            change, size = norm(correction, jnp.inf), norm(z, jnp.inf)
            capped = result == lx.RESULTS.max_steps_reached
            stalled = ~capped & ~(2 * moved < now.moved)
            # A stall is rounding's doing if the correction is of little account.
            harmless = moved <= eps**0.75 * norm(image if state.wide else b)
            harmless |= change <= eps ** (1 / 3) * size
            harmless &= stalled & (result != lx.RESULTS.breakdown)
            settled = harmless | (stats["converged"] & (change <= rtol * size))
            converged = settled & is_small(residual, z)
            steps = now.steps + stats["num_steps"]
            return _Round(z, image, residual, moved, steps, converged, stalled)

        no, inf = jnp.array(False), jnp.full((), jnp.inf, b.dtype)
        zero, image = jnp.zeros_like(scale), jnp.zeros(tall.out_size(), b.dtype)
        end = jax.lax.while_loop(
            lambda now: ~now.converged & ~now.stalled & (now.steps < max_steps),
            refine,
            _Round(
                zero, image, b if state.wide else pull(b), inf, jnp.int32(0), no, no
            ),
        )
        finite = jnp.all(jnp.isfinite(b))
        result = self._result(
            finite=finite, converged=end.converged, stalled=end.stalled
        )
        stats = {"num_steps": end.steps, "converged": end.converged & finite}
        if state.wide:
            return unravel(tall.out_structure(), unit * end.image), result, stats
        return unravel(unknowns, unit * (scale * end.z)), result, stats

    def transpose(
        self, state: _State, options: dict[str, Any]
    ) -> tuple[_State, dict[str, Any]]:
        return dataclasses.replace(state, wide=not state.wide), options


def _preconditioner(
    sketch: RowSketch, scale: Vector, probes: Float[Array, "p n"]
) -> _Inverse:
    """(DYᵀYD + μI)⁻¹, for the least μ ≥ 1 that covers what the sketch has missed.

    Rows u = DAᵀg that the sketch has not seen tell: the mean of uᵀM⁻¹u is tr M⁻¹DAᵀAD.
    It is large if the sketch has too few rows, or has lost rank where rows collided.
    """
    scales = unravel(sketch.in_structure(), scale)
    factored = WoodburyLinearOperator(sketch, 1.0, scale=scales).factor(refine=False)

    def raised(last: tuple[_Inverse, Array]) -> tuple[_Inverse, Array]:
        # The trace falls no faster than the damping rises.
        damping = jnp.maximum(_RISE, last[1]) * last[0].damping
        inverse = last[0].operator.with_damping(damping).inverse()
        traces = jax.lax.map(lambda u: dot(u, flat_mv(inverse)(u)), probes)
        return inverse, jnp.mean(traces) / (_MAX_TRACE * len(sketch.factor))

    # Starting from a blank, the loop holds the only factorisation to be compiled.
    blank = jax.tree.map(jnp.zeros_like, eqx.filter_eval_shape(factored.inverse))
    first = factored, factored.damping / _RISE
    blank = eqx.tree_at(lambda x: (x.operator, x.damping), blank, first)
    start = blank, jnp.asarray(_RISE, scale.dtype)
    return jax.lax.while_loop(lambda last: last[1] > 1, raised, start)[0]


def _without_damping(
    tall: lx.AbstractLinearOperator, key: PRNGKeyArray
) -> tuple[Callable, Vector, Float[Array, "p n"]]:
    """For A = [J; diag(d)]: the product with [J; 0]ᵀ, d, and Gaussian rows of J.

    Any other A counts as J, with d = 0.
    """
    pull, inputs, outputs = tall.T.mv, tall.in_structure(), tall.out_structure()
    m, n, dtype = tall.out_size(), tall.in_size(), dtype_of(inputs)
    draws = jax.random.normal(key, (_PROBES, m), dtype)
    if not (isinstance(outputs, tuple) and len(outputs) == 2 and outputs[1] == inputs):
        return pull, jnp.zeros(n, dtype), jax.lax.map(flat_mv(tall.T), draws)

    # A diagonal block takes ones to d, and any vector to its product with d.
    lower = draws[:, m - n :]
    tests = jnp.pad(jnp.vstack([jnp.ones(n, dtype), lower]), ((0, 0), (m - n, 0)))
    vectors = jnp.vstack([tests, draws.at[:, m - n :].set(0)])
    images = jax.lax.map(flat_mv(tall.T), vectors)
    diagonal, below, above = jnp.split(images, [1, 1 + _PROBES])
    found = jnp.allclose(below, diagonal * lower, rtol=1e-4, atol=0)

    def pull_first(w: tuple[PyTree, PyTree]) -> PyTree:
        return pull((w[0], jax.tree.map(lambda x: jnp.where(found, 0, x), w[1])))

    probes = above + jnp.where(found, 0, below)
    return pull_first, jnp.where(found, diagonal[0], 0), probes
