"""The residual function of a shallow network, at any size."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._chunks import Chunk, over_chunks
from ..._trees import dtype_of
from .network import ShallowReLU, with_dtype
from .samples import Samples, check_pair

# In one dimension, looking a point's cell up beats summing more neurons than this.
_FEW_NEURONS = 64
# The most activations that are held at a time.
_ACTIVATIONS = 2**24


def shallow_residuals(
    network: ShallowReLU, samples: Samples
) -> Float[Array, " points"]:
    """√weight · (network(point) − value) for each sample.

    With the default weights, the squares add up to the mean square error. The cost is
    O(points · neurons · dimension), or O(points · log neurons) in one dimension.
    """
    check_pair(network, samples)
    return residuals(network, samples, ascending=False)


def residuals(
    network: ShallowReLU, samples: Samples, *, ascending: bool
) -> Float[Array, " points"]:
    """`shallow_residuals`, which saves the logarithm if the points are `ascending`."""
    network, samples = with_dtype((network, samples), dtype_of((network, samples)))
    neurons, dimension = network.weights.shape
    if dimension == 1 and neurons > _FEW_NEURONS:
        outputs = _by_cell(network, samples.points[:, 0], ascending)
    elif len(samples.points) * neurons <= _ACTIVATIONS:
        outputs = jax.vmap(network)(samples.points)
    else:

        def evaluate(outputs: Array, chunk: Chunk) -> Array:
            return chunk.into(outputs, jax.vmap(network)(chunk.of(samples.points)))

        blank = jnp.zeros_like(samples.values)
        outputs = over_chunks(evaluate, blank, len(blank), _ACTIVATIONS // neurons)
    return jnp.sqrt(samples.weights) * (outputs - samples.values)


def cells_of(
    points: Float[Array, " points"], knots: Float[Array, " knots"]
) -> Int[Array, " points"]:
    """How many knots lie below each of the ascending points."""
    if len(knots) <= _FEW_NEURONS:
        return jnp.searchsorted(knots, points)
    starts = jnp.searchsorted(points, knots, side="right")
    marks = jnp.zeros(len(points), jnp.int32).at[starts].add(1, mode="drop")
    return jnp.cumsum(marks, dtype=jnp.int32)


def _by_cell(
    network: ShallowReLU, x: Float[Array, " points"], ascending: bool
) -> Float[Array, " points"]:
    """The network on a line, from its affine formula between each pair of knots."""
    w, b, c = network.weights[:, 0], network.biases, network.coefficients
    # A neuron with w = 0 is on everywhere or nowhere.
    knots = jnp.where(w == 0, jnp.where(b > 0, -jnp.inf, jnp.inf), -b / w)
    knots = jax.lax.stop_gradient(knots)
    order = jnp.argsort(knots)
    # About a sample, the sums below do not cancel when the points are far from zero.
    origin = jax.lax.stop_gradient(jnp.min(x))
    terms = jnp.stack([c * (b + w * origin), c * w], axis=1)[order]
    faces_left = (w < 0)[order, None]
    below = jnp.cumsum(jnp.where(faces_left, 0, terms), axis=0)
    above = jax.lax.cumsum(jnp.where(faces_left, terms, 0), axis=0, reverse=True)
    table = jnp.pad(below, ((1, 0), (0, 0))) + jnp.pad(above, ((0, 1), (0, 0)))
    locate = cells_of if ascending else lambda x, knots: jnp.searchsorted(knots, x)
    cell = locate(x, knots[order])
    return network.constant + table[cell, 0] + table[cell, 1] * (x - origin)
