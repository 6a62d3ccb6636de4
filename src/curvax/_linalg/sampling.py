"""Samples of a Gaussian whose covariance or precision is an operator."""

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._checks import check_count, check_fits
from .._operators.woodbury import WoodburyLinearOperator
from .._trees import dtype_of, flat_mv, unravel
from .eigen.base import checked_symmetric
from .matrix_function import MatrixFunctionLinearOperator
from .whitening import Whitened, checked_preconditioner


@eqx.filter_jit
def sample_gaussian(
    num_samples: int,
    *,
    key: PRNGKeyArray,
    covariance: lx.AbstractLinearOperator | None = None,
    precision: lx.AbstractLinearOperator | None = None,
    preconditioner: WoodburyLinearOperator | None = None,
    rtol: float = 1e-3,
    max_steps: int = 2048,
) -> PyTree[Float[Array, "samples ..."]]:
    """Samples of mean zero, as the operator's pytree with a first axis for them.

    Each is A^½z for a `covariance` A, or A^(−½)z for a `precision`, from one product
    with a `MatrixFunctionLinearOperator`. So each is right to `rtol` of its norm, or an
    error is raised, and it can be differentiated in A.

    A `preconditioner` M near A lowers the steps from about √κ(A) to √κ(M⁻¹A). With
    B = M^(−½)AM^(−½), a sample is then M^½B^½z or M^(−½)B^(−½)z, of the same law.
    """
    check_count(num_samples, "num_samples")
    if (covariance is None) == (precision is None):
        raise ValueError("Pass either `covariance` or `precision`.")
    power = -0.5 if covariance is None else 0.5
    operator = checked_symmetric(precision if covariance is None else covariance)  # pyright: ignore
    structure, shape = operator.in_structure(), (num_samples, operator.in_size())
    dtype, cure = dtype_of(structure), "Draw fewer at a time."
    check_fits(f"{num_samples:,} samples", 2 * shape[0] * shape[1], dtype, cure)
    pairs = checked_preconditioner(preconditioner, operator)
    root = MatrixFunctionLinearOperator(
        operator if pairs is None else Whitened(operator, jnp.zeros((), dtype), pairs),
        lambda x: x**power,
        rtol=rtol,
        max_steps=max_steps,
    )
    rows = jax.lax.map(flat_mv(root), jax.random.normal(key, shape, dtype))
    rows = rows if pairs is None else pairs.power(power, rows)
    return jax.vmap(lambda row: unravel(structure, row))(rows)
