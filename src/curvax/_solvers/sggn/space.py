"""The linear algebra in two or more dimensions, on dense Gram matrices.

One pass over the points gives the Gram matrix of the functions Hᵢ·y and the residual.
It holds the layer matrix 𝓗 and the gradient, and since relu(rᵢ·y) = Hᵢ rᵢ·y it holds
the mass matrix too.
"""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._checks import check_fits
from ..._workarounds import dot, one_at_a_time
from .frame import Frame, unit_rows
from .geometry import KEEP, ORIENT, PRUNE, AbstractGeometry, Fit, Model, Part, Stage
from .network import ShallowReLU
from .samples import Samples, homogeneous

# A plane is damped by this multiple of its curvature, which is first raised by this
# many roundings so that it is positive.
_STIFFNESS, _ROUNDINGS = 10, 512


class Space(AbstractGeometry):
    frame: Frame
    # The rows are 1, the coordinates, the value and √weight, of shuffled points.
    blocks: Float[Array, "blocks dimension+3 size"]

    slots: int = eqx.field(static=True)

    stages: ClassVar = (
        Stage(16, 1e-2, PRUNE),
        Stage(12, 1e-2, ORIENT),
        Stage(10, 1e-3, KEEP),
        Stage(6, 0.0, KEEP),
    )

    def __init__(self, samples: Samples, frame: Frame, neurons: int):
        count, dimension = samples.points.shape
        self.slots = neurons + 3 + neurons // 8
        unknowns = (self.slots + 1) * (dimension + 1)
        size = min(max(1024, 12 * unknowns), count)
        check_fits(
            "SgGN's dense linear algebra",
            unknowns * (6 * unknowns + 2 * size),
            samples.points.dtype,
            "Use fewer neurons, or `curvax.HFNGD`, which is matrix-free.",
        )
        self.frame = frame
        points, values, weights = self.frame.samples(samples)
        rows = jnp.concatenate(
            [homogeneous(points), values[None], weights[None] ** 0.5]
        )
        shuffle = np.random.default_rng(0).permutation(count).astype(np.int32)
        # Each block is a fair subsample. The padding has no weight.
        blocks = -(-count // size)
        padded = jnp.pad(rows[:, shuffle], ((0, 0), (0, -count % blocks)))
        self.blocks = padded.reshape(len(rows), blocks, -1).swapaxes(0, 1)

    @property
    def block_count(self) -> int:
        return len(self.blocks)

    def load(self, network: ShallowReLU) -> Model:
        planes, coefficients, constant = self.frame.enter(network)
        spare = self.slots - len(planes)
        return Model(
            jnp.pad(planes, ((0, spare), (0, 0))),
            jnp.pad(coefficients, (0, spare)),
            jnp.pad(constant[None], (0, planes.shape[1] - 1)),
            jnp.arange(self.slots) < len(planes),
        )

    def store(self, model: Model, neurons: int) -> ShallowReLU:
        return self.frame.leave(
            model.planes[:neurons], model.coefficients[:neurons], model.affine[0]
        )

    def fit(self, model: Model, free: Bool[Array, ""], part: Part) -> Fit:
        width = len(model.affine)
        dtype = model.affine.dtype
        unknowns = model.planes.size + width

        def add(index: Array, total: Array) -> Array:
            rows = self._rows(model, (part[0] + index) % len(self.blocks))
            return total + dot(rows, rows.T)

        count = jnp.minimum(part[1], len(self.blocks))
        total = jax.lax.fori_loop(0, count, add, jnp.zeros((unknowns + 1,) * 2, dtype))
        total /= jnp.maximum(total[0, 0], jnp.finfo(dtype).tiny)
        gram, gradient, loss = total[:-1, :-1], total[-1, :-1], total[-1, -1]

        basis = _linear_basis(model, free)
        cross = dot(gram, basis)
        inverse_root = _inverse_root(dot(basis.T, cross))
        half = dot(inverse_root, dot(gradient, basis))
        change = dot(half, inverse_root)
        spread = jnp.sum(inverse_root**2, axis=0)
        coefficients = model.coefficients + change[width:]
        return Fit(
            model._replace(
                coefficients=coefficients, affine=model.affine + change[:width]
            ),
            jnp.maximum(loss - dot(half, half), jnp.finfo(dtype).eps * loss),
            jnp.where(model.active, coefficients**2 / spread[width:], jnp.inf),
            1 / spread[1:width],
            (
                gram,
                gradient - dot(cross, change),
                inverse_root,
                _metric(model.planes, gram, dot(inverse_root, cross.T)),
            ),
        )

    def move(
        self, fit: Fit, free: Bool[Array, ""], damping: Float[Array, ""]
    ) -> tuple[Model, Float[Array, ""]]:
        # The unknowns are vᵢ = cᵢrᵢ, whose Gauss-Newton matrix is 𝓗 itself. Only the
        # part of vᵢ across rᵢ is damped, so the linear parameters follow freely.
        model, (gram, gradient, _, metric) = fit.model, fit.moments
        width = len(model.affine)
        index = np.arange(len(gram))
        used = free | ((index == 0) | (index >= width))
        owners = np.eye(len(metric), dtype=gram.dtype)[:, None, :, None]
        springs = (owners * metric[:, :, None]).reshape(model.planes.size, -1)
        matrix = jnp.where(used[:, None] & used[None], gram, 0)
        matrix += damping * jnp.pad(springs, (width, 0))
        gradient = jnp.where(used, gradient, 0)
        step = _solve(matrix, gradient)
        change = step[width:].reshape(-1, width)
        signs = model.coefficients + jnp.sum(change * model.planes, axis=1)
        signs = jnp.where(signs < 0, -1, 1).astype(gram.dtype)
        target = model.coefficients[:, None] * model.planes + change
        planes, lengths = unit_rows(signs[:, None] * target)
        moved = Model(
            planes, signs * lengths, model.affine + step[:width], model.active
        )
        return moved, dot(step, gradient)

    def grow(
        self, model: Model, points: Array, picks: Array, draws: Array, boldness: Array
    ) -> Model:
        normals = 2 * draws[:, 1:] - 1
        biases = -jnp.sum(normals * self.frame.points(points[picks]).T, axis=1)
        fresh, _ = unit_rows(jnp.concatenate([biases[:, None], normals], axis=1))
        # A bold search gives up some of the old planes too.
        keep = model.active & (draws[:, 0] >= boldness)
        return Model(
            jnp.where(keep[:, None], model.planes, fresh),
            jnp.where(keep, model.coefficients, 0),
            model.affine,
            jnp.ones(self.slots, bool),
        )

    def prune(self, fit: Fit, excess: Int[Array, ""], thin: Bool[Array, ""]) -> Model:
        del thin
        model, (_, _, inverse_root, _) = fit.model, fit.moments
        width = len(model.affine)

        # Optimal brain surgeon: each removal is a rank-one change of the inverse of the
        # mass matrix, which is held as a square root so that it stays semidefinite.
        def drop(_: Array, carry: tuple) -> tuple:
            linear, root, active = carry
            spread = jnp.sum(root**2, axis=0)
            slot = jnp.argmin(jnp.where(active, (linear**2 / spread)[width:], jnp.inf))
            column = root[:, width + slot]
            shares = dot(column, root) / spread[width + slot]
            return (
                linear - linear[width + slot] * shares,
                root - jnp.outer(column, shares),
                active & (jnp.arange(len(active)) != slot),
            )

        linear = jnp.concatenate([model.affine, model.coefficients])
        carry = linear, inverse_root, model.active
        linear, _, active = jax.lax.fori_loop(0, excess, drop, carry)
        order = jnp.argsort(~active)
        coefficients = jnp.where(active, linear[width:], 0)
        return Model(
            model.planes[order], coefficients[order], linear[:width], active[order]
        )

    def linear_neuron(self, slope: Float[Array, " dimension"]) -> tuple[Array, Array]:
        bias = 2 * self.frame.reach * jnp.sum(jnp.abs(slope), keepdims=True)
        planes, lengths = unit_rows(jnp.concatenate([bias, slope])[None])
        return planes[0], lengths[0]

    def _rows(self, model: Model, index: Int[Array, ""]) -> Float[Array, "rows size"]:
        """y, each Hᵢ·y, and value − u, on one block of points and times √weight."""
        block = self.blocks[index]
        y, values = block[:-2] * block[-1:], block[-2] * block[-1]
        inputs = dot(model.planes, y)
        on = (inputs > 0) & model.active[:, None]
        errors = (
            values
            - dot(model.affine, y)
            - dot(model.coefficients, jnp.where(on, inputs, 0))
        )
        layer = jnp.where(on[:, None], y[None], 0).reshape(-1, len(values))
        return jnp.concatenate([y, layer, errors[None]])


def _metric(
    planes: Float[Array, "slots width"],
    gram: Float[Array, "rows rows"],
    absorbed: Float[Array, "linear rows"],
) -> Float[Array, "slots width width"]:
    """Marquardt's scaling for each plane: its block of 𝓗, less what a refit absorbs.

    Turning a plane about a small cluster changes little that a refit cannot undo far
    away, so a damping that is alike in all directions would forbid it.
    """
    slots, width = planes.shape
    own = gram[width:, width:].reshape(slots, width, slots, width)
    absorbed = absorbed[:, width:].reshape(-1, slots, width)
    blocks = jnp.einsum("iaib->iab", own)
    blocks -= dot(absorbed.transpose(1, 2, 0), absorbed.transpose(1, 0, 2))
    identity = jnp.eye(width, dtype=gram.dtype)[None]
    blocks += _ROUNDINGS * float(jnp.finfo(gram.dtype).eps) * identity
    across = identity - planes[:, :, None] * planes[:, None]
    return dot(dot(_STIFFNESS * across, blocks), across)


def _linear_basis(model: Model, free: Bool[Array, ""]) -> Float[Array, "rows linear"]:
    """The constant, the linear term and the neurons, as columns over y and the Hᵢ·y."""
    slots, width = model.planes.shape
    rows, columns = np.ogrid[: (slots + 1) * width, : width + slots]
    owner = np.where(rows < width, rows, rows // width - 1 + width)
    affine = (free | (np.arange(width) == 0)).astype(model.planes.dtype)
    entries = jnp.concatenate([jnp.asarray(affine), model.planes.ravel()])
    return jnp.where(owner == columns, entries[:, None], 0)


def _cholesky(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The factor of a Gram matrix in the frame, shifted past its rounding errors."""
    shift = 8 * len(matrix) ** 0.5 * float(jnp.finfo(matrix.dtype).eps)
    shifted = matrix + jnp.diag(shift * jnp.maximum(jnp.diagonal(matrix), 1))
    return jax.lax.linalg.cholesky(shifted, symmetrize_input=False)


@one_at_a_time
def _solve(matrix: Float[Array, "n n"], b: Float[Array, " n"]) -> Float[Array, " n"]:
    return jax.scipy.linalg.cho_solve((_cholesky(matrix), True), b)


@one_at_a_time
def _inverse_root(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    identity = np.eye(len(matrix), dtype=matrix.dtype)
    return jax.scipy.linalg.solve_triangular(_cholesky(matrix), identity, lower=True)
