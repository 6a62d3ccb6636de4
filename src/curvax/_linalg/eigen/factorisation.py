"""The Lanczos factorisation, for those who build on it."""

import equinox as eqx
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ..._checks import check_count, check_fits, error_if, real_arrays
from ..._operators.base import conformed
from ..._operators.products import as_columns
from ..._trees import dtype_of, flat_mv, precision, ravel, unravel
from ..symmetry import allowed_asymmetry, if_symmetric
from .base import checked_symmetric
from .recurrence import tridiagonalise


class LanczosFactorisation(eqx.Module):
    """AQ = QT + r·e_mᵀ, with orthonormal Q and tridiagonal T.

    **Attributes:**

    - `basis`: Q, as the operator's pytree with a last axis of length m. Its first
        vector is along the start.
    - `diagonal`, `off_diagonal`: those of T. The second is never negative.
    - `remainder`: r, which is orthogonal to Q. A Ritz pair (θ, Qs) has the residual
        norm ‖r‖·|s_m|.
    """

    basis: PyTree[Float[Array, "... m"]]
    diagonal: Float[Array, " m"]
    off_diagonal: Float[Array, " m-1"]
    remainder: PyTree[Array]


def lanczos_factorisation(
    operator: lx.AbstractLinearOperator,
    start: PyTree[ArrayLike],
    num_steps: int,
    *,
    key: PRNGKeyArray,
) -> LanczosFactorisation:
    """m = `num_steps` steps of the Lanczos recurrence, fully reorthogonalised.

    It costs m products, 2m²n operations and 2mn numbers. If the Krylov space runs out,
    T gets an off-diagonal entry of rounding size, and the run goes on in a direction
    drawn from `key`. It can be differentiated in forward mode only.
    """
    operator = checked_symmetric(operator)
    check_count(num_steps, "num_steps")
    structure, n = operator.in_structure(), operator.in_size()
    if num_steps > n:
        raise ValueError(f"`num_steps` is {num_steps}. Pass at most the size, {n}.")
    what, entries = f"A basis of {num_steps:,} vectors", num_steps * (2 * n + num_steps)
    check_fits(what, entries, dtype_of(structure), "Take fewer steps.", data=operator)
    start = ravel(conformed(real_arrays(start, "start"), structure))
    found, skew = _factorise(operator, start, int(num_steps), key)
    return error_if(
        if_symmetric(found, skew),
        jnp.all(start == 0) | ~jnp.all(jnp.isfinite(found.diagonal)),
        "`start` is zero, or it or a product is not finite. Pass a random vector, and "
        "look for NaN or inf in the operator.",
    )


@eqx.filter_jit
def _factorise(
    operator: lx.AbstractLinearOperator, start: Array, steps: int, key: PRNGKeyArray
) -> tuple[LanczosFactorisation, Array]:
    run = tridiagonalise(flat_mv(operator), start, steps, steps, key)
    # QR leaves the sign of each vector open.
    off_diagonal, structure = jnp.diagonal(run.lower, -1), operator.in_structure()
    turns = jnp.append(jnp.sum(run.basis[0] * start), off_diagonal)
    signs = jnp.cumprod(jnp.where(turns < 0, -1, 1)).astype(start.dtype)
    found = LanczosFactorisation(
        as_columns(structure, signs[:, None] * run.basis),
        jnp.diagonal(run.lower),
        jnp.abs(off_diagonal),
        unravel(structure, signs[-1] * run.coupling * run.following),
    )
    allowed = allowed_asymmetry(jnp.max(jnp.abs(run.lower)), precision(structure))
    return found, run.asymmetry > allowed
