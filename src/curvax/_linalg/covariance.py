"""The covariance of a least-squares fit, and its standard errors."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from .._bounds import box_of, checked_order
from .._checks import check_count, error_if, finite_residual
from .._complex import join, split
from .._devices import default_memory
from .._operators.base import AbstractSymmetricOperator, map_in_chunks
from .._operators.jacobian import flat_products, linearise, rough_columns
from .._operators.losses import AbstractRobustLoss, check_loss
from .._trees import (
    Structure,
    column_norms,
    detached,
    precision,
    ravel,
    reciprocal,
    root,
    structure_of,
    unravel,
)
from .._workarounds import dot
from .noise import flat_weights, metric_and_deviation
from .pcg import PCG
from .qr import damped_pseudoinverse, dense_entries, rank_revealing_qr

Scalar = Float[Array, ""]
Unknowns = Float[Array, " n"]
Residuals = Float[Array, " m"]

# Up to this (m + n)n², QR takes seconds.
_MAX_DENSE_WORK = 2 * 10**11
# Rounding moves a null vector's entries by this many eps, times their sensitivity.
_ROUNDING = 32
_COLUMN_PROBES, _NULL_PROBES = 16, 4


class _Information(eqx.Module):
    """G = AᵀA, for A = diag(`root`)·J·diag(`scale`), whose columns are of like norm."""

    jacobian: lx.AbstractLinearOperator
    root: Residuals
    scale: Unknowns

    def push(self, v: Unknowns) -> Residuals:
        return self.root * flat_products(self.jacobian)[0](self.scale * v)

    def pull(self, w: Residuals) -> Unknowns:
        return self.scale * flat_products(self.jacobian)[1](self.root * w)

    def __call__(self, v: Unknowns) -> Unknowns:
        return self.pull(self.push(v))


class _Inverse(eqx.Module):
    """G⁺ on the range of G: as PPᵀ for a `factor` P, or else by conjugate gradients."""

    information: _Information
    factor: Float[Array, "n k"] | None

    def __call__(self, v: Unknowns) -> Unknowns:
        fixed = detached(self)

        def solve(_: object, v: Unknowns) -> Unknowns:
            if fixed.factor is not None:
                return dot(fixed.factor, dot(v, fixed.factor))
            tag = lx.positive_semidefinite_tag
            operator = lx.FunctionLinearOperator(
                fixed.information, structure_of(v), tag
            )
            solver = PCG(rtol=precision(v) ** (2 / 3))
            found = lx.linear_solve(operator, v, solver, throw=False)
            return error_if(
                found.value,
                found.result != lx.RESULTS.successful,
                "JᵀJ is too ill-conditioned to invert without its matrix. Fix or "
                "regularise the unknowns that the data hardly determine.",
            )

        return jax.lax.custom_linear_solve(self.information, v, solve, symmetric=True)


class _Covariance(AbstractSymmetricOperator):
    inverse: _Inverse
    deviation: Scalar  # s, which is infinite if no degree of freedom is left.
    undetermined: Bool[Array, " n"]
    structure: tuple = eqx.field(static=True)

    def _units(self) -> tuple[Unknowns, Bool[Array, " n"]]:
        """s times the scale of the unknowns, and those whose variance is infinite."""
        scale = self.inverse.information.scale
        unbounded = self.undetermined | (jnp.isinf(self.deviation) & (scale > 0))
        deviation = jnp.where(jnp.isinf(self.deviation), 0, self.deviation)
        return jnp.where(unbounded, 0, deviation * scale), unbounded

    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        v, (units, unbounded) = ravel(vector), self._units()
        x = units * self.inverse(units * v)
        x = jnp.where(unbounded & jnp.any(unbounded & (v != 0)), jnp.inf, x)
        return unravel(self.in_structure(), x)

    def in_structure(self) -> Structure:
        return jax.tree.unflatten(*self.structure)

    def errors(self, probes: int, key: PRNGKeyArray) -> Unknowns:
        """The roots of the diagonal. No square of the units can underflow here."""
        (units, unbounded), information = self._units(), self.inverse.information

        def entry(index: Array) -> Scalar:
            unit = jax.nn.one_hot(index, len(units), dtype=units.dtype)
            used = ~unbounded & (information.scale > 0)
            return self.inverse(jnp.where(used, unit, 0))[index]

        def add(total: Unknowns, key: PRNGKeyArray) -> tuple[Unknowns, None]:
            """The square of the fit's response to random signs in the data."""
            signs = jax.random.rademacher(key, information.root.shape, total.dtype)
            return total + self.inverse(information.pull(signs)) ** 2 / probes, None

        if self.inverse.factor is not None or len(units) <= probes:
            diagonal = map_in_chunks(entry, len(units))
        else:
            keys = jax.random.split(key, probes)
            diagonal, _ = jax.lax.scan(add, jnp.zeros_like(units), keys)
        return jnp.where(unbounded, jnp.inf, units * root(diagonal))


@eqx.filter_jit
def covariance(
    fn: Callable,
    y: PyTree[ArrayLike],
    args: Any = None,
    options: dict[str, Any] | None = None,
    *,
    has_aux: bool = False,
    weights: PyTree[ArrayLike] | None = None,
    loss: AbstractRobustLoss | None = None,
    noise: ArrayLike | None = None,
    memory: int | None = None,
) -> _Covariance:
    """s²(JᵀJ)⁻¹ at a fitted `y`, as a lineax operator, with s² = ‖r‖²/(m − n).

    Where the data do not determine some unknowns, the entries among those are
    infinite. So are all entries if m ≤ n and the noise is not known.

    J is formed and factored by QR while (m + n)n² ≤ 2e11 and 4mn numbers fit in
    `memory`. Otherwise the operator holds O(m + n) numbers, and a product is a solve
    by conjugate gradients. A complex unknown counts as its real and imaginary parts.

    **Arguments:**

    - `fn`, `y`, `args`, `options`, `has_aux`: those of the fit, with its solution for
        `y`. An unknown with equal bounds has no variance, and does not count in n.
        Other bounds are ignored, so that an unknown which rests on one keeps its error.
    - `weights`: the factors of the squared residuals in the loss, such as 1/σ², as a
        number or a pytree like the residual. Leave them out if `fn` applies them. A
        residual of weight zero may be NaN, and does not count in m.
    - `loss`: the robust loss of the fit. With ψ for its derivative, the result is
        Huber's estimate from the mean of ψ², and from JᵀWJ for W = max(ψ′, 0).
    - `noise`: the standard deviation of a weighted residual, if it is known. With
        `noise=1`, this is SciPy's `absolute_sigma=True`.
    - `memory`: in bytes. The default is that of `HFNGD`.
    """
    check_loss(loss)
    y = split(y, "y")
    if memory is not None:
        check_count(memory, "memory")
    box = box_of(options, y)
    flat = ravel(y := checked_order(box, y, "y"))

    def residual(y: PyTree[Array]) -> PyTree:
        return fn(join(y), args)[0] if has_aux else fn(join(y), args)

    free = jnp.ones(len(flat), bool) if box is None else box.lower != box.upper
    outputs = eqx.filter_eval_shape(residual, y)
    factors = flat_weights(weights, outputs).astype(flat.dtype)

    def weighted(y: PyTree[Array]) -> tuple[Residuals, None]:
        r = ravel(split(residual(y), "fn(y, args)")).astype(flat.dtype)
        return root(factors) * jnp.where(factors > 0, r, 0), None

    linear = linearise(weighted, y)
    r, jacobian = finite_residual((linear.value, linear.jacobian()), linear.value)
    metric, deviation = metric_and_deviation(r, factors > 0, jnp.sum(free), loss, noise)
    information = _Information(jacobian, root(metric), free.astype(flat.dtype))

    m, n = len(r), len(flat)
    spare = (memory or default_memory((y, args))) // flat.dtype.itemsize
    small = (m + n) * n**2 <= _MAX_DENSE_WORK and dense_entries(m, n) <= spare
    analyse = _by_qr if small else _by_probes
    eps = precision((y, eqx.filter_eval_shape(split, outputs, "fn(y, args)")))
    scale, factor, lost = analyse(detached(information), eps)
    inverse = _Inverse(eqx.tree_at(lambda x: x.scale, information, scale), factor)
    leaves, treedef = jax.tree.flatten(structure_of(y))
    return _Covariance(inverse, deviation, lost & free, (treedef, tuple(leaves)))


@eqx.filter_jit
def standard_errors(
    fn: Callable,
    y: PyTree[ArrayLike],
    args: Any = None,
    options: dict[str, Any] | None = None,
    *,
    probes: int = 256,
    key: PRNGKeyArray | None = None,
    **kwargs: Any,
) -> PyTree[Array]:
    """The roots of the diagonal of `covariance`, as a pytree like `y`.

    It takes the arguments of `covariance`. An unknown that the data do not determine
    gets an infinite error, and a fixed one gets zero. The error of a complex unknown
    holds those of its real and imaginary parts.

    If J is too large to form and there are more unknowns than `probes`, the errors are
    sampled with that many solves, from `key`. Each then has a relative standard
    deviation of at most 1/√(2·`probes`), which is 4.4% by default.
    """
    check_count(probes, "probes")
    operator = covariance(fn, y, args, options, **kwargs)
    errors = operator.errors(probes, jax.random.key(0) if key is None else key)
    return join(unravel(operator.in_structure(), errors))


def _by_qr(
    information: _Information, eps: float
) -> tuple[Unknowns, Float[Array, "n k"], Bool[Array, " n"]]:
    """The scale of the columns, R⁺ for A = QR, and the unknowns in A's null space."""
    identity = jnp.eye(len(information.scale), dtype=information.scale.dtype)
    columns = map_in_chunks(lambda i: information.push(identity[i]), len(identity))
    scale = reciprocal(column_norms(columns.T))
    _, core, _ = rank_revealing_qr(scale[:, None] * columns, eps)
    # The rows of R are independent or zero, so the damping has only the zeros to mend.
    factor = damped_pseudoinverse(core.T, jnp.asarray(eps**4, core.dtype)).T
    lost = jnp.linalg.norm(identity - dot(factor, core), axis=1)
    sensitivity = len(identity) ** 0.5 * (1 + jnp.linalg.norm(factor, axis=1))
    rounding = _ROUNDING * eps * sensitivity
    return scale, factor, ~((lost <= rounding) & (rounding < 0.1))


def _by_probes(
    information: _Information, eps: float
) -> tuple[Unknowns, None, Bool[Array, " n"]]:
    """The same with no factor. A null space shows as z − G⁺Gz, for a random z."""
    column_key, null_key = jax.random.split(jax.random.key(0))
    like = information.root
    scale = reciprocal(
        rough_columns(information.pull, like, _COLUMN_PROBES, column_key)
    )
    information = eqx.tree_at(lambda x: x.scale, information, scale)
    probes = jax.random.normal(null_key, (_NULL_PROBES, len(scale)), scale.dtype)
    lost = jax.lax.map(
        lambda z: z - _Inverse(information, None)(information(z)), probes
    )
    # A null vector that is spread over all unknowns has entries near 1/√n.
    least = min(eps**0.25, 0.05 / len(scale) ** 0.5)
    return scale, None, ~jnp.all(jnp.abs(lost) <= least, axis=0)
