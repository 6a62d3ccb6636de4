"""The iteration of Cai, Ding, Liu, Liu and Xia (arXiv 2404.05064), as they give it."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..._checks import check_fits
from ..._workarounds import dot, one_at_a_time
from ..line_search import line_search
from .frame import Frame, unit_rows
from .iteration import AbstractShallowIteration
from .network import ShallowReLU
from .operators import layer_rows, mass_rows
from .samples import Samples, homogeneous

# The line search scans these steps, then zooms in round the best, quartering the gap.
_STEPS = np.concatenate([[0], 2 ** np.arange(-30, 10.5, 0.5)])
_ZOOMS = 14


class BlockGaussSeidel(AbstractShallowIteration):
    """Solve for the coefficients, then take a Gauss-Newton step of the planes.

    1. Solve A c = f with the mass matrix A.
    2. Solve 𝓗 s = −G with the layer matrix 𝓗, and set pᵢ = sᵢ / cᵢ. Neurons whose cᵢ
        vanishes stay out. In one dimension only the biases move.
    3. Minimise the loss along r + γp over γ ≥ 0, and rescale to ‖wᵢ‖ = 1.

    Both solves are truncated SVDs, in coordinates where the samples fill [−1, 1]. An
    iteration costs O(points · m² + m³) time and O(points · m) memory, where m is
    neurons · (dimension + 1). It stops in local minima.

    **Arguments:**

    - `cutoff`: singular values below this fraction of the largest are dropped. The
        default is the machine epsilon times the size of the matrix.
    """

    cutoff: float | None = None

    monotone: ClassVar[bool] = False

    def __check_init__(self):
        if self.cutoff is not None and not 0 <= self.cutoff < 1:
            raise ValueError(f"`cutoff` is {self.cutoff}. Pass 0 ≤ cutoff < 1.")

    def init(self, network: ShallowReLU, samples: Samples, frame: Frame) -> Frame:
        unknowns = network.planes.size
        check_fits(
            "The slides' iteration",
            unknowns * (2 * len(samples.values) + 4 * unknowns),
            samples.values.dtype,
            "Use `curvax.SgGN()`, whose memory does not grow with points × neurons.",
        )
        return frame

    def propose(
        self,
        network: ShallowReLU,
        samples: Samples,
        residuals: Float[Array, " points"],
        stalled: Int[Array, ""],
        state: Frame,
    ) -> tuple[ShallowReLU, Frame]:
        points, values, weights = state.samples(samples)
        y, values = homogeneous(points) * weights[None] ** 0.5, values * weights**0.5
        planes, _, _ = state.enter(network)
        _, lengths = unit_rows(planes[:, 1:])
        planes /= jnp.where(lengths > 0, lengths, 1)[:, None]

        basis = mass_rows(planes, y)
        linear = self._solve(basis, values)
        constant, c = linear[0], linear[1:]

        eps = float(jnp.finfo(c.dtype).eps)
        moving = jnp.abs(c) > len(c) * eps * jnp.max(jnp.abs(c))
        columns = 1 if len(points) == 1 else len(y)
        layer = jnp.where(moving[:, None, None], layer_rows(planes, y)[:, :columns], 0)
        s = self._solve(layer.reshape(-1, len(values)), values - dot(linear, basis))
        direction = jnp.where(moving[:, None], s.reshape(-1, columns) / c[:, None], 0)
        direction = jnp.pad(direction, ((0, 0), (0, len(y) - columns)))

        def loss(step: Array) -> Array:
            return jnp.sum(
                (dot(linear, mass_rows(planes + step * direction, y)) - values) ** 2
            )

        step, _ = line_search(loss, jnp.asarray(_STEPS, c.dtype), _ZOOMS)
        return state.leave(planes + step * direction, c, constant), state

    def _solve(
        self, rows: Float[Array, "n points"], target: Array
    ) -> Float[Array, " n"]:
        """The normal equations, by a truncated SVD."""
        eps = float(jnp.finfo(rows.dtype).eps)
        cutoff = len(rows) * eps if self.cutoff is None else self.cutoff
        u, sigma, vt = _svd(dot(rows, rows.T))
        kept = sigma > cutoff * sigma[0]
        return dot(jnp.where(kept, dot(dot(rows, target), u) / sigma, 0), vt)


@one_at_a_time
def _svd(symmetric: Float[Array, "n n"]) -> tuple[Array, ...]:
    return tuple(jnp.linalg.svd(symmetric, hermitian=True))
