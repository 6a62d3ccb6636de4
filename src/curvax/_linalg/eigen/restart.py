"""The decisions of block Lanczos: when to test, restart, filter, probe and stop.

Everything here works on small arrays and has no branches, so that it runs in NumPy as
well as under a JAX trace.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._workarounds import dot
from .base import Pairs, Tolerance, nothing_hidden
from .chebyshev import Filter, filter_for, no_filter
from .krylov import Order
from .ritz import leading_eigh, magnitude

# Steps from a fresh start after which the spectrum is surveyed for a better filter.
_SURVEY_STEPS = 12


class _Plan(NamedTuple):
    filter: Filter
    wanted: Float[Array, ""]  # the share of the start that the filter has to keep
    surveying: Bool[Array, ""]
    seen: Int[Array, ""]  # random vectors so far: the copies that can have been seen
    locked: Float[Array, " k"]  # the eigenvalues before the last fresh block


class _Ritz(NamedTuple):
    """The Ritz pairs of p(A), and the eigenvalues and residuals in A of the first."""

    values: Float[Array, " m"]
    rotation: Float[Array, "m m"]
    coupling: Float[Array, "m b"]
    residual_norms: Float[Array, " m"]
    eigenvalues: Float[Array, " k"]
    bounds: Float[Array, " k+1"]


class State(NamedTuple):
    order: Order
    plan: _Plan
    pairs: Pairs  # whose `rows` are coefficients in the basis
    steps: Int[Array, ""]
    restarts: Int[Array, ""]
    stop: Bool[Array, ""]


@dataclass(frozen=True)
class Policy:
    """Turns the projection that one order left into the next order."""

    xp: Any  # `numpy` or `jax.numpy`
    k: int
    n: int
    b: int  # the block size
    m: int  # the basis size
    max_steps: int
    tolerance: Tolerance
    warm: bool

    @property
    def keep(self) -> int:
        return (self.m + self.k) // 2

    @property
    def survey_at(self) -> int:
        return min(_SURVEY_STEPS, self.m // self.b) * self.b

    def first(self, dtype: np.dtype) -> State:
        xp, k, b, m = self.xp, self.k, self.b, self.m
        zero, count, no = xp.zeros((), dtype), xp.int32(0), xp.asarray(False)
        # A warm start lies almost wholly along the wanted eigenvectors.
        plan = self._first_plan(zero + (0.99 if self.warm else (1.5 * k + 10) / self.n))
        order = Order(
            rotate=no,
            rotation=xp.zeros((self.keep + b, m + b), dtype),
            draw=count + 1,
            begin=count,
            end=self._next_test(count, count, plan),
            filter=plan.filter,
            measure=no,
            projection=xp.zeros((m, m + b), dtype),
        )
        blank, rows = xp.zeros(k, dtype), xp.zeros((k, m + b), dtype)
        pairs = Pairs(blank, rows, blank, count, zero, zero, no)
        return State(order, plan, pairs, count, count, no)

    def decide(self, state: State, projection: Float[Array, "m m+b"]) -> State:
        order = state.order
        made = order.end - order.begin
        products = state.pairs.products + made * order.filter.degree
        now = state._replace(
            order=order._replace(projection=projection),
            pairs=state.pairs._replace(products=products),
            steps=state.steps + made // self.b,
        )
        new = self._select(order.measure, self._measured(now), self._extended(now))
        return jax.tree.map(lambda x, old: self.xp.asarray(x, old.dtype), new, state)

    def _extended(self, state: State) -> State:
        """After Lanczos steps: go on, restart in one of four ways, or finish."""
        xp, k, b, m = self.xp, self.k, self.b, self.m
        order, plan, count = state.order, state.plan, state.order.end
        ritz = self._ritz(order)
        pairs = self._pairs(state, ritz)
        converged = self._converged(plan, ritz, pairs.scale) & (count >= k + 2 * b)
        probe = converged & self._may_lack_copies(plan, ritz, pairs.scale)
        pairs = pairs._replace(finished=converged & ~probe)
        broken = self.tolerance.broken(pairs)
        ended = pairs.finished | ((state.steps >= self.max_steps) & (count >= k))

        better = self._survey(count, plan, ritz)
        refilter = plan.surveying & (count == self.survey_at) & ~converged
        refilter &= better.degree >= xp.maximum(2 * plan.filter.degree, 5)
        refilter &= self._is_spread(order, ritz)
        full = count + b > m
        narrow = full & plan.filter.active & (ritz.values[k] <= 1) & ~converged

        # A thick restart keeps the leading Ritz vectors, and the block after them.
        keep = self.keep
        next_block = self._range(m + b)[None] == (count + self._range(b))[:, None]
        rotation = xp.pad(ritz.rotation[:keep], ((0, 0), (0, b)))
        rotation = xp.concat([rotation, next_block.astype(rotation.dtype)])
        coupling = xp.where(probe, 0, ritz.coupling[:keep])  # A probe drops the block.
        arrow = xp.concat([xp.diag(ritz.values[:keep]), coupling], axis=1)
        arrow = xp.pad(arrow, ((0, m - keep), (0, m - keep)))
        order = order._replace(
            rotate=full | converged | ended,
            rotation=rotation,
            draw=0,
            begin=xp.where(full, keep, count),
            projection=xp.where(full | probe, arrow, order.projection),
        )
        plan = plan._replace(surveying=plan.surveying & (count < self.survey_at))
        state = state._replace(
            order=order,
            plan=plan,
            pairs=pairs,
            restarts=state.restarts + full.astype(count.dtype),
        )

        probing = plan._replace(surveying=False, seen=plan.seen + b)
        probing = probing._replace(locked=ritz.eigenvalues)
        filtering = plan._replace(filter=better, surveying=True)
        wider = self._first_plan(4 * plan.wanted)
        new = self._select(narrow, self._afresh(state, wider), state)
        new = self._select(refilter, self._afresh(state, filtering), new)
        new = self._select(probe, self._afresh(state, probing, k), new)
        new = self._scheduled(new)

        # The recurrence knows its residuals only if it ran on A, dropped nothing, and
        # gathered little rounding. Otherwise they cost k products.
        drift = (state.restarts + 4).astype(pairs.scale.dtype) * self.tolerance.eps
        drift = drift * pairs.scale + pairs.asymmetry
        known = self._is_plain(plan) & (drift <= self.tolerance(pairs.scale) / 2)
        last = state._replace(
            order=order._replace(
                begin=0,
                end=-(-k // b) * b,
                filter=no_filter(xp, drift.dtype),
                measure=True,
            ),
            pairs=pairs._replace(residual_norms=pairs.residual_norms + drift),
            stop=known | broken,
        )
        return self._select(ended | broken, last, new)

    def _measured(self, state: State) -> State:
        """After a product with each Ritz vector: finish, or drop an inexact filter."""
        xp, k = self.xp, self.k
        images = state.order.projection[:k]
        own = xp.eye(*images.shape, dtype=bool)
        values = xp.diagonal(images)
        residual_norms = self._norms(xp.where(own, 0, images))
        place = xp.argsort(-values, stable=True)
        pairs = state.pairs._replace(
            values=values[place],
            rows=own[place].astype(values.dtype),
            residual_norms=residual_norms[place],
        )
        inexact = xp.max(residual_norms) > self.tolerance(pairs.scale, floor=100)
        inexact &= pairs.finished & state.plan.filter.active
        unfiltered = self._first_plan(state.plan.wanted + 1)
        return self._select(
            inexact,
            self._scheduled(self._afresh(state, unfiltered)),
            state._replace(pairs=pairs, stop=True),
        )

    def _first_plan(self, wanted: Float[Array, ""]) -> _Plan:
        xp, dtype = self.xp, wanted.dtype
        locked = xp.full(self.k, -xp.inf, dtype)
        yes = xp.asarray(True)
        return _Plan(no_filter(xp, dtype), wanted, yes, xp.int32(self.b), locked)

    def _afresh(self, state: State, plan: _Plan, kept: int = 0) -> State:
        """Go on from a random block, after the first `kept` Ritz vectors."""
        order = state.order._replace(
            rotate=kept > 0,
            draw=state.steps + 1,
            begin=kept,
            filter=plan.filter,
            measure=False,
        )
        return state._replace(order=order, plan=plan)

    def _scheduled(self, state: State) -> State:
        end = self._next_test(state.order.begin, state.steps, state.plan)
        return state._replace(order=state.order._replace(end=end))

    def _next_test(self, begin: Array, steps: Array, plan: _Plan) -> Int[Array, ""]:
        """A test is an `eigh` of the full size, so large or long runs get few."""
        xp, b = self.xp, self.b
        stride = xp.minimum(
            1 + self.m // (32 * b) + steps // 32, self.max_steps - steps
        )
        stride = xp.maximum(xp.maximum(stride, 1), 2 - (begin - self.k) // b)
        end = begin + b * xp.minimum(stride, (self.m - begin) // b)
        return xp.where(plan.surveying, xp.minimum(end, self.survey_at), end)

    def _ritz(self, order: Order) -> _Ritz:
        k, count = self.k, order.end
        values, rotation = leading_eigh(order.projection[:, : self.m], count)
        times: Any = np.matmul if self.xp is np else dot
        coupling = times(rotation, order.projection[:, count + self._range(self.b)])
        residual_norms = self._norms(coupling)
        eigenvalues = order.filter.invert(values[:k])
        bounds = order.filter.residual_bounds(values[: k + 1], residual_norms[: k + 1])
        return _Ritz(values, rotation, coupling, residual_norms, eigenvalues, bounds)

    def _pairs(self, state: State, ritz: _Ritz) -> Pairs:
        xp, k, pairs = self.xp, self.k, state.pairs
        largest = xp.max(xp.abs(ritz.values))
        largest = xp.where(state.plan.filter.active, ritz.eigenvalues[0], largest)
        square = state.order.projection[:, : self.m]
        used = self._range(self.m) < state.order.end
        shown = used[:, None] & used[None] & self._is_plain(state.plan)
        skew = xp.max(xp.where(shown, xp.abs(square - square.T), 0))
        return pairs._replace(
            values=ritz.eigenvalues,
            rows=xp.pad(ritz.rotation[:k], ((0, 0), (0, self.b))),
            residual_norms=ritz.bounds[:k],
            scale=xp.maximum(pairs.scale, xp.abs(largest)),
            asymmetry=xp.maximum(pairs.asymmetry, skew),
        )

    def _is_plain(self, plan: _Plan) -> Bool[Array, ""]:
        """Whether the projection is that of A itself, with no residual dropped."""
        return ~plan.filter.active & (plan.seen == self.b)

    def _converged(self, plan: _Plan, ritz: _Ritz, scale: Array) -> Bool[Array, ""]:
        xp, k = self.xp, self.k
        goal = self.tolerance(scale, floor=2) / 2
        shares = xp.where(ritz.bounds == 0, 0, ritz.bounds / goal)
        # Only a random start is sure to have met every eigenvector.
        # A warm one has had its noise amplified all the while, so it is enough that
        # the pair which grew from that stands clear.
        clear = 100 * ritz.residual_norms[k] <= ritz.values[k - 1] - ritz.values[k]
        complete = (plan.seen == self.b) & (clear | (not self.warm))
        complete |= nothing_hidden(ritz.values, ritz.residual_norms, k, self.n)
        # The residuals meet the goal together, so that it still holds if copies that
        # are found later mix with these vectors.
        return (xp.sum(shares[:k] ** 2) <= 1) & (complete | (shares[k] <= 1))

    def _may_lack_copies(
        self, plan: _Plan, ritz: _Ritz, scale: Array
    ) -> Bool[Array, ""]:
        """Whether an eigenvalue above the last has as many copies as could be seen."""
        xp, k = self.xp, self.k
        values, bounds = ritz.eigenvalues, ritz.bounds[:k]
        rounding = 100 * self.tolerance.eps * scale
        tolerance = self.tolerance(scale, floor=100)
        end = xp.minimum(self._range(k) + plan.seen - 1, k - 1)
        alike = values - values[end] <= 20 * (bounds + bounds[end]) + rounding
        matters = (self._range(k) + plan.seen <= k) & (values - values[-1] > tolerance)
        return xp.any(alike & matters) & xp.any(values - plan.locked > tolerance)

    def _survey(self, count: Array, plan: _Plan, ritz: _Ritz) -> Filter:
        """The sharpest filter that should let the wanted eigenvalues through.

        The Ritz values are the nodes of a Gauss quadrature for the start's spectral
        measure. The weights of those above a node are at most the mass above it.
        """
        xp, values, last = self.xp, ritz.values, count - 1
        weights = xp.mean(ritz.rotation[: self.survey_at, : self.b] ** 2, axis=1)
        above = xp.sum(xp.cumsum(weights) < plan.wanted, dtype=count.dtype)
        points = [
            values[last] - ritz.residual_norms[last],
            values[xp.minimum(above + self.b, last)],
            values[0] + ritz.residual_norms[0],
        ]
        lower, cut, upper = plan.filter.invert(xp.stack(points))
        if self.warm:  # Its mass ends at pair k, and the filter needs room below that.
            cut = cut - (upper - cut) / 2
        return filter_for(lower - 0.02 * (upper - lower), cut, upper)

    def _is_spread(self, order: Order, ritz: _Ritz) -> Bool[Array, ""]:
        """Whether the spectrum fills its range, as a filter has to assume.

        If it does, Lanczos's couplings tend to a quarter of the range. Smaller ones
        mean gaps or outliers, which the recurrence exploits and a filter cannot.
        """
        xp, end = self.xp, self.survey_at
        couplings = xp.diagonal(order.projection, self.b)[2 * end // 3 : end]
        typical = xp.exp(xp.mean(xp.log(xp.abs(couplings))))
        return typical >= 0.1 * (ritz.values[0] - ritz.values[end - 1])

    def _range(self, count: int) -> Int[Array, " count"]:
        return self.xp.arange(count, dtype=np.int32)

    def _norms(self, rows: Float[Array, "r c"]) -> Float[Array, " r"]:
        unit = magnitude(rows)
        return unit * self.xp.linalg.norm(rows / unit, axis=1)

    def _select[T](self, condition: Bool[Array, ""], yes: T, no: T) -> T:
        def pick(a: Array, b: Array) -> Array:
            return a if a is b else self.xp.where(condition, a, b)

        return jax.tree.map(pick, yes, no)
