"""The data that a shallow network is fitted to."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ..._checks import error_if
from ..._trees import dtype_of
from .network import ShallowReLU, real_array


class Samples(eqx.Module):
    """Values of a target at points, which may be unsorted and repeated.

    **Arguments:**

    - `points`: one row a point. In one dimension a vector will do.
    - `values`: one number a point.
    - `weights`: one number ≥ 0 a point. The loss is Σ weight · (u(point) − value)²,
        so quadrature weights give the integral. The default, 1 / the number of points,
        gives the mean square error.
    """

    points: Float[Array, "points dimension"]
    values: Float[Array, " points"]
    weights: Float[Array, " points"]

    def __init__(
        self, points: ArrayLike, values: ArrayLike, weights: ArrayLike | None = None
    ):
        x, v = real_array(points, "points"), real_array(values, "values")
        if x.ndim not in (1, 2) or x.size == 0:
            raise ValueError(
                f"`points` has shape {x.shape}. Pass (points, dimension), with at "
                "least one point."
            )
        dtype, count = dtype_of((x, v)), len(x)
        w = jnp.full(count, 1 / count, dtype) if weights is None else weights
        w = real_array(w, "weights")
        for name, array in (("values", v), ("weights", w)):
            if array.shape != (count,):
                raise ValueError(
                    f"`{name}` has shape {array.shape}, but there are {count} points "
                    f"(points are rows). Pass shape ({count},)."
                )
        arrays = tuple(jnp.asarray(a, dtype) for a in (x.reshape(count, -1), v, w))
        for name, array in zip(("points", "values", "weights"), arrays, strict=True):
            arrays = error_if(
                arrays,
                ~jnp.all(jnp.isfinite(array)),
                f"`{name}` holds non-finite numbers (NaN or infinity). Drop those "
                "samples.",
            )
        arrays = error_if(
            arrays,
            jnp.any(w < 0),
            "`weights` holds negative numbers. Pass weights ≥ 0.",
        )
        self.points, self.values, self.weights = error_if(
            arrays, jnp.all(w == 0), "`weights` are all zero. Make one positive."
        )


def homogeneous(
    points: Float[Array, "dimension points"],
) -> Float[Array, "dimension+1 points"]:
    """The columns y = (1, x)."""
    return jnp.pad(points, ((1, 0), (0, 0)), constant_values=1)


def check_pair(network: object, samples: object) -> None:
    """Refuse anything but a network and samples of its dimension."""
    if not (isinstance(network, ShallowReLU) and isinstance(samples, Samples)):
        raise TypeError(
            "A `curvax.ShallowReLU` and `curvax.Samples` are needed, but the arguments "
            f"are a {type(network).__name__} and a {type(samples).__name__}. `SgGN` "
            "works on `curvax.shallow_residuals(network, samples)` alone; use "
            "`curvax.HFNGD` for any other residual function."
        )
    if network.weights.shape[1] != samples.points.shape[1]:
        raise ValueError(
            f"The network has dimension {network.weights.shape[1]}, but the points "
            f"have dimension {samples.points.shape[1]}. Pass points as rows, and a "
            "network of their dimension."
        )
