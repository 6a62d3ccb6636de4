"""The linear algebra in one dimension, on tridiagonal matrices.

The network is a linear spline. In the basis of hat functions its mass matrix is
tridiagonal and well conditioned. The Gauss-Newton step fits a spline that may jump at
the knots, which is tridiagonal too, and moves each knot to where its two sides meet.

A network has one degree of freedom less than a spline with its knots: the slope on the
far left is fixed by the neurons that face left. `rule` is that linear constraint.
"""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._trees import binary_scale
from ..._workarounds import dot, one_at_a_time
from .frame import Frame
from .geometry import (
    KEEP,
    ORIENT,
    PRUNE,
    THIN,
    AbstractGeometry,
    Fit,
    Model,
    Part,
    Stage,
)
from .network import ShallowReLU
from .residuals import cells_of
from .samples import Samples


class Line(AbstractGeometry):
    frame: Frame
    # Points are divided by a power of two and not shifted. Only differences of them
    # are used, and so a knot is exactly the number that the user's network will hold.
    unit: Float[Array, ""]
    points: Float[Array, " points"]
    values: Float[Array, " points"]
    weights: Float[Array, " points"]
    gap: Float[Array, ""]  # The least distance between knots.
    slots: int = eqx.field(static=True)

    stages: ClassVar = (
        Stage(5, 1e-2, THIN),
        Stage(2, 1e-2, THIN),
        Stage(2, 1e-2, PRUNE),
        Stage(4, 1e-2, ORIENT),
        Stage(6, 0.0, KEEP),
    )

    def __init__(self, samples: Samples, frame: Frame, neurons: int):
        self.frame, self.slots = frame, neurons + 4 + neurons // 3
        self.unit = binary_scale(frame.radius)
        _, self.values, self.weights = frame.samples(samples)
        low, high = _ends(frame, self.unit)
        self.points = jnp.clip(samples.points[:, 0] / self.unit, low, high)
        gaps = jnp.diff(self.points)
        closest = jnp.min(jnp.where(gaps > 0, gaps, 1), initial=0.04 / self.slots)
        # A ramp of width h misfits about h of the loss, and its slopes of 1/h round to
        # (eps/h)², so nothing is gained below eps^(2/3).
        eps = float(jnp.finfo(gaps.dtype).eps)
        floor = eps ** (2 / 3) + 2 * eps * jnp.maximum(-low, high)
        self.gap = jnp.maximum(closest / 4, floor)

    @property
    def block_count(self) -> int:
        return 1

    def load(self, network: ShallowReLU) -> Model:
        w, b = network.weights[:, 0], network.biases
        knots = jnp.where(w == 0, jnp.inf, -b / w / self.unit)
        spare = (0, self.slots - len(w))
        active = jnp.arange(self.slots) < len(w)
        return _model(jnp.pad(knots, spare), jnp.pad(w < 0, spare), active)

    def store(self, model: Model, neurons: int) -> ShallowReLU:
        return ShallowReLU(
            model.planes[:neurons, 1:],
            model.planes[:neurons, 0] * self.unit,
            model.coefficients[:neurons] * (self.frame.deviation / self.unit),
            model.affine[0] * self.frame.deviation + self.frame.mean,
        )

    def fit(self, model: Model, free: Bool[Array, ""], part: Part) -> Fit:
        del part
        nodes, faces_left, active = self._nodes(model)
        knots, widths = nodes[1:-1], jnp.diff(nodes)
        cell = cells_of(self.points, knots)
        right = (self.points - _at(nodes, cell)) / _at(widths, cell)
        left = 1 - right
        terms = [
            left**2,
            left * right,
            right**2,
            left * self.values,
            right * self.values,
        ]
        ll, lr, rr, lv, rv = jax.ops.segment_sum(
            self.weights[:, None] * jnp.stack(terms, axis=1), cell, len(widths)
        ).T
        # A faint penalty on differences carries the spline across empty cells.
        eps = float(jnp.finfo(nodes.dtype).eps)
        mass = _to_nodes(ll, rr)
        tie = 4 * eps * (mass[:-1] + mass[1:] + 1 / len(self.points))
        facing = jnp.pad(faces_left.astype(nodes.dtype), 1, constant_values=(1, 0))
        cells = jnp.stack(
            [ll + tie, lr - tie, rr + tie, lv, rv, -jnp.diff(facing) / widths]
        )
        ll, lr, rr, lv, rv, rule = cells
        mass = _to_nodes(ll, rr)
        heights, force, compliance = _solve(
            mass, lr, _to_nodes(lv, rv), _to_nodes(-rule, rule), free
        )

        low, high = _ends(self.frame, self.unit)
        kinks = jnp.diff(jnp.diff(heights) / widths)
        coefficients = jnp.where(
            jnp.where(faces_left, knots <= low, knots >= high), 0, kinks
        )
        # On the far left the network is the constant, the linear term, and the neurons
        # that face left.
        turned = jnp.where(faces_left, kinks, 0)
        levers = jnp.stack([nodes[0] - knots, jnp.ones_like(knots)])
        start = jnp.stack([heights[0], (heights[1] - heights[0]) / widths[0]])
        model = _model(knots, faces_left, active)._replace(
            coefficients=coefficients, affine=start + dot(levers, turned)
        )
        errors = (
            self.values - left * _at(heights, cell) - right * _at(heights[1:], cell)
        )
        # Large coefficients cancel in the user's network, which the spline hides.
        loss = jnp.sum(jnp.append(self.weights * errors**2, (eps * coefficients) ** 2))
        # Dropping a knot, with its neighbours held, takes away one hat function.
        bump = kinks / (1 / widths[:-1] + 1 / widths[1:])
        worth = jnp.where((low < knots) & (knots < high), bump**2 * mass[1:-1], 0)
        start, end = heights[:-1], heights[1:]
        to_start = lv - ll * start - lr * end + force * rule
        to_end = rv - lr * start - rr * end - force * rule
        moments = jnp.stack([widths, ll, lr, rr, rule, end - start, to_start, to_end])
        worth = jnp.where(active, worth, jnp.inf)
        return Fit(model, loss, worth, 1 / compliance[None], moments)

    def move(
        self, fit: Fit, free: Bool[Array, ""], damping: Float[Array, ""]
    ) -> tuple[Model, Float[Array, ""]]:
        # The unknowns are the changes at the two ends of each cell, and the damping is
        # a spring across each knot.
        widths, ll, lr, rr, rule, rise, to_start, to_end = fit.moments
        spring = (damping + 64 * float(jnp.finfo(ll.dtype).eps)) * (rr[:-1] + ll[1:])
        before, after = jnp.pad(spring, (1, 0)), jnp.pad(spring, (0, 1))
        gradient = _interleave(to_start, to_end)
        step, _, _ = _solve(
            _interleave(ll + before, rr + after),
            _interleave(lr, -after)[:-1],
            gradient,
            _interleave(-rule, rule),
            free,
        )
        start, end = step.reshape(-1, 2).T
        kinks = jnp.diff((rise + end - start) / widths)
        shift = jnp.where(kinks == 0, 0, (end[:-1] - start[1:]) / kinks)
        # Far past the next knot, the linear model says nothing.
        reach = 0.9 * jnp.maximum(widths[:-1], widths[1:])
        knots, faces_left = _knots(fit.model)
        knots += jnp.clip(shift, -reach, reach)
        return _model(knots, faces_left, fit.model.active), dot(step, gradient)

    def grow(
        self, model: Model, points: Array, picks: Array, draws: Array, boldness: Array
    ) -> Model:
        # Many swaps at once are quick far from the best fit, and few are safe near it.
        spare = jnp.sum(~model.active).astype(draws.dtype)
        count = 2 + jnp.ceil(spare ** (1 - 0.8 * boldness))
        rank = jnp.arange(self.slots, dtype=draws.dtype)[::-1]
        picks = picks[::-1]
        beside = jnp.clip(
            picks + jnp.where(draws[:, 0] < 0.5, -1, 1), 0, len(points) - 1
        )
        here, there = _at(self.points, picks), _at(self.points, beside)
        knots, faces_left = _knots(model)
        knots = jnp.where(model.active, knots, here + draws[:, 1] * (there - here))
        return _model(knots, faces_left, model.active | (rank < count))

    def prune(self, fit: Fit, excess: Int[Array, ""], thin: Bool[Array, ""]) -> Model:
        cheap = jnp.argsort(jnp.argsort(fit.worth)).astype(jnp.int32) < excess
        # A knot's worth counts on its neighbours, so thinning keeps one of each pair.
        padded = jnp.pad(cheap, 1)
        spared = thin & (np.arange(self.slots) % 2 == 1) & (padded[:-2] | padded[2:])
        return fit.model._replace(active=fit.model.active & (~cheap | spared))

    def linear_neuron(self, slope: Float[Array, " 1"]) -> tuple[Array, Array]:
        low, _ = _ends(self.frame, self.unit)
        return jnp.stack([self.gap - low, jnp.ones_like(low)]), slope[0]

    def _nodes(self, model: Model) -> tuple[Array, Array, Array]:
        """The knots sorted, kept apart and near the points, between two end nodes."""
        knots, faces_left = _knots(model)
        low, high = _ends(self.frame, self.unit)
        rank = jnp.arange(self.slots, dtype=knots.dtype)
        margin = 1 / self.slots + self.gap
        reach = margin * (1 + rank / self.slots)
        knots = jnp.clip(knots, low - reach, high + reach)
        # Idle slots wait to the right of everything, as dead neurons.
        knots = jnp.where(model.active, knots, high + 2 * margin + reach)
        knots, faces_left, active = jax.lax.sort(
            (knots, faces_left & model.active, model.active), num_keys=1
        )

        def clear_of(last: Array, knot: Array) -> tuple[Array, Array]:
            knot = jnp.maximum(knot, last + self.gap)
            return knot, knot

        first = low - 3 * margin
        last, knots = jax.lax.scan(clear_of, first, knots)
        nodes = jnp.concatenate([first[None], knots, (last + margin)[None]])
        return nodes, faces_left, active


def _ends(frame: Frame, unit: Array) -> tuple[Array, Array]:
    centre, radius = frame.centre[0], frame.radius[0]
    return (centre - radius) / unit, (centre + radius) / unit


def _model(knots: Array, faces_left: Array, active: Array) -> Model:
    signs = jnp.where(faces_left, -1, 1).astype(knots.dtype)
    planes = jnp.stack([-signs * knots, signs], axis=1)
    return Model(planes, jnp.zeros_like(knots), jnp.zeros(2, knots.dtype), active)


def _knots(model: Model) -> tuple[Float[Array, " slots"], Bool[Array, " slots"]]:
    biases, signs = model.planes.T
    return -signs * biases, signs < 0


def _at(array: Array, index: Array) -> Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _to_nodes(start: Array, end: Array) -> Array:
    """Add up what the cells give to the nodes at their two ends."""
    return jnp.pad(start, (0, 1)) + jnp.pad(end, (1, 0))


def _interleave(start: Array, end: Array) -> Array:
    return jnp.stack([start, end], axis=1).ravel()


@one_at_a_time
def _solve(
    diagonal: Array, off_diagonal: Array, right_side: Array, rule: Array, free: Array
) -> tuple[Array, Array, Array]:
    """Minimise ½xᵀAx − right_side·x, subject to rule·x = 0 unless `free`.

    Returns x, the Lagrange multiplier, and ruleᵀA⁻¹rule.
    """
    solutions = jax.lax.linalg.tridiagonal_solve(
        jnp.pad(off_diagonal, (1, 0)),
        diagonal,
        jnp.pad(off_diagonal, (0, 1)),
        jnp.stack([right_side, rule], axis=1),
    ).T
    breach, compliance = dot(solutions, rule)
    force = jnp.where(free, 0, breach / compliance)
    return solutions[0] - force * solutions[1], force, compliance
