"""The Gauss-Newton matrix of a residual function."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import lineax as lx
from jaxtyping import Array, ArrayLike, Float, PyTree

from .._checks import check_shapes, checked_damping, finite_residual, real_arrays
from .._trees import Structure, dtype_of, structure_of
from .base import AbstractSymmetricOperator
from .jacobian import linearise


# Under `filter_jit` a second operator for the same `fn` shares the first one's jaxpr,
# so the functions that it is passed to do not compile again.
@eqx.filter_jit
def _linearise(
    fn: Callable, y: PyTree[Array], args: Any
) -> tuple[PyTree[Array], lx.AbstractLinearOperator]:
    linear = linearise(lambda y: (real_arrays(fn(y, args), "fn(y, args)"), None), y)
    return linear.value, linear.jacobian()


class GaussNewtonLinearOperator(AbstractSymmetricOperator):
    """JᵀWJ + damping·I, where J is the Jacobian of `fn(y, args)` in `y`.

    `fn` is linearised once, here. A product then costs one forward and one reverse
    pass through the linear map, and the memory is that of one gradient.

    **Arguments:**

    - `fn`: the residual function. `y` and the residual are any pytrees of arrays.
    - `y`, `args`: where to linearise.
    - `damping`: a number ≥ 0.
    - `metric`: W, a positive semidefinite lineax operator on the residuals. The
        default is the identity.

    **Attributes:** `jacobian` is J as an operator, and `residual` is `fn(y, args)`.
    """

    jacobian: lx.AbstractLinearOperator
    residual: PyTree[Array]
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
    ):
        y = real_arrays(y, "y")
        self.damping = checked_damping(damping, dtype_of(y))
        self.residual, jacobian = _linearise(fn, y, args)
        self.jacobian = finite_residual(jacobian, self.residual)
        if metric is not None:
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

    @eqx.filter_jit  # Or else every call outside jit would transpose J again.
    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        image = self.jacobian.mv(vector)
        if self.metric is not None:
            weighted = self.metric.mv(image)
            image = jax.tree.map(lambda w, x: w.astype(x.dtype), weighted, image)
        return jax.tree.map(
            lambda g, v: g + self.damping.astype(v.dtype) * v,
            self.jacobian.T.mv(image),
            vector,
        )

    def in_structure(self) -> Structure:
        return self.jacobian.in_structure()
