"""The linear solver for differentiating a minimum."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Bool, PyTree

from .._checks import check_real_operator, check_shapes, check_tolerances
from .._trees import binary_scale, flat_mv, norm, ravel, unravel
from .._workarounds import eigh
from .minres import Vector, minimum_residual
from .pcg import AbstractCGSolver

# Up to this many unknowns, forming the matrix takes fewer products than iterating.
_MAX_DENSE = 256
_PRODUCTS_AT_ONCE = 8
# Each sweep halves the logarithm of the ratio between any two unknowns' units.
_SWEEPS = 8

Operator = lx.AbstractLinearOperator
Product = Callable[[Vector], Vector]


class HessianSolver(AbstractCGSolver[Operator]):
    """Solve with a symmetric operator that may be singular, indefinite or badly scaled.

    It is made for `optimistix.ImplicitAdjoint(linear_solver=HessianSolver())`, and
    asks for no tag. The unknowns are scaled to equal curvature, and the answer is a
    least-squares solution in those units. Up to 256 unknowns it forms the matrix.
    Above, it holds O(n) numbers: the scaling costs 64 products, and MINRES one a step.

    **Arguments:**

    - `rtol`: the relative residual at which MINRES stops. The default is eps^⅔.
    - `max_steps`: its step cap. The default is 10n, and at least 2,000.
    - `truncate`: whether to return the iterate at the cap as a success.

    **Statistics:** `"num_steps"`.
    """

    rtol: float | None = None
    max_steps: int | None = None
    truncate: bool = False

    def __check_init__(self) -> None:
        check_tolerances(rtol=self.rtol or 0)

    def init(self, operator: Operator, options: dict[str, Any]) -> Operator:
        check_real_operator(operator, "operator")
        check_shapes(
            operator.out_structure(), operator.in_structure(), "the operator's output"
        )
        return lx.linearise(operator)

    def compute(
        self, state: Operator, vector: PyTree[Array], options: dict[str, Any]
    ) -> tuple[PyTree[Array], lx.RESULTS, dict[str, Any]]:
        mv, b = flat_mv(state), ravel(vector)
        if b.size <= _MAX_DENSE:
            x, symmetric = _solve_dense(mv, b)
            steps, converged = jnp.int32(0), jnp.array(True)
        else:
            scale, eps = _equilibrate(mv, b), float(jnp.finfo(b.dtype).eps)
            unit = binary_scale(scale * b)

            def scaled(v: Vector) -> Vector:
                return scale * mv(scale * v)

            x, steps, converged = minimum_residual(
                scaled,
                scale * b / unit,
                eps ** (2 / 3) if self.rtol is None else self.rtol,
                self._step_cap(b.size),
            )
            x, symmetric = scale * (x * unit), _is_symmetric(scaled, b)
        # A zero cotangent must pass through whatever the operator holds.
        idle = jnp.all(b == 0)
        result = self._result(
            finite=jnp.all(jnp.isfinite(b)),
            converged=idle | (converged & symmetric),
            stalled=False,
            broke_down=~symmetric,
        )
        x = jnp.where(idle, 0, x)
        return unravel(state.in_structure(), x), result, {"num_steps": steps}

    def transpose(
        self, state: Operator, options: dict[str, Any]
    ) -> tuple[Operator, dict[str, Any]]:
        return state, options


def _is_symmetric(mv: Product, like: Vector) -> Bool[Array, ""]:
    """Whether uᵀAv = vᵀAu for two random vectors."""
    probes = jax.random.normal(jax.random.key(0), (2, like.size), like.dtype)
    images = jax.vmap(mv)(probes)
    skew = probes[0] @ images[1] - probes[1] @ images[0]
    return jnp.abs(skew) <= jnp.finfo(like.dtype).eps ** (1 / 3) * norm(images.ravel())


def _solve_dense(mv: Product, b: Vector) -> tuple[Vector, Bool[Array, ""]]:
    """The solution by eigenvalues, and whether the matrix is symmetric."""
    identity, eps = jnp.eye(b.size, dtype=b.dtype), jnp.finfo(b.dtype).eps
    matrix = jax.lax.map(mv, identity, batch_size=min(b.size, _PRODUCTS_AT_ONCE))
    diagonal = jnp.abs(jnp.diag(matrix))
    scale = jnp.where(diagonal > 0, diagonal, 1) ** -0.5
    matrix = scale[:, None] * matrix * scale[None]
    values, vectors = eigh(matrix)
    largest = jnp.max(jnp.abs(values))
    null = jnp.abs(values) <= 4 * eps * largest
    x = vectors @ jnp.where(null, 0, (scale * b) @ vectors / values)
    return scale * x, jnp.max(jnp.abs(matrix - matrix.T)) <= eps ** (1 / 3) * largest


def _equilibrate(mv: Product, like: Vector) -> Vector:
    """A D that gives the rows of DAD norms near one: Ruiz's method on random signs."""

    def sweep(scale: Vector, key: Array) -> tuple[Vector, None]:
        signs = jax.random.rademacher(key, (_PRODUCTS_AT_ONCE, like.size), like.dtype)
        images = jax.vmap(lambda v: scale * mv(scale * v))(signs)
        rows = jnp.mean(jnp.abs(images), axis=0)
        return scale * jnp.where(rows > 0, rows, 1) ** -0.5, None

    keys = jax.random.split(jax.random.key(0), _SWEEPS)
    return jax.lax.scan(sweep, jnp.ones_like(like), keys)[0]
