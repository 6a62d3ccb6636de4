"""A least-squares solver that preconditions itself with a row sketch."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import lineax as lx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._checks import check_count, check_real_operator
from .._operators.base import AbstractSymmetricOperator
from .._trees import (
    Structure,
    column_norms,
    dtype_of,
    flat_mv,
    ravel,
    reciprocal,
    structure_of,
    unravel,
)
from .pcg import PCG, Vector
from .sketch.kernel import (
    DEFAULT_MEMORY,
    affordable_rank,
    lower_kernel,
    shifted_cholesky,
)
from .sketch.plan import make_plan
from .sketch.sketch import draw

_MAX_FILL = 0.9


class _Normal(AbstractSymmetricOperator):
    """DAᵀAD for a diagonal D, on flat vectors."""

    tall: lx.AbstractLinearOperator
    scale: Vector

    def _mv(self, vector: Vector) -> Vector:
        return self.scale * flat_mv(self.tall.T @ self.tall)(self.scale * vector)

    def in_structure(self) -> Structure:
        return structure_of(self.scale)


class _Preconditioner(AbstractSymmetricOperator):
    """A multiple of (DYᵀYD + shift·I)⁻¹."""

    rows: Float[Array, "k n"]
    scale: Vector
    lower: Float[Array, "k k"]

    def _mv(self, vector: Vector) -> Vector:
        weights = jsl.cho_solve((self.lower, True), self.rows @ (self.scale * vector))
        return vector - self.scale * (weights @ self.rows)

    def in_structure(self) -> Structure:
        return structure_of(self.scale)


class _State(eqx.Module):
    normal: _Normal
    preconditioner: _Preconditioner
    wide: bool = eqx.field(static=True)  # Whether the system is with Aᵀ, not A.


class SketchedPCG(lx.AbstractLinearSolver[_State]):
    """Least squares by PCG on the normal equations, preconditioned by a row sketch.

    Pass it as `linear_solver` to `optimistix.LevenbergMarquardt`. The damping rows
    of that solver's system [J; √λ·I] are recognised, and kept out of the sketch.
    Any other real operator of full rank works too.

    **Arguments:**

    - `solver`: the `PCG` for the normal equations, whose statistics are returned.
    - `max_rank`, `memory`, `key`: as in `SketchPolicy` and `HFNGD`.
    """

    solver: PCG = eqx.field(default_factory=PCG)
    max_rank: int = 1024
    memory: int = DEFAULT_MEMORY
    key: PRNGKeyArray | None = None

    def __check_init__(self) -> None:
        if not isinstance(self.solver, PCG):
            raise TypeError("`solver` is no PCG. Pass one, as `PCG(rtol=1e-8)`.")
        check_count(self.max_rank, "max_rank")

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
        rank = affordable_rank(plan, self.max_rank, dtype, self.memory)
        sketch = draw(plan, tall.in_structure(), rank, sketch_key)
        # D makes the damping one. A floor in proportion to each column keeps the
        # factorisation sound, whatever the units of the unknowns.
        floor = (jnp.finfo(dtype).eps * tall.in_size()) ** 0.5
        scale = reciprocal(jnp.hypot(root_damping, floor * column_norms(sketch.factor)))
        scale = jnp.where(scale > 0, scale, jnp.max(scale))
        kernel = lower_kernel(sketch.factor, scale)

        def crowded(carry: tuple) -> Array:
            shift, _, fill = carry
            return ~(fill <= _MAX_FILL) & (shift < jnp.trace(kernel) + 1)

        def raise_shift(carry: tuple) -> tuple:
            shift = 8 * carry[0]
            return shift, *shifted_cholesky(kernel, shift, sketch.signs)

        start = jnp.asarray(1 / 8, dtype), kernel, jnp.ones((), dtype)
        _, lower, _ = jax.lax.while_loop(crowded, raise_shift, start)
        return _State(
            _Normal(tall, scale), _Preconditioner(sketch.factor, scale, lower), wide
        )

    def compute(
        self, state: _State, vector: PyTree[Array], options: dict[str, Any]
    ) -> tuple[PyTree[Array], lx.RESULTS, dict[str, Any]]:
        tall, scale = state.normal.tall, state.normal.scale
        rhs = ravel(vector if state.wide else tall.T.mv(vector))
        z, result, stats = self.solver.compute(
            self.solver.init(state.normal, {}),
            scale * rhs,
            {"preconditioner": state.preconditioner},
        )
        x = unravel(tall.in_structure(), scale * z)
        return tall.mv(x) if state.wide else x, result, stats

    def transpose(
        self, state: _State, options: dict[str, Any]
    ) -> tuple[_State, dict[str, Any]]:
        return _State(state.normal, state.preconditioner, not state.wide), options

    def conj(
        self, state: _State, options: dict[str, Any]
    ) -> tuple[_State, dict[str, Any]]:
        return state, options

    def assume_full_rank(self) -> bool:
        return True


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
