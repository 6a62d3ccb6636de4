"""A polynomial filter, which trades reorthogonalisation for products."""

from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .recurrence import Product

# The degree lifts the top eigenvalue to about cosh(_LIFT). Near π a Lanczos run needs
# few more products with the filter than without; far above, accuracy is lost too.
_LIFT = 4.5
_MAX_DEGREE = 1001


class Filter(NamedTuple):
    """The Chebyshev polynomial p that stays within ±1 on [`lower`, `cut`].

    The degree is odd, so p keeps the order of the eigenvalues above `cut`, and lifts
    no others past 1 even if `lower` is no bound. Degree one stands for p(A) = A.
    """

    lower: Float[Array, ""]
    cut: Float[Array, ""]
    degree: Int[Array, ""]

    @property
    def active(self) -> Bool[Array, ""]:
        return self.degree > 1

    def apply(
        self, mv: Product, vector: Float[Array, " n"], idle: Bool[Array, ""]
    ) -> Float[Array, " n"]:
        """p(A)·`vector`; or `vector` itself, for no products, if `idle`."""
        slope = 2 / (self.cut - self.lower)

        # The recurrence runs on differences of successive terms, which XLA updates in
        # place; the usual form swaps two vectors, and those it copies.
        def step(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            term, difference = carry
            weight = jnp.where(j == 0, slope, 2 * slope)
            difference += weight * (mv(term) - self.cut * term)
            return term + difference, difference

        term, difference = jax.lax.fori_loop(
            jnp.int32(0),
            jnp.where(idle, 0, self.degree),
            step,
            (vector, jnp.zeros_like(vector)),
        )
        return jnp.where(self.active | idle, term, difference)

    def invert(self, values: Float[Array, " m"]) -> Float[Array, " m"]:
        """The λ with p(λ) = `values`. Values within ±1 give the nearer end."""
        xp = values.__array_namespace__()
        angle = xp.arccosh(xp.maximum(xp.abs(values), 1))
        beyond = xp.sinh(angle / (2 * self.degree).astype(values.dtype)) ** 2
        beyond *= self.cut - self.lower
        inverse = xp.where(values > 0, self.cut + beyond, self.lower - beyond)
        return xp.where(self.active, inverse, values)

    def residual_bounds(
        self, values: Float[Array, " m"], residual_norms: Float[Array, " m"]
    ) -> Float[Array, " m"]:
        """Bounds on the residuals in A of Ritz pairs of p(A).

        No chord of p through (λ, p(λ)) is flatter than (p(λ) − 1)/(λ − `lower`).
        """
        xp = values.__array_namespace__()
        bounds = residual_norms / (values - 1) * (self.invert(values) - self.lower)
        bounds = xp.where(values > 1, bounds, xp.inf)
        return xp.where(self.active, bounds, residual_norms)


def no_filter(xp: ModuleType, dtype: DTypeLike) -> Filter:
    """The filter whose one difference is the product itself."""
    return Filter(xp.array(-2, dtype), xp.zeros((), dtype), xp.int32(1))


def filter_for(
    lower: Float[Array, ""], cut: Float[Array, ""], upper: Float[Array, ""]
) -> Filter:
    """The filter for the eigenvalues above `cut`, of a spectrum in [lower, upper]."""
    xp = cut[None].__array_namespace__()
    angle = xp.arccosh(1 + 2 * (upper - cut) / (cut - lower))
    degree = xp.clip(xp.nan_to_num(_LIFT / angle), 1, _MAX_DEGREE)
    return Filter(lower, cut, degree.astype(xp.int32) | 1)
