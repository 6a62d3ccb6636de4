"""Estimates of a symmetric operator's spectral sums, with their errors.

They are randomised, unless the matrix itself takes no more products than the samples.
"""

import dataclasses
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from ..._checks import check_count, check_fits, checked_damping, error_if, real_arrays
from ..._operators.damped_gram import Eigenpairs
from ..._operators.functions import Elementwise, checked_elementwise
from ..._operators.woodbury import WoodburyLinearOperator
from ..._trees import detached, dtype_of, flat_mv, precision, unravel
from ..._workarounds import dot
from ..symmetry import allowed_asymmetry, if_symmetric, seems_symmetric
from ..whitening import Whitened, checked_preconditioner
from .base import EIGH_COPIES, checked_symmetric
from .dense import Spectrum, asymmetry_of, columns_of
from .quadrature import Function, Probes, Runs, lanczos_runs, mean_and_error

_KEY_ENTRIES = 4  # A probe's two keys.
# Past this size a dense eigensolve takes seconds, whatever products it saves.
_MAX_DENSE = 2048

Preconditioner = WoodburyLinearOperator | None


class Estimate(eqx.Module):
    """An estimate, which is seldom more than three times `error` from the truth.

    **Attributes:**

    - `value`: the estimate.
    - `error`: one standard error, plus the error of the quadrature if there is one.
    - `num_products`: how many vectors the operator was applied to.
    """

    value: PyTree[Array]
    error: PyTree[Array]
    num_products: int = eqx.field(static=True)


class DensityEstimate(eqx.Module):
    """An `Estimate` of the spectral density at `points`, smoothed over `width`.

    `size` is the number of eigenvalues.
    """

    value: Float[Array, " p"]
    error: Float[Array, " p"]
    points: Float[Array, " p"]
    width: Float[Array, ""]
    num_products: int = eqx.field(static=True)
    size: int = eqx.field(static=True, default=1)


def estimate_trace(
    operator: lx.AbstractLinearOperator,
    f: Callable[[Array], Array] | None = None,
    *,
    key: PRNGKeyArray,
    num_probes: int = 32,
    num_steps: int = 32,
    preconditioner: Preconditioner = None,
) -> Estimate:
    """tr A, from `num_steps` + `num_probes` products; or tr f(A).

    A Lanczos run of `num_steps` finds the part of A that dominates, whose trace is
    exact. The rest is the mean of zᵀAz over `num_probes` vectors of random signs.
    An operator of no greater size n gets the exact answer, from n products.

    `f` acts on each entry of an array of eigenvalues. Then every probe takes a run of
    `num_steps`, and `error` includes the change over the last quarter of them.

    In every estimate, a `preconditioner` near A takes the place of that first run.
    """
    operator, probes = _checked(operator, key, num_probes, num_steps, preconditioner)
    if f is not None:
        _check_room(operator, probes, _quadrature_entries(probes, 1))
        f = checked_elementwise(f, dtype_of(operator.in_structure()))
        estimate, skew = _function_trace(f, operator, probes)
        return error_if(
            if_symmetric(estimate, skew),
            ~jnp.isfinite(estimate.value),
            "`f` is not finite on the operator's spectrum, or a product is not. For a "
            "function such as log, add a damping to the operator.",
        )
    _check_room(operator, probes, 2)
    return if_symmetric(*_entries(operator, probes, summed=True))


def estimate_diagonal(
    operator: lx.AbstractLinearOperator,
    *,
    key: PRNGKeyArray,
    num_probes: int = 32,
    num_steps: int = 32,
    preconditioner: Preconditioner = None,
) -> Estimate:
    """The diagonal of A as the operator's pytree, in the way of `estimate_trace`."""
    operator, probes = _checked(operator, key, num_probes, num_steps, preconditioner)
    _check_room(operator, probes, 2 * operator.in_size())
    return if_symmetric(*_entries(operator, probes, summed=False))


def estimate_logdet(
    operator: lx.AbstractLinearOperator,
    damping: ArrayLike = 0.0,
    *,
    key: PRNGKeyArray,
    num_probes: int = 16,
    num_steps: int = 64,
    preconditioner: Preconditioner = None,
) -> Estimate:
    """log det(A + damping·I) for a positive semidefinite A, by Lanczos quadrature.

    It costs (`num_probes` + 1)·`num_steps` products. `damping` may be an array, whose
    entries share them. If more probes do not lower the error, take more steps.
    An operator of no greater size n, up to 2,048, gets the exact answer from n.

    With a `preconditioner` M near A + damping·I, log det M is exact, and the runs are
    on M^(−½)(A + damping·I)M^(−½). So a few steps do, and `damping` is one number.
    """
    operator, probes = _checked(operator, key, num_probes, num_steps, preconditioner)
    if (near := probes.near) is None:
        return _damped(_log, damping, operator, probes)
    damping = checked_damping(damping, near.rest.dtype)
    # Whitened, A is near the identity, whose trace random signs see exactly.
    identity = Eigenpairs(near.values[:0], near.rows[:0], jnp.ones_like(near.rest))
    probes = dataclasses.replace(probes, near=identity)
    rest = _damped(_log, 0.0, Whitened(operator, damping, near), probes)
    return dataclasses.replace(
        rest, value=rest.value + jax.jit(Eigenpairs.logdet)(near)
    )


def estimate_effective_dimension(
    operator: lx.AbstractLinearOperator,
    damping: ArrayLike,
    *,
    key: PRNGKeyArray,
    num_probes: int = 16,
    num_steps: int = 64,
    preconditioner: Preconditioner = None,
) -> Estimate:
    """Σ λ/(λ + damping), about the number of eigenvalues above the damping.

    The operator, the cost and `damping` are as for `estimate_logdet`.
    """
    operator, probes = _checked(operator, key, num_probes, num_steps, preconditioner)
    damping = jnp.asarray(damping, dtype_of(operator.in_structure()))
    damping = error_if(
        damping,
        jnp.any(damping == 0),
        "With no damping, rounding decides the effective dimension. Pass a `damping` "
        "> 0.",
    )
    if (near := probes.near) is not None:  # It stands for A plus its damping.
        values, rest = near.values - near.rest, jnp.zeros_like(near.rest)
        near = Eigenpairs(jnp.maximum(values, 0), near.rows, rest)
        probes = dataclasses.replace(probes, near=near)
    return _damped(_share, damping, operator, probes)


def estimate_density(
    operator: lx.AbstractLinearOperator,
    points: ArrayLike | None = None,
    width: ArrayLike | None = None,
    *,
    key: PRNGKeyArray,
    num_probes: int = 16,
    num_steps: int = 64,
    preconditioner: Preconditioner = None,
) -> DensityEstimate:
    """The density of the eigenvalues, each spread into a Gaussian; it integrates to 1.

    `width` is the Gaussians' standard deviation. The default is 1.5/`num_steps` of the
    spectrum's range, about the finest that the quadrature resolves. The default
    `points` cover the spectrum. The cost is as for `estimate_logdet`.
    """
    operator, probes = _checked(operator, key, num_probes, num_steps, preconditioner)
    dtype = dtype_of(operator.in_structure())
    grid = spread = None
    if points is not None:
        grid = real_arrays(jnp.asarray(points), "points").astype(dtype)
    if width is not None:
        spread = checked_damping(width, dtype, "width")
        spread = error_if(spread, spread == 0, "`width` is 0. Pass a number > 0.")
    count = _default_points(probes) if grid is None else grid.size
    _check_room(operator, probes, _quadrature_entries(probes, count))
    return if_symmetric(*_density(operator, probes, grid, spread))


def _checked(
    operator: lx.AbstractLinearOperator,
    key: PRNGKeyArray,
    count: int,
    steps: int,
    preconditioner: Preconditioner,
) -> tuple[lx.AbstractLinearOperator, Probes]:
    operator = checked_symmetric(operator)
    check_count(count, "num_probes")
    if count < 2:
        raise ValueError("One probe gives no error estimate. Pass `num_probes` ≥ 2.")
    check_count(steps, "num_steps")
    near = checked_preconditioner(preconditioner, operator)
    return operator, Probes(key, int(count), min(int(steps), operator.in_size()), near)


def _check_room(
    operator: lx.AbstractLinearOperator, probes: Probes, per_probe: int
) -> None:
    """Count two Lanczos bases and their Ritz vectors, and what each probe leaves."""
    run = probes.steps * (3 * operator.in_size() + EIGH_COPIES * probes.steps)
    check_fits(
        f"An estimate with {probes.count:,} probes and {probes.steps:,} steps",
        run + probes.count * (per_probe + _KEY_ENTRIES),
        dtype_of(operator.in_structure()),
        "Lower `num_probes` or `num_steps`, or ask for fewer values at a time.",
        data=operator,
    )


def _quadrature_entries(probes: Probes, values: int) -> int:
    """A probe's two rules and its overlaps, and the function at one rule's nodes."""
    return probes.steps * (5 + values)


def _default_points(probes: Probes) -> int:
    return max(256, 4 * probes.steps)


def _is_small(operator: lx.AbstractLinearOperator, products: int) -> bool:
    return operator.in_size() <= min(products, _MAX_DENSE)


def _is_skew(
    operator: lx.AbstractLinearOperator, asymmetry: Array, entries: Array
) -> Bool[Array, ""]:
    """Whether `asymmetry` is more than rounding beside the largest of `entries`."""
    eps = precision(operator.in_structure())
    return asymmetry > allowed_asymmetry(jnp.max(jnp.abs(entries)), eps)


@eqx.filter_jit
def _entries(
    operator: lx.AbstractLinearOperator, probes: Probes, summed: bool
) -> tuple[Estimate, Bool[Array, ""]]:
    products, eps = (
        probes.pilot_steps + probes.count,
        precision(operator.in_structure()),
    )
    if _is_small(operator, products):
        matrix, products = columns_of(operator), operator.in_size()
        skew = _is_skew(operator, asymmetry_of(matrix), matrix)
        value = jnp.trace(matrix) if summed else jnp.diagonal(matrix)
        error = eps * jnp.trace(jnp.abs(matrix)) if summed else jnp.zeros_like(value)
    else:
        values, rows, asymmetry = probes.pilot(operator)
        skew = _is_skew(operator, asymmetry, values)
        if probes.near is not None:
            skew = ~seems_symmetric(flat_mv(detached(operator)), rows[0])
        # Signs see a multiple of the identity exactly, so only the excess is taken.
        heights = values - values[len(values) // 2 if probes.near is None else -1]
        known = dot(heights, rows**2)

        def sample(probe: Array, image: Array) -> tuple[Array, Array]:
            plain = probe * image
            controlled = plain - probe * dot(heights * dot(rows, probe), rows) + known
            return (plain.sum(), controlled.sum()) if summed else (plain, controlled)

        value, error = mean_and_error(*probes.images(operator, sample), together=True)
    error = jax.lax.stop_gradient(error + 4 * eps * jnp.abs(value))
    if not summed:
        value, error = (unravel(operator.in_structure(), x) for x in (value, error))
    return Estimate(value, error, products), skew


def _spectrum(
    operator: lx.AbstractLinearOperator, probes: Probes, positive: bool
) -> tuple[Spectrum | Runs, int, Bool[Array, ""]]:
    """The spectrum or samples of it, the products made, and whether A is skew."""
    products = probes.count * probes.steps + probes.pilot_steps
    if _is_small(operator, products):
        spectrum, products = Spectrum.of(operator), operator.in_size()
    else:
        spectrum = lanczos_runs(operator, probes, positive)
    return spectrum, products, _is_skew(operator, spectrum.asymmetry, spectrum.nodes)


def _slack(operator: lx.AbstractLinearOperator, spectrum: Spectrum | Runs) -> Array:
    """How far below zero rounding may leave a positive operator's eigenvalue."""
    return 1000 * precision(operator.in_structure()) * jnp.max(spectrum.nodes)


def _at_one(value: Array, parameters: tuple[Elementwise, Array]) -> Array:
    f, lowest = parameters
    return f(jnp.where(value >= lowest, _clipped(value), value)[None])[0]


@eqx.filter_jit
def _function_trace(
    f: Elementwise, operator: lx.AbstractLinearOperator, probes: Probes
) -> tuple[Estimate, Bool[Array, ""]]:
    spectrum, products, skew = _spectrum(operator, probes, positive=False)
    # Only what rounding explains is raised to zero.
    lowest = -_slack(operator, spectrum) * int(lx.is_positive_semidefinite(operator))
    return Estimate(*spectrum.trace(_at_one, (f, lowest)), products), skew


def _log(value: Array, damping: Array) -> Array:
    return jnp.log(_clipped(value) + damping)


def _share(value: Array, damping: Array) -> Array:
    return 1 - damping / (_clipped(value) + damping)


def _clipped(value: Array) -> Array:
    """A value that rounding has left below zero, raised to it with its slope intact."""
    return value - jax.lax.stop_gradient(jnp.minimum(value, 0))


def _damped(
    f: Function, damping: ArrayLike, operator: lx.AbstractLinearOperator, probes: Probes
) -> Estimate:
    damping = jnp.asarray(damping, dtype_of(operator.in_structure()))
    _check_room(operator, probes, _quadrature_entries(probes, damping.size))
    dampings = error_if(
        damping,
        ~jnp.all((damping >= 0) & jnp.isfinite(damping)),
        "`damping` is negative or not finite. Pass numbers ≥ 0.",
    )
    estimate, skew, indefinite = _positive_trace(f, dampings, operator, probes)
    return error_if(
        if_symmetric(estimate, skew),
        indefinite & ~skew,
        "The operator has a negative eigenvalue, and this estimate needs it positive "
        "semidefinite. Add a multiple of the identity to it.",
    )


@eqx.filter_jit
def _positive_trace(
    f: Function, damping: Array, operator: lx.AbstractLinearOperator, probes: Probes
) -> tuple[Estimate, Bool[Array, ""], Bool[Array, ""]]:
    spectrum, products, skew = _spectrum(operator, probes, positive=True)
    indefinite = jnp.min(spectrum.nodes) < -_slack(operator, spectrum)
    return Estimate(*spectrum.trace(f, damping), products), skew, indefinite


def _gaussians(value: Array, parameters: tuple[Array, Array]) -> Array:
    points, width = parameters
    return jnp.exp(-(((points - value) / width) ** 2) / 2)


@eqx.filter_jit
def _density(
    operator: lx.AbstractLinearOperator,
    probes: Probes,
    points: Array | None,
    width: Array | None,
) -> tuple[DensityEstimate, Bool[Array, ""]]:
    spectrum, products, skew = _spectrum(operator, probes, positive=False)
    lower, upper = jnp.min(spectrum.nodes), jnp.max(spectrum.nodes)
    if width is None:
        least = precision(operator.in_structure()) ** 0.5 * jnp.abs(upper)
        width = jnp.maximum(1.5 * (upper - lower) / probes.steps, least)
        width = jnp.where(width == 0, 1, width)
    if points is None:
        ends = lower - 4 * width, upper + 4 * width
        points = jnp.linspace(*ends, _default_points(probes), dtype=width.dtype)
    value, error = spectrum.trace(_gaussians, (points, width))
    total = operator.in_size() * math.sqrt(2 * math.pi) * width
    found = value / total, error / total, points, width
    return DensityEstimate(*found, products, operator.in_size()), skew
