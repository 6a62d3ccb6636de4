"""The policy for small problems: form the Jacobian and solve directly."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ...._checks import check_fits
from ...._trees import column_norms, norm, reciprocal
from ..budget import check_step_fits
from ..model import Model, Residuals, Scalar, Shape, Unknowns
from ..parts import (
    SKETCH,
    AbstractCurvature,
    AbstractPreconditionerPolicy,
    Count,
    Factor,
    Prepare,
    Solve,
)

_PASSES_AT_ONCE = 64
# Up to here a custom reverse rule is run once a residual. It then need not be
# transposable, which an ODE solver's is not.
_MAX_REVERSE_PASSES = 4096


def dense_entries(shape: Shape) -> int:
    """The numbers held: J, the damped J and its orthogonal factor."""
    return 3 * (shape.residuals + shape.unknowns) * shape.unknowns


class DensePolicy(AbstractPreconditionerPolicy):
    """Form J by n forward passes, and solve by QR at 4(m + n)n² operations."""

    def init(self, shape: Shape) -> None:
        check_fits(
            "The dense Jacobian",
            dense_entries(shape),
            shape.dtype,
            "Use `SketchPolicy`, or raise `HFNGD(memory=...)`.",
            shape.memory,
        )

    def build(
        self, model: Model, state: None, prepare: Prepare, key: PRNGKeyArray
    ) -> tuple[AbstractCurvature, None]:
        n, m, dtype, _ = model.shape
        check_step_fits(model, dense_entries(model.shape), "A step with the dense J")
        by_rows = model.linear.reverse_only and m <= _MAX_REVERSE_PASSES
        product, count = (model.pull, m) if by_rows else (model.push, n)
        stacked = jax.lax.map(
            lambda i: product(jax.nn.one_hot(i, count, dtype=dtype)),
            jnp.arange(count),
            batch_size=min(count, _PASSES_AT_ONCE),
        )
        return _Dense(model, stacked if by_rows else stacked.T, prepare), None


class _Dense(AbstractCurvature):
    def __init__(self, model: Model, jacobian: Float[Array, "m n"], prepare: Prepare):
        super().__init__(model, column_norms(jacobian), prepare)
        self.jacobian = jacobian * self.scale[None]
        self.floor = 100 * model.eps**2  # QR does not square the condition number.
        self.rank = jnp.int32(min(jacobian.shape))
        self.kind = SKETCH.dense

    def factor(self, damping: Scalar) -> Factor:
        m, n = self.jacobian.shape
        shift = jnp.maximum(damping, self.floor)
        rows = jnp.sqrt(shift) * jnp.eye(n, dtype=shift.dtype)
        q, r = jnp.linalg.qr(jnp.concatenate([self.jacobian, rows]))
        return super().factor(damping)._replace(shift=shift, data=(q[:m], r))

    def precondition(self, factor: Factor, v: Unknowns) -> Unknowns:
        return jsl.cho_solve((factor.data[1], False), v)

    def solve(
        self,
        factor: Factor,
        b: Residuals,
        rtol: ArrayLike = 0.0,
        max_steps: int = 0,
        euclidean: bool = False,
    ) -> Solve:
        q, r = factor.data
        size = norm(b)
        b = b * reciprocal(size)
        projected = b @ q
        x = -jsl.solve_triangular(r, projected)
        gain = projected @ projected + factor.shift * (x @ x)
        return Solve(size * x, b @ self.jacobian, gain, jnp.int32(0), jnp.array(True))

    def estimate(
        self, factor: Factor, b: Residuals, minus: Unknowns | None = None
    ) -> tuple[Unknowns, Count]:
        if minus is not None:
            b = b - self.jacobian @ minus
        return super().estimate(factor, b)
