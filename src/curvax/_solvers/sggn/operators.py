"""The two matrices of the structure-guided Gauss-Newton method."""

import abc
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._chunks import Chunk, over_chunks
from ..._operators.base import AbstractSymmetricOperator, check_dense_fits
from ..._trees import dtype_of
from ..._workarounds import chunk_entries, dot
from .network import ShallowReLU, with_dtype
from .samples import Samples, check_pair, homogeneous

# The most entries of the factor that are held at a time on a CPU.
_BLOCK_ENTRIES = 2**20


def mass_rows(
    planes: Float[Array, "neurons width"], y: Float[Array, "width points"]
) -> Float[Array, "neurons+1 points"]:
    """1 and each relu(rᵢ·y), where a column of `y` is √weight · (1, x)."""
    return jnp.concatenate([y[:1], jax.nn.relu(dot(planes, y))])


def layer_rows(
    planes: Float[Array, "neurons width"], y: Float[Array, "width points"]
) -> Float[Array, "neurons width points"]:
    """Each Hᵢ·y, where Hᵢ is 1 if rᵢ·y > 0 and else 0."""
    return jnp.where((dot(planes, y) > 0)[:, None], y[None], 0)


class _AbstractSampledOperator(AbstractSymmetricOperator):
    """FFᵀ, where F has a column for each point and is built a block at a time."""

    planes: Float[Array, "neurons width"]
    y: Float[Array, "width points"]

    def __init__(self, network: ShallowReLU, samples: Samples):
        check_pair(network, samples)
        network, samples = with_dtype((network, samples), dtype_of((network, samples)))
        self.planes = network.planes
        self.y = homogeneous(samples.points.T) * jnp.sqrt(samples.weights)[None]

    @abc.abstractmethod
    def _factor(self, y: Float[Array, "width size"]) -> Float[Array, "n size"]:
        """The columns of F for some of the points."""

    def _sum(self, term: Callable[[Array], Array], shape: tuple[int, ...]) -> Array:
        def add(total: Array, chunk: Chunk) -> Array:
            y = jnp.where(chunk.new[None], chunk.of(self.y, axis=1), 0)
            return total + term(self._factor(y))

        most = max(chunk_entries(_BLOCK_ENTRIES) // self.in_size(), 256)
        return over_chunks(add, jnp.zeros(shape, self.y.dtype), self.y.shape[1], most)

    @eqx.filter_jit
    def _mv(self, vector: Array) -> Array:
        product = self._sum(lambda f: dot(f, dot(vector.ravel(), f)), (vector.size,))
        return product.reshape(vector.shape)

    @eqx.filter_jit
    def _diagonal(self) -> Float[Array, " n"]:
        return self._sum(lambda f: jnp.sum(f**2, axis=1), (self.in_size(),))

    @eqx.filter_jit
    def as_matrix(self) -> Float[Array, "n n"]:
        check_dense_fits(self)
        return self._sum(lambda f: dot(f, f.T), (self.in_size(),) * 2)


class MassLinearOperator(_AbstractSampledOperator):
    """A = Σ weight · φφᵀ over the samples, where φ = (1, relu(r₁·y), …, relu(rₙ·y)).

    Here y = (1, x) and rᵢ = (bᵢ, wᵢ). It acts on the vector (constant, coefficients).
    A product costs O(points · neurons · dimension). With evenly spread knots in one
    dimension, its condition number grows like neurons⁴.
    """

    def _factor(self, y: Float[Array, "width size"]) -> Float[Array, "n size"]:
        return mass_rows(self.planes, y)

    def in_structure(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(self.planes) + 1,), self.planes.dtype)


class LayerGaussNewtonLinearOperator(_AbstractSampledOperator):
    """𝓗 = Σ weight · HHᵀ ⊗ yyᵀ over the samples, where Hᵢ is the step function of rᵢ·y.

    It acts on arrays shaped like `network.planes`, and does not depend on the
    coefficients c. The Gauss-Newton matrix of the planes is (D(c) ⊗ I) 𝓗 (D(c) ⊗ I).
    A product costs O(points · neurons · dimension).
    """

    def _factor(self, y: Float[Array, "width size"]) -> Float[Array, "n size"]:
        return layer_rows(self.planes, y).reshape(self.planes.size, -1)

    def in_structure(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.planes.shape, self.planes.dtype)
