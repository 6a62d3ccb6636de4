"""The linear solver for differentiating a minimum."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from .._checks import check_real_operator, check_shapes, check_tolerances
from .._chunks import Chunk, over_chunks
from .._operators.base import AbstractDampedOperator
from .._trees import binary_scale, detached, flat_mv, ravel, unravel
from .._workarounds import compiled_once, dot, eigh, qr
from .minres import Outcome, Residual, Scalar, minimum_residual
from .pcg import AbstractCGSolver, Product, Vector
from .symmetry import allowed_asymmetry, seems_symmetric

# Up to this many unknowns, forming the matrix takes fewer products than iterating.
_MAX_DENSE = 256
_PRODUCTS_AT_ONCE = 8
# Each sweep halves the logarithm of the ratio between any two unknowns' units.
_SWEEPS = 8
# The steps that MINRES gets in the user's units, before the unknowns are scaled.
_UNSCALED_STEPS = 2000


class _State(eqx.Module):
    operator: lx.AbstractLinearOperator
    # lineax's derivative of a pseudoinverse has two terms for the null space, and for
    # those alone it asks for the transpose of the conjugate. See `compute`.
    conjugated: bool = eqx.field(static=True, default=False)
    for_null_space: bool = eqx.field(static=True, default=False)


class _Answer(NamedTuple):
    outcome: Outcome
    symmetric: Bool[Array, ""]
    comparable: Bool[Array, ""]  # Whether the unknowns' units were, as given.


class HessianSolver(AbstractCGSolver[_State]):
    """Solve with a symmetric operator that may be singular, indefinite or badly scaled.

    It is made for `optimistix.ImplicitAdjoint(linear_solver=HessianSolver())`, and
    asks for no tag. Up to 256 unknowns it forms the matrix. Above, it holds O(n)
    numbers: MINRES costs one product a step, and measuring the unknowns' units 64. A
    damped Gauss-Newton operator is first tried without that.

    The answer is the pseudoinverse's: the shortest x of least ‖b − Ax‖. Where the
    units are too far apart for that to be computed, lengths are measured with the
    unknowns scaled to equal curvature. That is so past a ratio of eps^(−⅓) for the
    matrix. For MINRES it is so past eps^(−⅙), or after 2,000 steps without scaling.

    A solve succeeds when r = b − Ax, computed afresh, has ‖r‖ ≤ rtol·‖b‖. For a b
    outside the range it needs ‖Ar‖ ≤ 10√eps·‖A‖‖b‖. Both allow for rounding in Ax.

    **Arguments:**

    - `rtol`: that tolerance. The default is eps^⅔.
    - `max_steps`: the step cap of MINRES, without scaling and again with it. The
        default is 10n, and at least 2,000.
    - `truncate`: whether to return the iterate at the cap as a success.

    **Statistics:** `"num_steps"` and `"converged"`.
    """

    rtol: float | None = None
    max_steps: int | None = None
    truncate: bool = False

    def __check_init__(self) -> None:
        check_tolerances(rtol=0 if self.rtol is None else self.rtol)

    def init(
        self, operator: lx.AbstractLinearOperator, options: dict[str, Any]
    ) -> _State:
        check_real_operator(operator, "operator")
        check_shapes(
            operator.out_structure(), operator.in_structure(), "the operator's output"
        )
        return _State(lx.linearise(detached(operator)))

    def compute(
        self, state: _State, vector: PyTree[Array], options: dict[str, Any]
    ) -> tuple[PyTree[Array], lx.RESULTS, dict[str, Any]]:
        mv, b = flat_mv(state.operator), ravel(vector)
        eps = float(jnp.finfo(b.dtype).eps)
        rtol = eps ** (2 / 3) if self.rtol is None else self.rtol
        if b.size <= _MAX_DENSE:
            answer = _by_eigenvalues(mv, b, rtol)
        else:
            once, cap = functools.partial(compiled_once, mv), self._step_cap(b.size)
            answer = _by_minres(once, b, rtol, cap, _is_definite(state.operator))
        x, steps, converged, stalled = answer.outcome
        # A zero cotangent must pass through whatever the operator holds.
        idle = jnp.all(b == 0)
        if state.for_null_space:
            # These terms multiply rounding errors by the square of the units' ratio.
            # They vanish for a regular matrix, and do not hold for a scaled solve.
            idle |= ~answer.comparable
        finite = jnp.all(jnp.isfinite(b))
        converged = idle | (converged & answer.symmetric & finite)
        result = self._result(
            finite=finite,
            converged=converged,
            stalled=stalled,
            broke_down=~answer.symmetric,
        )
        x = unravel(state.operator.in_structure(), jnp.where(idle, 0, x))
        return x, result, {"num_steps": steps, "converged": converged}

    def conj(
        self, state: _State, options: dict[str, Any]
    ) -> tuple[_State, dict[str, Any]]:
        return dataclasses.replace(state, conjugated=True), options

    def transpose(
        self, state: _State, options: dict[str, Any]
    ) -> tuple[_State, dict[str, Any]]:
        return dataclasses.replace(state, for_null_space=state.conjugated), options

    def assume_full_rank(self) -> bool:
        return False


def _by_eigenvalues(mv: Product, b: Vector, rtol: float) -> _Answer:
    """The eigenvalues of DAD decide the rank, and A's null space is projected out."""
    n, eps = b.size, float(jnp.finfo(b.dtype).eps)

    def write(matrix: Array, chunk: Chunk) -> Array:
        units = jax.nn.one_hot(chunk.indices, n, dtype=b.dtype)
        return chunk.into(matrix, jax.vmap(mv)(units))

    def scaled(scale: Vector) -> Float[Array, "n n"]:
        return scale[:, None] * matrix * scale[None]

    matrix = over_chunks(write, jnp.zeros((n, n), b.dtype), n, _PRODUCTS_AT_ONCE)
    scale, spread = _equilibrate(
        lambda scale, _: jnp.max(jnp.abs(scaled(scale)), axis=1),
        jnp.ones_like(b),
    )
    values, vectors = eigh(scaled(scale))
    largest = jnp.max(jnp.abs(values))
    skew = jnp.max(jnp.abs(scaled(scale) - scaled(scale).T))
    null = jnp.abs(values) <= 4 * eps * largest
    comparable = spread <= jnp.where(jnp.any(null), eps ** (-1 / 3), eps ** (-1 / 6))

    # Householder's QR is accurate row by row if the large rows come first.
    rows, columns = jnp.argsort(-scale), jnp.argsort(~null)
    basis = qr((scale[:, None] * vectors)[rows][:, columns])[0][jnp.argsort(rows)]
    basis = jnp.where((null[columns] & comparable)[None], basis, 0)

    def project(v: Vector) -> Vector:
        return v - dot(basis, dot(v, basis))

    weights = dot(scale * project(b), vectors)
    x = project(scale * dot(vectors, jnp.where(null, 0, weights / values)))

    units = jnp.where(comparable, jnp.min(scale), scale)
    system, size = scaled(units), binary_scale(units * b)
    residual = Residual.of(
        lambda v: dot(v, system),
        units * b / size,
        x / units / size,
        jnp.linalg.norm(system),
    )
    converged = residual.is_small(rtol) | (jnp.any(null) & residual.is_least())
    outcome = Outcome(x, jnp.int32(0), converged, ~converged)
    return _Answer(outcome, skew <= allowed_asymmetry(largest, eps), comparable)


def _is_definite(operator: lx.AbstractLinearOperator) -> Bool[Array, ""]:
    """Whether its damping shows that it has no null space."""
    if isinstance(operator, AbstractDampedOperator):
        return (operator.damping > 0) & lx.is_positive_semidefinite(operator)
    return jnp.array(False)


class _Attempt(NamedTuple):
    outcome: Outcome
    scale: Vector
    spread: Scalar
    number: Int[Array, ""]
    was_scaled: Bool[Array, ""]


def _by_minres(
    mv: Product, b: Vector, rtol: float, max_steps: int, definite: Bool[Array, ""]
) -> _Answer:
    """MINRES finds the shortest solution in its units, so the user's come first.

    They also keep the clusters in the spectrum of a `definite` operator.
    """
    widest = float(jnp.finfo(b.dtype).eps) ** (-1 / 6)

    def scaled(scale: Vector) -> Product:
        return lambda v: scale * mv(scale * v)

    def row_norms(scale: Vector, sweep: Array) -> Vector:
        key = jax.random.fold_in(jax.random.key(0), sweep)
        signs = jax.random.rademacher(key, (_PRODUCTS_AT_ONCE, b.size), b.dtype)
        return jnp.mean(jnp.abs(jax.lax.map(scaled(scale), signs)), axis=0)

    def attempt(last: _Attempt) -> _Attempt:
        first = last.number == 0
        sweeps = jnp.where(first != definite, _SWEEPS, 0)
        scale, spread = _equilibrate(row_norms, last.scale, sweeps)
        unscaled = first & (spread <= widest)
        units = jnp.where(unscaled, jnp.min(scale), scale)
        size = binary_scale(units * b)
        outcome = minimum_residual(
            scaled(units),
            units * b / size,
            rtol / jnp.where(unscaled, spread, 1),  # Then it holds in either units.
            jnp.where(unscaled, min(max_steps, _UNSCALED_STEPS), max_steps),
        )
        x, steps = units * (size * outcome.x), last.outcome.steps + outcome.steps
        outcome = outcome._replace(x=x, steps=steps)
        return _Attempt(outcome, scale, spread, last.number + 1, ~unscaled)

    none, no, ones = jnp.int32(0), jnp.array(False), jnp.ones_like(b)
    end = jax.lax.while_loop(
        lambda last: ~last.was_scaled & ~last.outcome.converged,
        attempt,
        _Attempt(Outcome(0 * b, none, no, no), ones, ones[0], none, no),
    )
    comparable = (end.spread <= widest) & ~definite
    return _Answer(end.outcome, seems_symmetric(scaled(end.scale), b), comparable)


def _equilibrate(
    row_norms: Callable[[Vector, Int[Array, ""]], Vector],
    start: Vector,
    sweeps: ArrayLike = _SWEEPS,
) -> tuple[Vector, Scalar]:
    """A D that gives the rows of DAD norms near one, by Ruiz's method, and max/min."""

    def sweep(number: Array, carry: tuple[Vector, Array]) -> tuple[Vector, Array]:
        rows = row_norms(carry[0], number)
        return carry[0] * jnp.where(rows > 0, rows, 1) ** -0.5, rows > 0

    scale, used = jax.lax.fori_loop(0, sweeps, sweep, (start, start > 0))
    # A row of zeros has no unit, so it takes another's.
    scale = jnp.where(used, scale, scale[jnp.argmax(used)])
    return scale, jnp.max(scale) / jnp.min(scale)
