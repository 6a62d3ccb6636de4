"""Functions of a symmetric operator."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, Int, PyTree

from .._checks import check_count, check_tolerances, error_if
from .._devices import default_memory
from .._operators.base import AbstractSymmetricOperator, conformed
from .._operators.functions import (
    Elementwise,
    checked_elementwise,
    divided_differences,
    parameter_tangent,
)
from .._operators.products import footprint
from .._trees import (
    Structure,
    detached,
    dtype_of,
    flat_mv,
    norm,
    precision,
    ravel,
    unravel,
)
from .._workarounds import dot
from .eigen.base import checked_symmetric
from .eigen.derivative import product_tangent
from .eigen.recurrence import single_run
from .eigen.two_pass import Action, Vector, act
from .symmetry import allowed_asymmetry

# The bytes of Lanczos vectors that are kept even for the cheapest operator, and the
# vectors that are, by which an asymmetry shows.
_KEPT_BYTES, _LEAST_KEPT = 2**23, 3
# A derivative in A costs the square of the steps, so it is refused past this many.
_MOST_DERIVATIVE_STEPS = 512

_CODES = lx.RESULTS
_FAILURES = {
    "f is not finite on the operator's spectrum, or a product is not. For a function "
    "such as log, add a damping to the operator.": _CODES.nonfinite_input,
    "The operator is tagged symmetric, but its products show that it is not.": (
        _CODES.breakdown
    ),
    "f is so steep on the operator's spectrum that rounding decides f(A)v. Add a "
    "damping to the operator, or use float64.": _CODES.singular,
    "f(A)v has not met its tolerance. Raise `max_steps` or `rtol`, or add a damping to "
    "the operator.": _CODES.max_steps_reached,
}


class MatrixFunctionSolution(eqx.Module):
    """What `MatrixFunctionLinearOperator.estimate` returns.

    **Attributes:**

    - `value`: f(A)v.
    - `error`: an estimate of the norm of its error, which is most often too high.
    - `num_products`: how many vectors A was applied to.
    - `result`: a `lineax.RESULTS`. It is `successful`, `max_steps_reached`, `singular`
        (f is so steep that rounding decides), `breakdown` (A is not symmetric) or
        `nonfinite_input` (f is not finite on the spectrum).
    """

    value: PyTree[Array]
    error: Float[Array, ""]
    num_products: Int[Array, ""]
    result: lx.RESULTS


class _Settings(NamedTuple):
    rtol: float
    max_steps: int
    throw: bool = True


class MatrixFunctionLinearOperator(AbstractSymmetricOperator):
    """f(A) for a symmetric A, by the Lanczos method. It is tagged symmetric.

    A product runs until more steps change it by far less than `rtol` of its norm,
    and raises an error if it cannot. It keeps Lanczos vectors in no more memory than A
    holds, and past those it runs twice, so a cheap A needs O(n) numbers.

    Products can be differentiated once, in either mode: in the vector, in the arrays
    that `f` closes over, and in A. The last takes one more product with a function of
    A for each step, and is refused past 512 steps.

    **Arguments:**

    - `operator`: A, a real lineax operator that is tagged symmetric.
    - `f`: a function that acts on each entry of an array of eigenvalues. If A is tagged
        positive semidefinite, it sees none below zero.
    - `rtol`: the tolerance. The default is √eps: 1.5e-8 in float64.
    - `max_steps`: the cap on the steps of one product.
    """

    operator: lx.AbstractLinearOperator
    f: Elementwise
    rtol: float = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)

    def __init__(
        self,
        operator: lx.AbstractLinearOperator,
        f: Callable[[Array], Array],
        *,
        rtol: float | None = None,
        max_steps: int = 2048,
    ):
        self.operator = checked_symmetric(operator)
        structure = operator.in_structure()
        self.f = checked_elementwise(f, dtype_of(structure))
        self.rtol = precision(structure) ** 0.5 if rtol is None else float(rtol)
        check_tolerances(rtol=self.rtol)
        check_count(max_steps, "max_steps")
        self.max_steps = int(max_steps)

    def estimate(self, vector: PyTree[Array]) -> MatrixFunctionSolution:
        """f(A)·`vector` with its error. A failure is returned, and not raised."""
        return self._solution(conformed(vector, self.in_structure()), throw=False)

    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        return self._solution(vector, throw=True).value

    @eqx.filter_jit
    def _solution(self, vector: PyTree[Array], throw: bool) -> MatrixFunctionSolution:
        v, settings = ravel(vector), _Settings(self.rtol, self.max_steps, throw)
        positive = lx.is_positive_semidefinite(self.operator)
        f = eqx.Partial(_above_zero, self.f) if positive else self.f
        value, (error, _, *rest) = _linear(self.operator, f, v, settings)
        value += _follows(self.operator, f, v, settings=settings)
        return MatrixFunctionSolution(unravel(self.in_structure(), value), error, *rest)

    def in_structure(self) -> Structure:
        return self.operator.in_structure()

    def _is_positive_semidefinite(self) -> bool:
        return False


def _above_zero(f: Elementwise, values: Array) -> Array:
    """f, with what rounding has left below zero raised to it, and the slope intact."""
    eps, fixed = jnp.finfo(values.dtype).eps, jax.lax.stop_gradient(values)
    rounded = fixed > -1000 * eps * jnp.max(jnp.abs(fixed))
    return f(values - jnp.where(rounded, jnp.minimum(fixed, 0), 0))


def _kept(operator: lx.AbstractLinearOperator, most: int) -> int:
    n, itemsize = operator.in_size(), dtype_of(operator.in_structure()).itemsize
    affordable = max(sum(footprint(operator)), _KEPT_BYTES) // (n * itemsize)
    return min(max(affordable, _LEAST_KEPT), most, n)


def _result(action: Action, eps: float) -> lx.RESULTS:
    result = _CODES.where(action.converged, _CODES.successful, _CODES.max_steps_reached)
    blurred = action.rounding > eps**0.25 * norm(action.value)
    result = _CODES.where(blurred, _CODES.singular, result)
    finite = jnp.all(jnp.isfinite(action.value))
    result = _CODES.where(finite, result, _CODES.nonfinite_input)
    skew = action.asymmetry > allowed_asymmetry(jnp.ones_like(action.asymmetry), eps)
    return _CODES.where(skew, _CODES.breakdown, result)


def _linear(
    operator: lx.AbstractLinearOperator, f: Elementwise, v: Vector, settings: _Settings
) -> tuple[Vector, tuple]:
    """f(A)v as a linear map of v alone; and its error, steps, products and result."""
    eps, kept = precision(operator.in_structure()), _kept(operator, settings.max_steps)
    most = kept if kept == operator.in_size() else settings.max_steps
    arrays, rest = eqx.partition(detached((operator, f)), eqx.is_array)

    # In a batch, every step would copy each basis, and T's `eigh` run at every size.
    @jax.custom_batching.sequential_vmap
    def run(arrays: PyTree, v: Vector) -> Action:
        operator, f = eqx.combine(arrays, rest)
        return act(flat_mv(operator), f, v, settings.rtol, eps, kept, most)

    def solve(_: object, v: Vector) -> tuple[Vector, tuple]:
        action = run(arrays, v)
        value, result = action.value, _result(action, eps)
        for message, code in _FAILURES.items() if settings.throw else ():
            value = error_if(value, result == code, message)
        error = action.truncation + action.rounding
        return value, (error, action.steps, action.products, result)

    # This is JAX's way to say that a loop is a linear map, and its own transpose.
    return jax.lax.custom_linear_solve(
        lambda x: x, v, solve, symmetric=True, has_aux=True
    )


@eqx.filter_custom_jvp
def _follows(
    operator: lx.AbstractLinearOperator,
    f: Elementwise,
    v: Vector,
    *,
    settings: _Settings,
) -> Vector:
    """Zero, with the derivative of f(A)v in A and in f.

    With v = Σ yⱼ over the Ritz pairs (θⱼ, yⱼ), that in A is Σ f[A, θⱼ]·dA·yⱼ.
    """
    return jnp.zeros_like(v)


@_follows.def_jvp
def _(primals: tuple, tangents: tuple, *, settings: _Settings) -> tuple[Vector, Vector]:
    zero = jnp.zeros_like(primals[2])
    if not jax.tree.leaves(tangents[:2]):
        return zero, zero
    arrays, rest = eqx.partition(primals, eqx.is_inexact_array)
    operator, f, v = eqx.combine(_no_second_derivative(arrays), rest)
    eps, n = precision(operator.in_structure()), len(v)
    fitting = default_memory(operator) // (4 * v.dtype.itemsize * n)
    most = min(n, settings.max_steps, _MOST_DERIVATIVE_STEPS, max(fitting, 1))
    # Divided differences lose a third of the digits.
    inner = _Settings(max(settings.rtol, eps**0.5), settings.max_steps)
    # The derivatives of f may need more steps than f does.
    slopes = [eqx.Partial(_slope, f)] if jax.tree.leaves(tangents[0]) else []
    if jax.tree.leaves(tangents[1]):
        ones = jax.tree.map(jnp.ones_like, tangents[1])
        slopes.append(eqx.Partial(parameter_tangent, f, ones))
    steps = jnp.stack([_linear(operator, g, v, inner)[1][1] for g in slopes]).max()
    v = error_if(
        v,
        jnp.minimum(steps, n) > most,
        f"This f(A)v takes more than {most} steps, which is too many to differentiate "
        "in A or in f. Raise `rtol`, or add a damping to the operator.",
    )
    steps = jnp.maximum(steps, 1)
    nodes, rows = single_run(flat_mv(operator), v, most, steps, jax.random.key(0))
    nodes = jnp.where(jnp.arange(most, dtype=steps.dtype) < steps, nodes, nodes[0])
    parts, change = dot(rows, v)[:, None] * rows, zero
    if jax.tree.leaves(tangents[1]):
        change += dot(parameter_tangent(f, tangents[1], nodes), parts)
    if jax.tree.leaves(tangents[0]):

        @jax.checkpoint
        def add(total: Vector, pair: tuple[Array, Vector]) -> tuple[Vector, None]:
            g = eqx.Partial(divided_differences, f, node=pair[0])
            pushed = product_tangent(operator, tangents[0], pair[1])
            return total + _linear(operator, g, pushed, inner)[0], None

        change, _ = jax.lax.scan(add, change, (nodes, parts))
    return zero, change


def _slope(f: Elementwise, x: Array) -> Array:
    return jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


@eqx.filter_custom_jvp
def _no_second_derivative[Tree](tree: Tree) -> Tree:
    return tree


@_no_second_derivative.def_jvp
def _(primals: tuple, tangents: tuple) -> tuple:
    raise NotImplementedError("f(A)v can be differentiated in A, or in f, only once.")
