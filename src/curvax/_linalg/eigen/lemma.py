"""The condition number that a truncated eigendecomposition leaves to PCG."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ..._checks import check_count, checked_damping, error_if, real_arrays


class PCGPrediction(eqx.Module):
    """What the lemma predicts. The counts are whole numbers, or infinite.

    **Attributes:**

    - `condition_number`: κ of the preconditioned system.
    - `steps`: ⌈½√κ ln(2/rtol)⌉ steps cut the error, in the system's norm, by `rtol`.
    - `residual_steps`: this many cut the residual by `rtol`, which is `PCG`'s test.
    """

    condition_number: Float[Array, ""]
    steps: Float[Array, ""]
    residual_steps: Float[Array, ""]


def predict_pcg(
    eigenvalues: ArrayLike,
    rank: int,
    damping: ArrayLike,
    *,
    rtol: ArrayLike = 1e-6,
    smallest: ArrayLike = 0.0,
    damped: bool = True,
    nystrom: bool = False,
) -> PCGPrediction:
    """Predict PCG on G + μI, preconditioned by M = VΛVᵀ + μI from G's top k pairs.

    With the defaults κ = 1 + λ_{k+1}/μ.

    **Arguments:**

    - `eigenvalues`: the top k + 1 or more of the positive semidefinite G.
    - `rank`, `damping`: k ≥ 1 and μ > 0.
    - `rtol`: the factor by which the error or the residual is to fall.
    - `smallest`: λₙ, or a lower bound, which makes the prediction an upper bound.
    - `damped`: if false, the system is G itself.
    - `nystrom`: if true, M is λ_k + μ on the complement of V, in place of μ.
    """
    values = real_arrays(jnp.asarray(eigenvalues), "eigenvalues")
    check_count(rank, "rank")
    if values.ndim != 1 or len(values) <= rank:
        raise ValueError(
            f"`eigenvalues` has shape {values.shape}, and a rank of {rank} needs the "
            f"eigenvalue after it. Pass a vector of the top {rank + 1} or more."
        )
    values = -jnp.sort(-values)
    slack = jnp.finfo(values.dtype).eps ** 0.5 * values[0]
    values = error_if(
        jnp.maximum(values, 0),
        ~(jnp.all(jnp.isfinite(values)) & (values[-1] >= -slack)),
        "An eigenvalue is negative or not finite. Pass those of a positive "
        "semidefinite operator.",
    )
    damping = checked_damping(damping, values.dtype)
    damping = error_if(
        damping, damping == 0, "With no damping M has no inverse. Pass a `damping` > 0."
    )
    smallest = checked_damping(smallest, values.dtype, "smallest")
    smallest = error_if(
        smallest,
        smallest > values[-1] + slack,
        "`smallest` exceeds an eigenvalue. Pass the least eigenvalue, or 0.",
    )
    rtol = checked_damping(rtol, values.dtype, "rtol")

    # M and the system share their eigenvectors. The quotients of their eigenvalues are
    # monotone on V and on its complement, so the extremes are among these four.
    system = jnp.stack([values[0], values[rank - 1], values[rank], smallest])
    system += damping if damped else 0
    complement = values[rank - 1] + damping if nystrom else damping
    inside = values[0] + damping, values[rank - 1] + damping
    quotients = system / jnp.stack([*inside, complement, complement])

    def spread(x: Float[Array, " 4"]) -> Float[Array, ""]:
        return jnp.where(jnp.min(x) > 0, jnp.max(x) / jnp.min(x), jnp.inf)

    def steps(factor: Float[Array, ""]) -> Float[Array, ""]:
        logarithm = jnp.maximum(jnp.log(2 * factor) - jnp.log(rtol), 0)
        return jnp.ceil(jnp.sqrt(spread(quotients)) / 2 * logarithm)

    return PCGPrediction(
        spread(quotients), steps(jnp.ones_like(rtol)), steps(jnp.sqrt(spread(system)))
    )
