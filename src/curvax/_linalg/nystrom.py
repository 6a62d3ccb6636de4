"""The randomised Nyström approximation of a positive semidefinite operator."""

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from .._checks import check_count, check_fits, error_if
from .._operators.low_rank import GramLinearOperator, TruncatedEigenLinearOperator
from .._operators.products import as_columns, products
from .._random import uniform
from .._trees import binary_scale, dtype_of, precision
from .._workarounds import dot, eigh, qr, singular_rows
from .eigen.base import checked_symmetric
from .eigen.dense import asymmetry_of
from .eigen.derivative import with_derivatives
from .symmetry import allowed_asymmetry, if_symmetric


class NystromApproximation(TruncatedEigenLinearOperator):
    """A `TruncatedEigenLinearOperator`, as `nystrom` returns it.

    **Attributes:** `error` estimates the Frobenius norm of what is left out, by
    Epperly and Tropp's leave-one-out method. It errs on the high side.
    """

    error: Float[Array, ""]
    # Zero, with the factor's derivative, which the pairs lack at equal eigenvalues.
    _drift: Float[Array, "k n"]

    def __init__(
        self, values: Array, vectors: PyTree[Array], error: Array, drift: Array
    ):
        self.eigenvalues, self.eigenvectors = values, vectors
        self.error, self._drift = error, drift

    def _factor(self) -> Float[Array, "k n"]:
        return jax.lax.stop_gradient(super()._factor()) + self._drift

    def _mv(self, vector: PyTree[Array]) -> PyTree[Array]:
        return GramLinearOperator(self._factor(), self.in_structure()).mv(vector)

    def _diagonal(self) -> Float[Array, " n"]:
        return jnp.sum(self._factor() ** 2, axis=0)


def nystrom(
    operator: lx.AbstractLinearOperator, rank: int, *, key: PRNGKeyArray
) -> NystromApproximation:
    """AΩ(ΩᵀAΩ)⁺ΩᵀA for `rank` random vectors Ω, which never exceeds A.

    It costs one block of `rank` products, about 8·rank²·n operations and 5·rank·n
    numbers. To precondition A + μI, take a rank above the effective dimension at μ,
    and pass the result to `WoodburyLinearOperator`. A rank above n counts as n. The
    method is that of Tropp, Yurtsever, Udell and Cevher.
    """
    operator = checked_symmetric(operator)
    check_count(rank, "rank")
    n, dtype = operator.in_size(), dtype_of(operator.in_structure())
    rank = min(int(rank), n)
    what = f"A Nyström approximation of rank {rank:,}"
    check_fits(what, 5 * rank * (n + rank), dtype, "Lower `rank`.", data=operator)
    found, skew, indefinite = _nystrom(operator, rank, key)
    return error_if(
        if_symmetric(found, skew),
        indefinite & ~skew,
        "The operator has a negative eigenvalue, or a product is not finite. `nystrom` "
        "needs it positive semidefinite.",
    )


@eqx.filter_jit
def _nystrom(
    operator: lx.AbstractLinearOperator, rank: int, key: PRNGKeyArray
) -> tuple[NystromApproximation, Bool[Array, ""], Bool[Array, ""]]:
    structure, n = operator.in_structure(), operator.in_size()
    like, eps = jnp.zeros(n, dtype_of(structure)), precision(structure)
    # Entries of unit variance. Only a few such vectors are nearly orthogonal as drawn.
    probes = 3**0.5 * jax.vmap(lambda i: uniform(key, i, like))(jnp.arange(rank))
    if 4 * rank > n:
        probes = n**0.5 * qr(probes.T)[0].T
    images = products(operator, probes)
    unit = binary_scale(images)
    images /= unit
    # The shift makes the core definite in spite of rounding, and is taken off again.
    size = jax.lax.stop_gradient(jnp.maximum(jnp.linalg.norm(images), 1))
    shift = 4 * eps * size * (rank / n) ** 0.5
    images += shift * probes
    core = dot(probes, images.T)
    levels, rotation = eigh(jax.lax.stop_gradient(core))
    root = rotation.T * jnp.maximum(levels, shift * n / 8)[:, None] ** -0.5
    # Whitened, the core is I + E, where E is zero and carries its derivatives.
    change = dot(dot(root, core - jax.lax.stop_gradient(core)), root.T)
    series = jnp.eye(rank, dtype=core.dtype) - change / 2 + 3 / 8 * dot(change, change)
    factor = dot(dot(series, root), images)

    fixed = jax.lax.stop_gradient(factor)
    singular, rows = singular_rows(fixed)
    turn = dot(rows, fixed.T) / singular[:, None]
    drift = unit**0.5 * dot(turn, factor - fixed)
    blur = jnp.full_like(singular, 8 * eps * singular[0] ** 2)
    gram = GramLinearOperator(factor)
    values, rows = with_derivatives(gram, singular**2, rows, blur, complete=True)

    # Without probe i, the approximation misses its image by row i of this.
    missed = dot(root.T / jnp.sum(root**2, axis=0)[:, None], factor)
    error = jax.lax.stop_gradient(unit * jnp.linalg.norm(missed) / rank**0.5)
    values = unit * jnp.maximum(values - shift, 0)
    found = NystromApproximation(values, as_columns(structure, rows), error, drift)
    skew = asymmetry_of(core) > allowed_asymmetry(jnp.max(jnp.abs(core)), eps)
    return found, skew, ~(levels[0] >= -(eps**0.5) * levels[-1])
