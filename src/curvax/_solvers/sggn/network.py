"""A network with one hidden layer of ReLU neurons and a scalar output."""

import operator
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from ..._checks import check_fits, error_if, real_arrays
from ..._trees import dtype_of
from ..._workarounds import dot


def real_array(value: ArrayLike | list | tuple, name: str) -> Array:
    """One floating-point array, from an array, a number or nested lists."""
    listed = isinstance(value, list | tuple)
    return real_arrays(jnp.asarray(value) if listed else value, name)


class ShallowReLU(eqx.Module):
    """u(x) = constant + Σᵢ coefficients[i] · relu(weights[i] · x + biases[i]).

    Call it on one point, and use `jax.vmap` for many. Neuron i breaks on the plane
    weights[i] · x + biases[i] = 0. `coefficients` is zero by default.
    """

    weights: Float[Array, "neurons dimension"]
    biases: Float[Array, " neurons"]
    coefficients: Float[Array, " neurons"]
    constant: Float[Array, ""]

    def __init__(
        self,
        weights: ArrayLike,
        biases: ArrayLike,
        coefficients: ArrayLike | None = None,
        constant: ArrayLike = 0.0,
    ):
        w, b = real_array(weights, "weights"), real_array(biases, "biases")
        c = jnp.zeros_like(b) if coefficients is None else coefficients
        c, c0 = real_array(c, "coefficients"), real_array(constant, "constant")
        rows = w.shape[:1]
        if (
            w.ndim != 2
            or w.size == 0
            or (b.shape, c.shape, c0.shape) != (rows, rows, ())
        ):
            raise ValueError(
                f"The shapes of `weights` {w.shape}, `biases` {b.shape}, "
                f"`coefficients` {c.shape} and `constant` {c0.shape} do not match. "
                "Pass (neurons, dimension), (neurons,), (neurons,) and (), with at "
                "least one neuron and one dimension."
            )
        dtype = dtype_of((w, b))
        self.weights, self.biases, self.coefficients, self.constant = (
            jnp.asarray(x, dtype) for x in (w, b, c, c0)
        )

    @classmethod
    def uniform(
        cls,
        lower: ArrayLike,
        upper: ArrayLike,
        neurons: int,
        *,
        axis: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """The zero function, with its planes spread evenly over a box.

        The neurons take the axes in turn, or all take `axis`, and those of one axis
        cut it into equal parts. In one dimension the first sits at `lower`, where it
        supplies the linear term. The dtype is by default that of the corners.
        """
        low = jnp.atleast_1d(real_array(lower, "lower"))
        high = jnp.atleast_1d(real_array(upper, "upper"))
        if low.ndim != 1 or low.size == 0 or low.shape != high.shape:
            raise ValueError(
                f"`lower` has shape {low.shape} and `upper` {high.shape}. Pass two "
                "corners of the same dimension: numbers, or vectors of one length."
            )
        if operator.index(neurons) < 1:
            raise ValueError(f"`neurons` is {neurons}. Pass at least 1.")
        dimension = len(low)
        if axis is not None and not -dimension <= axis < dimension:
            raise ValueError(
                f"`axis` is {axis}, but the box has dimension {dimension}. Pass one of "
                "its axes."
            )
        dtype = dtype_of((low, high)) if dtype is None else dtype
        check_fits(
            f"A network of {neurons:,} neurons",
            operator.index(neurons) * (dimension + 2),
            dtype,
            "Use fewer neurons.",
        )
        low, high = low.astype(dtype), high.astype(dtype)
        low = error_if(
            low,
            ~jnp.all((low < high) & jnp.isfinite(high - low)),
            "The box is empty or not finite. Pass finite corners with `lower` < "
            "`upper` on every axis.",
        )
        order = jnp.arange(neurons)
        if axis is None:
            axes, place = order % dimension, order // dimension
            share = (neurons - 1 - axes) // dimension + 1
        else:
            axes, place = jnp.full(neurons, axis % dimension), order
            share = jnp.full(neurons, neurons)
        inside = int(dimension > 1)
        fraction = (place + inside).astype(dtype) / (share + inside).astype(dtype)
        cuts = low[axes] + fraction * (high - low)[axes]
        return cls(jax.nn.one_hot(axes, dimension, dtype=dtype), -cuts)

    @property
    def planes(self) -> Float[Array, "neurons dimension+1"]:
        """The rows rᵢ = (bᵢ, wᵢ)."""
        return jnp.concatenate([self.biases[:, None], self.weights], axis=1)

    def __call__(self, point: ArrayLike) -> Float[Array, ""]:
        x = jnp.atleast_1d(real_array(point, "point"))
        if x.shape != self.weights.shape[1:]:
            raise ValueError(
                f"The point has shape {x.shape}, but the network's dimension is "
                f"{self.weights.shape[1]}. Pass one point, and use `jax.vmap` for many."
            )
        network, x = with_dtype((self, x), dtype_of((self, x)))
        inputs = dot(network.weights, x) + network.biases
        return network.constant + dot(network.coefficients, jax.nn.relu(inputs))


def with_dtype(tree, dtype: DTypeLike):
    return jax.tree.map(lambda x: x.astype(dtype), tree)
