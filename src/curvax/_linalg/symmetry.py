"""How far from symmetric rounding may leave an operator."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._checks import error_if
from .._trees import norm
from .._workarounds import dot
from .pcg import Product, Vector


def allowed_asymmetry(scale: Float[Array, ""], eps: float) -> Float[Array, ""]:
    """The largest |uᵀAv − vᵀAu| to forgive, for unit vectors and ‖A‖ = `scale`."""
    return eps ** (1 / 3) * scale


def if_symmetric[T](found: T, skew: Bool[Array, ""]) -> T:
    return error_if(
        found,
        skew,
        "The operator is tagged symmetric, but its products show that it is not. For "
        "its symmetric part, form `(A + A.T) / 2` from the untagged A, and tag that.",
    )


def seems_symmetric(mv: Product, like: Vector) -> Bool[Array, ""]:
    """Whether uᵀAv = vᵀAu for two random vectors."""
    probes = jax.random.normal(jax.random.key(0), (2, like.size), like.dtype)
    images = jax.lax.map(mv, probes)
    skew = dot(probes[0], images[1]) - dot(probes[1], images[0])
    eps = float(jnp.finfo(like.dtype).eps)
    return jnp.abs(skew) <= allowed_asymmetry(norm(images.ravel()), eps)
