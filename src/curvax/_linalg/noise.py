"""The noise in a fit's data, from its weights, its loss and its residuals."""

import statistics

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from .._checks import checked_damping, error_if
from .._complex import is_complex
from .._operators.losses import AbstractRobustLoss
from .._trees import Structure, binary_scale, ravel, root, structure_of

Scalar = Float[Array, ""]
Residuals = Float[Array, " m"]

_NORMAL_QUANTILES = 4096


def flat_weights(weights: PyTree[ArrayLike] | None, outputs: Structure) -> Residuals:
    def spread(weight: ArrayLike, output: jax.ShapeDtypeStruct) -> list[Array]:
        full = jnp.broadcast_to(jnp.asarray(weight, float), output.shape)
        return [full, full] if is_complex(output) else [full]

    outputs = structure_of(outputs)
    try:
        given = jax.tree.broadcast(1 if weights is None else weights, outputs)
        flat = ravel(jax.tree.map(spread, given, outputs))
    except ValueError as error:
        raise ValueError(
            f"`weights` is {eqx.tree_pformat(weights)}, and the residual is "
            f"{eqx.tree_pformat(outputs)}. Pass a number, or that pytree and shape."
        ) from error
    bad = weights is not None and ~jnp.all((flat >= 0) & (flat < jnp.inf))
    return error_if(flat, bad, "A weight is negative or not finite. Pass numbers ≥ 0.")


def metric_and_deviation(
    r: Residuals,
    counted: Bool[Array, " m"],
    unknowns: Array,
    loss: AbstractRobustLoss | None,
    noise: ArrayLike | None,
) -> tuple[Residuals, Scalar]:
    """W and s, so that the covariance is s²(JᵀWJ)⁻¹."""

    def derivatives(r: Array) -> tuple[Array, Array]:
        """ψ and ψ′."""
        ones = jnp.ones_like(r)
        return (r, ones) if loss is None else jax.jvp(jax.grad(loss), (r,), (ones,))

    (psi, slope), m = derivatives(r), jnp.sum(counted, dtype=r.dtype)
    metric, share = jnp.maximum(slope, 0), unknowns.astype(r.dtype) / m
    if noise is not None:
        # The noise's own law stands in for the residuals, and no unknown is fit to it.
        noise = checked_damping(noise, r.dtype, "noise")
        psi, slope = derivatives(noise * jnp.asarray(_normal_sample(), r.dtype))
        counted, share = jnp.ones(len(psi), bool), 0

    def mean(x: Array) -> Scalar:
        return jnp.mean(x, where=counted)

    # Huber's correction for a small sample. In least squares every slope is one.
    factor = 1 + share * mean((slope / mean(slope) - 1) ** 2)
    factor *= mean(jnp.maximum(slope, 0)) / mean(slope) ** 2 / (1 - share)
    sound = (share < 1) & (mean(slope) > 0)
    unit = binary_scale(psi)
    deviation = unit * root(jnp.where(sound, factor, 1) * mean((psi / unit) ** 2))
    return metric, jnp.where(sound, deviation, jnp.inf)


def _normal_sample() -> Float[np.ndarray, " count"]:
    """Evenly spaced quantiles, scaled to a mean square of exactly one."""
    levels = (np.arange(_NORMAL_QUANTILES) + 0.5) / _NORMAL_QUANTILES
    sample = np.array([*map(statistics.NormalDist().inv_cdf, levels)])
    return sample / np.sqrt(np.mean(sample**2))
