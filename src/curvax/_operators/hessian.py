"""The Hessian of a scalar function."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, ArrayLike, Float, PyTree

from .._checks import checked_damping, error_if, real_arrays
from .._trees import Structure, dtype_of, ravel
from .base import AbstractDampedOperator, plus_damping
from .jacobian import linearise


@eqx.filter_jit
def _linearise_gradient(
    fn: Callable, y: PyTree[Array], args: Any
) -> tuple[Float[Array, ""], PyTree[Array], lx.AbstractLinearOperator]:
    def scalar(y: PyTree[Array]) -> Float[Array, ""]:
        value = fn(y, args)
        if not eqx.is_array_like(value) or jnp.ndim(value):
            raise ValueError(
                f"A Hessian needs one number, and the function gave "
                f"{eqx.tree_pformat(value)}. Return the sum or the mean of its terms."
            )
        return real_arrays(value, "fn(y, args)")

    linear = linearise(lambda y: jax.value_and_grad(scalar)(y)[::-1], y)
    return linear.aux, linear.value, linear.jacobian()


class HessianLinearOperator(AbstractDampedOperator):
    """∇²f + damping·I, for the scalar f = `fn(y, args)`. It is tagged symmetric.

    The gradient is linearised once, here. A product then costs about two gradients,
    and so does the memory.

    **Arguments:**

    - `fn`: a function that JAX can differentiate twice. `y` is any pytree of arrays.
    - `y`, `args`: where to take the Hessian.
    - `damping`: a number ≥ 0.

    **Attributes:** `value` is f, and `gradient` is its gradient.
    """

    value: Float[Array, ""]
    gradient: PyTree[Array]
    damping: Float[Array, ""]
    _hessian: lx.AbstractLinearOperator

    def __init__(
        self,
        fn: Callable,
        y: PyTree[ArrayLike],
        args: Any = None,
        damping: ArrayLike = 0.0,
    ):
        y = real_arrays(y, "y")
        self.damping = checked_damping(damping, dtype_of(y))
        found = _linearise_gradient(fn, y, args)
        self.value, self.gradient, self._hessian = error_if(
            found,
            ~jnp.all(jnp.isfinite(ravel(found[:2]))),
            "The function or its gradient is not finite at `y`. Look for NaN or inf in "
            "the data and in `y`.",
        )

    @eqx.filter_jit
    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        return plus_damping(self._hessian.mv(vector), self.damping, vector)

    def in_structure(self) -> Structure:
        return self._hessian.in_structure()

    def _is_positive_semidefinite(self) -> bool:
        return False
