"""The Gauss-Newton matrix of a residual function."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import lineax as lx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from .._checks import (
    check_count,
    check_real_operator,
    check_shapes,
    checked_damping,
    finite_residual,
    real_arrays,
)
from .._rows.plan import Plan
from .._trees import (
    Structure,
    detached,
    dtype_of,
    flat_mv,
    ravel,
    structure_of,
    unravel,
)
from .base import AbstractDampedOperator, conformed, plus_damping
from .cgls import LeastSquaresStep, cgls
from .jacobian import ScaledJacobian, flat_products, linearise, transposed_mv
from .metric import blocks_of, metric_of
from .products import Block, Rows
from .row_blocks import diagonal_by_rows, gain_of_rows, products_by_rows, rows_may_pay
from .sketch import RowSketch, plan_of, weighted_sketch


# Under `filter_jit` a second operator for the same `fn` shares the first one's jaxpr,
# so the functions that it is passed to do not compile again.
@eqx.filter_jit
def _linearise(
    fn: Callable, y: PyTree[Array], args: Any
) -> tuple[PyTree[Array], lx.AbstractLinearOperator]:
    linear = linearise(lambda y: (real_arrays(fn(y, args), "fn(y, args)"), None), y)
    return linear.value, linear.jacobian()


class GaussNewtonLinearOperator(AbstractDampedOperator):
    """JᵀWJ + damping·I, where J is the Jacobian of `fn(y, args)` in `y`.

    `fn` is linearised once, here. A product then costs one forward and one reverse
    pass through the linear map, and the memory is that of one gradient. If JAX can
    differentiate `fn` in one mode only, as with a `while_loop` or an adaptive ODE
    solver, that mode forms the m × n matrix J, here.

    **Arguments:**

    - `fn`: the residual function. `y` and the residual are any pytrees of arrays.
    - `y`, `args`: where to linearise.
    - `damping`: a number ≥ 0.
    - `metric`: W, a positive semidefinite lineax operator on the residuals. The
        default is the identity.
    - `loss`: in place of a metric, a convex scalar function of `fn`'s output, whose
        Hessian there is W. That gives the generalised Gauss-Newton matrix, which for
        cross-entropy is the Fisher matrix. A loss that is not convex there is refused.

    **Attributes:** `jacobian` is J as an operator, and `residual` is `fn(y, args)`.
    """

    jacobian: lx.AbstractLinearOperator
    residual: PyTree[Array] | None
    damping: Float[Array, ""]
    metric: lx.AbstractLinearOperator | None

    def __init__(
        self,
        fn: Callable,
        y: PyTree[ArrayLike],
        args: Any = None,
        damping: ArrayLike = 0.0,
        *,
        metric: lx.AbstractLinearOperator | None = None,
        loss: Callable[[PyTree[Array]], Float[Array, ""]] | None = None,
    ):
        y = real_arrays(y, "y")
        self.damping = checked_damping(damping, dtype_of(y))
        residual, jacobian = _linearise(fn, y, args)
        # J may hold no array that could carry the check.
        self.residual, self.jacobian = finite_residual((residual, jacobian), residual)
        if loss is not None:
            if metric is not None:
                raise ValueError("`loss` takes the place of `metric`. Pass one.")
            metric = metric_of(loss, self.residual)
        elif metric is not None:
            if not (
                isinstance(metric, lx.AbstractLinearOperator)
                and lx.is_positive_semidefinite(metric)
            ):
                raise ValueError(
                    "`metric` is not a positive semidefinite lineax operator. For "
                    "weights, pass `lineax.TaggedLinearOperator(lineax.Diagonal"
                    "LinearOperator(weights), lineax.positive_semidefinite_tag)`."
                )
            residuals = structure_of(self.residual)
            check_shapes(metric.in_structure(), residuals, "the metric's input")
        self.metric = metric

    @classmethod
    def from_jacobian(
        cls,
        jacobian: lx.AbstractLinearOperator,
        damping: ArrayLike = 0.0,
        *,
        residual: PyTree[Array] | None = None,
    ) -> Self:
        """JᵀJ + damping·I for any real lineax operator J, which is used as it is.

        `residual` is only kept as the attribute. A traced damping is not checked.
        """
        check_real_operator(jacobian, "jacobian")
        if residual is not None:
            check_shapes(residual, jacobian.out_structure(), "`residual`")
        dtype = dtype_of(jacobian.in_structure())
        damping = checked_damping(damping, dtype, at_run_time=False)
        return cls._of(
            jacobian=jacobian, residual=residual, damping=damping, metric=None
        )

    def scaled(self, scale: PyTree[ArrayLike]) -> Self:
        """The operator of J·diag(`scale`), with the same metric and damping.

        `scale` is a pytree like `y`.
        """
        check_shapes(scale, self.in_structure(), "`scale`")
        diagonal = lx.DiagonalLinearOperator(conformed(scale, self.in_structure()))
        return self._replace(jacobian=ScaledJacobian(self.jacobian, diagonal))

    def sketch(
        self, rank: int, *, key: PRNGKeyArray, memory: int | None = None
    ) -> RowSketch:
        """A CountSketch Y of `rank` rows, with E[YᵀY] = JᵀWJ. It has no damping.

        It costs what `row_sketch` does, whose arguments these are, and a square root
        of W: for diagonal blocks of w residuals, w products with W, mw² operations
        and mw numbers. A metric whose program shows no blocks is one block.
        """
        return weighted_sketch(self.jacobian, self.metric, rank, key, memory)

    def least_squares(
        self,
        b: PyTree[Array],
        preconditioner: lx.AbstractLinearOperator | None = None,
        *,
        rtol: ArrayLike = 0.1,
        max_steps: int = 30,
        euclidean: bool = False,
    ) -> LeastSquaresStep:
        """A truncated solve for the x of least ‖Jx − b‖² + damping·‖x‖², by CGLS.

        With the residual for b, −x is the Gauss-Newton step. The run ends at
        `max_steps`, or once the residual of the normal equations has fallen by `rtol`,
        in the norm of the `preconditioner` unless `euclidean`. Either way x is
        returned, and passes no derivative. `PCG` is checked, and can be differentiated.
        """
        if self.metric is not None:
            raise ValueError("`least_squares` takes no `metric`. Solve with `PCG`.")
        check_count(max_steps, "max_steps")
        check_shapes(b, self.jacobian.out_structure(), "`b`")
        fixed, b, preconditioner = detached((self, b, preconditioner))
        inverse = (lambda v: v) if preconditioner is None else flat_mv(preconditioner)
        inputs, b = self.in_structure(), ravel(b).astype(self.damping.dtype)
        found = fixed._cgls(b, inverse, rtol, max_steps, euclidean)
        trees = (unravel(inputs, x) for x in (found.value, found.gradient))
        return eqx.tree_at(lambda x: (x.value, x.gradient), found, tuple(trees))

    def _cgls(
        self,
        b: Float[Array, " m"],
        precondition: Callable[[Float[Array, " n"]], Float[Array, " n"]],
        *stopping: Any,
    ) -> LeastSquaresStep:
        push, pull = flat_products(self.jacobian)
        return cgls(
            push, pull, self.damping, precondition, b, self.in_size(), *stopping
        )

    @classmethod
    def _of(cls, **fields: Any) -> Self:
        """An operator with these fields. `__init__` would linearise."""
        operator = object.__new__(cls)
        for name, value in fields.items():
            object.__setattr__(operator, name, value)
        return operator

    def _replace(self, **fields: Any) -> Self:
        return self._of(**vars(self) | fields)

    def _plan(self) -> Plan:
        blocks = None if self.metric is None else blocks_of(self.metric)
        return plan_of(self.jacobian, blocks)

    def _block(self, count: int) -> Block | None:
        if not rows_may_pay(self.jacobian, count):
            return None
        plan = self._plan()

        def times(rows: Rows) -> Rows:
            images = products_by_rows(plan, self.in_structure(), self.metric, rows)
            return images + self.damping * rows

        gain = gain_of_rows(plan, count, sides=1 if self.metric is None else 2)
        return Block(times, gain) if gain > 1 else None

    @eqx.filter_jit
    def _diagonal(self) -> Float[Array, " n"]:
        """By the rows of J, or by n products if those are less work."""
        plan = self._plan()
        rows = plan.points * plan.largest_point
        if rows * plan.bucket_work() >= 2 * plan.unknowns * plan.pass_work():
            return super()._diagonal()
        return diagonal_by_rows(plan, self.in_structure(), self.metric) + self.damping

    @eqx.filter_jit  # Or else every call outside jit would transpose J again.
    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        image = self.jacobian.mv(vector)
        if self.metric is not None:
            weighted = self.metric.mv(image)
            image = jax.tree.map(lambda w, x: w.astype(x.dtype), weighted, image)
        return plus_damping(transposed_mv(self.jacobian, image), self.damping, vector)

    def in_structure(self) -> Structure:
        return self.jacobian.in_structure()
