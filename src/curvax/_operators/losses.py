"""Robust losses: penalties on a residual that grow more slowly than its square."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from .._checks import check_setting, real_arrays
from .._trees import ravel


class AbstractRobustLoss(eqx.Module):
    """The loss ½ Σ scale² ρ(z), with z = (r / scale)² for each residual r.

    This is SciPy's `loss` with `f_scale=scale`. Residuals well below `scale` count as
    in least squares, and larger ones count for less, so a good `scale` is one or two
    standard deviations of the noise. As in least squares, z must not overflow.

    A loss of your own defines only `rho`.
    """

    scale: Float[ArrayLike, ""] = 1.0

    def __check_init__(self) -> None:
        scale = self.scale
        if not eqx.is_array_like(scale) or jnp.ndim(scale) or jnp.iscomplexobj(scale):
            raise ValueError(
                f"`scale` is {eqx.tree_pformat(scale)}. Pass one real number. To give "
                "each residual its own scale, divide by it in the residual function."
            )
        sound = (scale > 0) & (scale < jnp.inf)  # pyright: ignore[reportOperatorIssue]
        check_setting("scale", scale, sound, "a finite number > 0")

    @abc.abstractmethod
    def rho(self, z: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """ρ of each entry of z ≥ 0: nondecreasing, with ρ(0) = 0 and ρ′(0) = 1.

        JAX differentiates it, so both branches of a `where` need finite derivatives.
        """

    def __call__(self, residual: PyTree[ArrayLike]) -> Float[Array, ""]:
        flat = ravel(real_arrays(residual, "residual"))
        scale = jnp.asarray(self.scale, flat.dtype)
        return scale**2 * jnp.sum(self.rho((flat / scale) ** 2)) / 2

    def weigh(self, residual: PyTree[Array]) -> PyTree[Array]:
        """±scale·√ρ(z) for each residual, whose ½‖·‖² is this loss.

        Their Gauss-Newton matrix is JᵀWJ, with the diagonal metric W = zρ′²/ρ. Unlike
        the loss's own second derivative, that is never negative.
        """

        def weighed(r: Array) -> Array:
            scale, zero = jnp.asarray(self.scale, r.dtype), jnp.zeros((), r.dtype)
            z = (r / scale) ** 2
            # The root has no derivative at zero, and ρ may cancel near it.
            near = z < float(jnp.finfo(r.dtype).eps) ** (1 / 3)
            slope, bend = jax.value_and_grad(jax.grad(self.rho))(zero)
            series = r * jnp.sqrt(slope + bend * jnp.where(near, z, 0) / 2)
            root = jnp.sqrt(self.rho(jnp.where(near, 1, z)))
            return jnp.where(near, series, jnp.where(r < 0, -scale, scale) * root)

        return jax.tree.map(weighed, residual)


def check_loss(loss: object) -> None:
    if loss is not None and not isinstance(loss, AbstractRobustLoss):
        raise TypeError(
            f"`loss` is {loss!r}. Pass a robust loss, such as `HuberLoss(scale)`."
        )


class HuberLoss(AbstractRobustLoss):
    """ρ(z) = z up to 1, and 2√z − 1 beyond: a parabola that goes on as a line."""

    def rho(self, z: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        inside = z <= 1
        return jnp.where(inside, z, 2 * jnp.sqrt(jnp.where(inside, 1, z)) - 1)


class SoftL1Loss(AbstractRobustLoss):
    """ρ(z) = 2(√(1 + z) − 1): a smooth form of Huber's loss."""

    def rho(self, z: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        # The textbook's form cancels near zero.
        root = jnp.sqrt(1 + z)
        return 2 * jnp.where(z < 1, z / (root + 1), root - 1)


class CauchyLoss(AbstractRobustLoss):
    """ρ(z) = ln(1 + z), under which a far outlier has no pull at all.

    It is not convex, so it can add local minima to a fit.
    """

    def rho(self, z: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return jnp.log1p(z)
