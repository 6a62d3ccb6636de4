"""Preconditioned conjugate gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from .._checks import check_count, check_real_operator, check_shapes, check_tolerances
from .._trees import binary_scale, detached, flat_mv, ravel, unravel
from .._workarounds import dot

Vector = Float[Array, " n"]
Product = Callable[[Vector], Vector]


class Run(NamedTuple):
    """Where a run of conjugate gradients stands."""

    x: Vector
    residual: Vector
    direction: Vector
    energy: Float[Array, ""]  # rᵀM⁻¹r for the residual that `direction` came from
    first_energy: Float[Array, ""]
    steps: Int[Array, ""]
    broke_down: Bool[Array, ""]

    def has_fallen_by(self, factor: ArrayLike) -> Bool[Array, ""]:
        """Whether the residual has, in the preconditioner's norm."""
        small = (self.energy >= 0) & (self.energy <= factor**2 * self.first_energy)
        return (self.steps > 0) & small


def conjugate_gradients(
    mv: Product,
    precondition: Product,
    b: Vector,
    max_steps: ArrayLike,
    converged: Callable[[Run], Bool[Array, ""]],
) -> Run:
    """Solve Ax = b from zero, at one product with A and one with M⁻¹ a step."""
    max_steps = jnp.asarray(max_steps, jnp.int32)

    def unfinished(run: Run) -> Bool[Array, ""]:
        return (run.steps < max_steps) & ~run.broke_down & ~converged(run)

    def step(run: Run) -> Run:
        z = precondition(run.residual)
        energy = dot(run.residual, z)
        direction = z + jnp.where(run.steps > 0, energy / run.energy, 0) * run.direction
        image = mv(direction)
        curvature = dot(direction, image)
        length = energy / curvature
        sound = (curvature > 0) & (energy > 0) & jnp.isfinite(length)
        return Run(
            jnp.where(sound, run.x + length * direction, run.x),
            jnp.where(sound, run.residual - length * image, run.residual),
            direction,
            energy,
            jnp.where(run.steps > 0, run.first_energy, energy),
            run.steps + 1,
            ~sound,
        )

    zero, one = jnp.zeros_like(b), jnp.ones((), b.dtype)
    start = Run(zero, b, zero, one, one, jnp.int32(0), jnp.array(False))
    return jax.lax.while_loop(unfinished, step, start)


class AbstractCGSolver[State](lx.AbstractLinearSolver[State]):
    """What our linear solvers share: the step cap and the meaning of a result."""

    max_steps: eqx.AbstractVar[int | None]
    truncate: eqx.AbstractVar[bool]

    def __check_init__(self) -> None:
        if self.max_steps is not None:
            check_count(self.max_steps, "max_steps")

    def _step_cap(self, unknowns: int) -> int:
        default = min(max(10 * unknowns, 2000), 2**30)
        return default if self.max_steps is None else self.max_steps

    def _result(
        self,
        *,
        finite: Bool[ArrayLike, ""],
        converged: Bool[ArrayLike, ""],
        stalled: Bool[ArrayLike, ""],
        broke_down: Bool[ArrayLike, ""] = False,
    ) -> lx.RESULTS:
        codes = lx.RESULTS
        result = codes.successful if self.truncate else codes.max_steps_reached
        result = codes.where(stalled, codes.stagnation, result)
        result = codes.where(broke_down, codes.breakdown, result)
        result = codes.where(converged, codes.successful, result)
        return codes.where(finite, result, codes.nonfinite_input)

    def conj(
        self, state: State, options: dict[str, Any]
    ) -> tuple[State, dict[str, Any]]:
        return state, options

    def assume_full_rank(self) -> bool:
        return True


class _State(eqx.Module):
    operator: lx.AbstractLinearOperator
    # A cotangent has other units than the vector that `atol` was chosen for.
    transposed: bool = eqx.field(static=True, default=False)


class _Progress(NamedTuple):
    x: Vector
    residual: Vector
    steps: Int[Array, ""]
    products: Int[Array, ""]
    broke_down: Bool[Array, ""]
    stalled: Bool[Array, ""]


class PCG(AbstractCGSolver[_State]):
    """Preconditioned conjugate gradients, for positive semidefinite operators.

    A solve succeeds when ‖b − Ax‖ ≤ atol + rtol·‖b‖, on a residual computed afresh.
    If rounding bars that, it succeeds when a restart no longer halves the residual
    and that is below √eps·‖b‖. It costs one product a step and one for each check.

    lineax solves for a derivative with the same settings, and a tangent may be far
    smaller than `atol`. So `atol` ends the iteration only below eps^⅔·‖b‖. It counts
    in full for a solve that rounding or the cap has stopped short of that.

    **Arguments:**

    - `rtol`, `atol`: the tolerances.
    - `max_steps`: the step cap. The default is 10n, and at least 2,000.
    - `truncate`: whether to return the iterate at the cap as a success.

    **Options:** `"preconditioner"`, a positive definite operator near A⁻¹, and
    `"y0"`, a first guess.

    **Statistics:** `"num_steps"`, `"num_products"`, `"relative_residual"` and
    `"converged"`.
    """

    rtol: float = 1e-6
    atol: float = 0.0
    max_steps: int | None = None
    truncate: bool = False

    def __check_init__(self) -> None:
        check_tolerances(rtol=self.rtol, atol=self.atol)

    def init(
        self, operator: lx.AbstractLinearOperator, options: dict[str, Any]
    ) -> _State:
        check_real_operator(operator, "operator")
        check_shapes(
            operator.out_structure(), operator.in_structure(), "the operator's output"
        )
        if not lx.is_positive_semidefinite(operator):
            raise ValueError(
                "PCG needs a positive semidefinite operator. If yours is one, wrap it "
                "in `lineax.TaggedLinearOperator(operator, "
                "lineax.positive_semidefinite_tag)`."
            )
        return _State(lx.linearise(detached(operator)))

    def compute(
        self, state: _State, vector: PyTree[Array], options: dict[str, Any]
    ) -> tuple[PyTree[Array], lx.RESULTS, dict[str, Any]]:
        structure = state.operator.in_structure()
        mv, precondition = flat_mv(state.operator), _preconditioner(state, options)
        # With b near 1, no squared norm overflows or underflows.
        scale = binary_scale(ravel(vector))
        b = ravel(vector) / scale
        size, eps = jnp.linalg.norm(b), jnp.finfo(b.dtype).eps
        atol = (0.0 if state.transposed else self.atol) / scale
        goal = jnp.minimum(atol, eps ** (2 / 3) * size) + self.rtol * size
        goal = jnp.maximum(goal, eps * size)
        max_steps = self._step_cap(b.size)

        def small(residual: Vector) -> Bool[Array, ""]:
            return jnp.linalg.norm(residual) <= goal

        def unfinished(now: _Progress) -> Bool[Array, ""]:
            stuck = now.broke_down | now.stalled
            return ~small(now.residual) & ~stuck & (now.steps < max_steps)

        def restart(now: _Progress) -> _Progress:
            run = conjugate_gradients(
                mv,
                precondition,
                now.residual,
                max_steps - now.steps,
                lambda run: small(run.residual),
            )
            x = now.x + run.x
            residual = b - mv(x)
            halved = 2 * jnp.linalg.norm(residual) < jnp.linalg.norm(now.residual)
            return _Progress(
                x,
                residual,
                now.steps + run.steps,
                now.products + run.steps + 1,
                run.broke_down,
                small(run.residual) & ~halved,
            )

        no, zero = jnp.array(False), jnp.int32(0)
        start = _Progress(jnp.zeros_like(b), b, zero, zero, no, no)
        if options.get("y0") is not None:
            check_shapes(options["y0"], structure, '`options["y0"]`')
            x = ravel(options["y0"]).astype(b.dtype) / scale
            residual = b - mv(x)
            # A guess whose energy is above that of zero is no help.
            helps = dot(x, b + residual) > 0
            start = start._replace(
                x=jnp.where(helps, x, 0),
                residual=jnp.where(helps, residual, b),
                products=zero + 1,
            )
        end = jax.lax.while_loop(unfinished, restart, start)

        left = jnp.linalg.norm(end.residual)
        relative = left / jnp.where(size == 0, 1, size)
        converged = small(end.residual) | (end.stalled & (relative <= eps**0.5))
        converged |= ~end.broke_down & (left <= atol + self.rtol * size)
        result = self._result(
            finite=jnp.isfinite(size),
            converged=converged,
            stalled=end.stalled,
            broke_down=end.broke_down,
        )
        stats = {
            "num_steps": end.steps,
            "num_products": end.products,
            "relative_residual": relative,
            "converged": converged & jnp.isfinite(size),
        }
        return unravel(structure, end.x * scale), result, stats

    def transpose(
        self, state: _State, options: dict[str, Any]
    ) -> tuple[_State, dict[str, Any]]:
        # The operator and the preconditioner are symmetric; the guess is dropped.
        kept = {name: value for name, value in options.items() if name != "y0"}
        return _State(state.operator, transposed=True), kept


def _preconditioner(state: _State, options: dict[str, Any]) -> Product:
    structure = state.operator.in_structure()
    inverse = options.get("preconditioner")
    if inverse is None:
        return lambda v: v
    check_real_operator(inverse, "preconditioner")
    check_shapes(inverse.in_structure(), structure, "the preconditioner's input")
    check_shapes(inverse.out_structure(), structure, "the preconditioner's output")
    return flat_mv(lx.linearise(inverse))
