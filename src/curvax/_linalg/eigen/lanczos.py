"""Block Lanczos with thick restarts."""

from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..._checks import check_count
from ..._trees import binary_scale, dtype_of, flat_mv, norm
from .base import AbstractEigensolver, Pairs, is_skewed, nothing_hidden, precision
from .chebyshev import Filter, filter_for, no_filter
from .recurrence import next_block
from .ritz import leading_eigh

T = TypeVar("T")

# Steps from a fresh start after which the spectrum is surveyed for a better filter.
_SURVEY_STEPS = 12
# The share of random noise in a warm start, from which a missed eigenvector can grow.
_WARM_NOISE = 1e-3


class Lanczos(AbstractEigensolver):
    """The top k eigenpairs by block Lanczos, reorthogonalised and thick-restarted.

    It succeeds when ‖Av − λv‖ ≤ atol + rtol·‖A‖ for every pair. A spectrum that decays
    takes little more than k products. Where the wanted eigenvalues crowd the top, the
    iteration moves to a Chebyshev polynomial of A, which saves reorthogonalisation.
    A block sees no more copies of an eigenvalue than it has vectors, so whenever that
    many turn up, a fresh random block looks for more.

    The memory is about 4k vectors, or k + 50 blocks if that is more, however many
    restarts there are.

    **Arguments:**

    - `rtol`, `atol`: the tolerances. The default `rtol` is eps^(2/3): 4e-11 in float64
        and 2e-5 in float32.
    - `max_steps`: the cap on block steps, which is raised to what k pairs need. The
        default is 1,000 plus ten times the operator's size.
    - `block_size`: the default is 2 up to k = 32, and 4 beyond.
    - `basis_size`: the vectors held at once. The default is 2k, or k + 16 blocks if
        that is more.
    - `vectorise`: whether to multiply a block under `vmap`. That suits a dense matrix
        or an accelerator; on a CPU most matrix-free operators are faster without.
    """

    rtol: float | None = None
    atol: float = 0.0
    max_steps: int | None = None
    block_size: int | None = None
    basis_size: int | None = None
    vectorise: bool = False

    def __check_init__(self) -> None:
        for name in ("block_size", "basis_size"):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), name)

    def _block_size(self, k: int) -> int:
        return int(self.block_size or (2 if k <= 32 else 4))

    def _basis_size(self, k: int) -> int:
        block = self._block_size(k)
        size = int(self.basis_size or max(2 * k, k + 16 * block))
        if size < k + 4 * block:
            raise ValueError(
                f"`basis_size` is {size}, which leaves no room to restart. Pass at "
                f"least {k + 4 * block}, which is k and four blocks."
            )
        return size + block  # The block that comes next is held too.

    def _iterate(
        self,
        operator: lx.AbstractLinearOperator,
        k: int,
        key: PRNGKeyArray,
        start: Float[Array, "k n"] | None,
    ) -> Pairs:
        return _Driver(self, operator, k, key, start).run()


class _Krylov(NamedTuple):
    """p(A)·basis = projection·[basis; block], on the first `count` rows."""

    basis: Float[Array, "m n"]
    projection: Float[Array, "m m+b"]
    block: Float[Array, "b n"]
    count: Int[Array, ""]
    fresh: Bool[Array, ""]  # whether `block` is yet to be orthonormalised
    steps: Int[Array, ""]
    products: Int[Array, ""]


class _Plan(NamedTuple):
    filter: Filter
    wanted: Float[Array, ""]  # the share of the start that the filter has to keep
    surveying: Bool[Array, ""]
    seen: Int[Array, ""]  # random vectors so far: the copies that can have been seen
    locked: Float[Array, " k"]  # the eigenvalues before the last fresh block


class _Ritz(NamedTuple):
    """The Ritz pairs of p(A), and what they say of A."""

    values: Float[Array, " m"]
    rotation: Float[Array, "m m"]
    coupling: Float[Array, "m b"]
    residual_norms: Float[Array, " m"]
    eigenvalues: Float[Array, " k"]
    bounds: Float[Array, " k"]
    scale: Float[Array, ""]
    asymmetry: Float[Array, ""]
    converged: Bool[Array, ""]
    broken: Bool[Array, ""]
    better: Filter
    refilter: Bool[Array, ""]


class _State(NamedTuple):
    krylov: _Krylov
    plan: _Plan
    pairs: Pairs
    cycles: Int[Array, ""]
    stop: Bool[Array, ""]


def _select(condition: Bool[Array, ""], yes: T, no: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


class _Driver:
    """One solve. A cycle extends the basis until something happens, and restarts."""

    def __init__(
        self,
        solver: Lanczos,
        operator: lx.AbstractLinearOperator,
        k: int,
        key: PRNGKeyArray,
        start: Float[Array, "k n"] | None,
    ):
        self.solver, self.operator, self.key, self.start = solver, operator, key, start
        self.mv = eqx.filter_jit(flat_mv(operator))  # Traced once, used twice.
        self.dtype, self.eps = dtype_of(operator.in_structure()), precision(operator)
        self.k, self.n, self.b = k, operator.in_size(), solver._block_size(k)
        self.m = solver._basis_size(k) - self.b
        self.keep = (self.m + k) // 2
        self.max_steps = min(solver.max_steps or 1000 + 10 * self.n, 2**30)
        self.survey_at = min(_SURVEY_STEPS, self.m // self.b) * self.b

    def run(self) -> Pairs:
        k, n, b, m = self.k, self.n, self.b, self.m
        zeros = lambda *shape: jnp.zeros(shape, self.dtype)  # noqa: E731
        zero, yes, no = jnp.int32(0), jnp.array(True), jnp.array(False)
        # A warm start lies almost wholly along the wanted eigenvectors.
        wanted = (1.5 * k + 10) / n if self.start is None else 0.99
        state = _State(
            _Krylov(zeros(m, n), zeros(m, m + b), zeros(b, n), zero, yes, zero, zero),
            self.first_plan(zeros() + wanted),
            Pairs(zeros(k), zeros(0), zeros(k), zero, zeros(), zeros(), no),
            zero,
            no,
        )
        krylov, _, pairs, *_ = jax.lax.while_loop(lambda s: ~s.stop, self.cycle, state)
        order = jnp.argsort(-pairs.values)
        return pairs._replace(
            values=pairs.values[order],
            rows=krylov.basis[order],
            residual_norms=pairs.residual_norms[order],
        )

    def first_plan(self, wanted: Float[Array, ""]) -> _Plan:
        locked = jnp.full(self.k, -jnp.inf, self.dtype)
        surveying, seen = jnp.array(True), jnp.int32(self.b)
        return _Plan(no_filter(self.dtype), wanted, surveying, seen, locked)

    def cycle(self, state: _State) -> _State:
        k, b, plan = self.k, self.b, state.plan
        krylov, ritz = self.extend(state)
        tolerance = self.solver._tolerance(self.operator, ritz.scale)
        gave_up = ritz.broken | self.out_of_steps(krylov)
        refilter = ritz.refilter & ~gave_up
        probe = ritz.converged & self.may_lack_copies(plan, ritz, tolerance)
        finished = ritz.converged & ~probe

        basis = jax.lax.fori_loop(  # A loop, since `cond` would copy the basis.
            0,
            jnp.where(refilter, 0, 1),
            lambda _, x: x.at[: self.keep].set(ritz.rotation[: self.keep] @ x),
            krylov.basis,
        )

        # The recurrence knows its residuals only if it ran on A, unbroken, and with
        # rounding well below the tolerance. Otherwise they cost k products.
        drift = (state.cycles + 4).astype(self.dtype) * self.eps * ritz.scale
        residual_norms = ritz.bounds + ritz.asymmetry + drift
        known = ~plan.filter.active & (plan.seen == b)
        known &= ritz.asymmetry + drift <= tolerance / 2
        count = jnp.where((finished | gave_up) & ~known, jnp.int32(k), 0)
        values, residual_norms = self.measure(
            basis, count, ritz.eigenvalues, residual_norms
        )
        products = krylov.products + count

        # A filter fails if it lets too few eigenvalues through, or costs accuracy.
        narrow = ~refilter & ~ritz.converged & (ritz.values[k] <= 1)
        floor = jnp.maximum(tolerance, 100 * self.eps * ritz.scale)
        inexact = finished & (jnp.max(residual_norms) > floor)
        failed = plan.filter.active & (narrow | inexact) & ~gave_up

        plan = plan._replace(surveying=refilter)
        plan = _select(refilter, plan._replace(filter=ritz.better), plan)
        probing = plan._replace(seen=plan.seen + b, locked=ritz.eigenvalues)
        plan = _select(probe, probing, plan)
        wider = self.first_plan(jnp.where(inexact, jnp.inf, 4 * plan.wanted))
        plan = _select(failed, wider, plan)

        count = jnp.where(probe, jnp.int32(k), self.keep)
        count = jnp.where(refilter | failed, 0, count)
        coupling = jnp.where(probe, 0, ritz.coupling)
        projection = jnp.pad(jnp.diag(ritz.values), ((0, 0), (0, b)))
        projection = projection.at[: self.keep, self.keep : self.keep + b].set(
            coupling[: self.keep]
        )
        krylov = krylov._replace(
            basis=basis,
            projection=projection,
            count=count,
            fresh=probe | refilter | failed,
            products=products,
        )
        pairs = state.pairs._replace(
            values=values,
            residual_norms=residual_norms,
            products=products,
            scale=ritz.scale,
            asymmetry=ritz.asymmetry,
            finished=finished,
        )
        stop = gave_up | (finished & ~failed)
        return _State(krylov, plan, pairs, state.cycles + 1, stop)

    def extend(self, state: _State) -> tuple[_Krylov, _Ritz]:
        """Take steps, with a test now and then, until there is cause to restart."""
        k, n, b, m = self.k, self.n, self.b, self.m
        krylov, plan = state.krylov, state.plan
        key = jax.random.fold_in(self.key, state.cycles)
        draws = jax.random.uniform(key, (b + 1, n + m + b), self.dtype, -1, 1)
        block, noise = draws[:b, :n], draws[b]
        if self.start is not None:
            warm = draws[:b, n : n + k] @ self.start
            warm += _WARM_NOISE * (k / n) ** 0.5 * block
            block = jnp.where(krylov.count == 0, warm, block)
        krylov = krylov._replace(block=jnp.where(krylov.fresh, block, krylov.block))

        def steps_then_test(carry: tuple) -> tuple:
            krylov, ritz, _ = carry
            # A test is an `eigh` of the full size, so a large basis gets few.
            until = jnp.maximum(krylov.count + 1 + m // 32, k + 2 * b)
            survey = plan.surveying & (krylov.count < self.survey_at)
            until = jnp.where(survey, jnp.minimum(until, self.survey_at), until)
            krylov = jax.lax.while_loop(
                lambda x: (x.count < until) & (x.count + b <= m),
                lambda x: self.step(x, plan.filter, noise),
                krylov,
            )
            ritz = self.test(krylov, plan, ritz.scale, ritz.asymmetry)
            full = krylov.count + b > m
            ended = ritz.converged | ritz.broken | self.out_of_steps(krylov)
            return krylov, ritz, full | ended | ritz.refilter

        scale, asymmetry = state.pairs.scale, state.pairs.asymmetry
        blank = jax.eval_shape(self.test, krylov, plan, scale, asymmetry)
        blank = jax.tree.map(jnp.zeros_like, blank)
        carry = krylov, blank._replace(scale=scale, asymmetry=asymmetry), False
        return jax.lax.while_loop(lambda c: ~c[2], steps_then_test, carry)[:2]

    def step(self, krylov: _Krylov, filter: Filter, noise: Array) -> _Krylov:
        """Add the block to the basis and find the next; a fresh one is only tidied."""
        basis, projection, block, count, fresh, steps, products = krylov
        basis = jax.lax.dynamic_update_slice_in_dim(basis, block, count, 0)
        apply = lambda row: filter.apply(self.mv, row, fresh)  # noqa: E731
        if self.solver.vectorise:
            images = jax.vmap(apply)(block)
        else:
            images = jax.lax.map(apply, block)
        taken = (~fresh).astype(jnp.int32)
        grown = count + taken * self.b
        block, along, coupling = next_block(basis, grown, images, noise)
        row = jnp.pad(along, ((0, 0), (0, self.b)))
        row = jax.lax.dynamic_update_slice_in_dim(row, coupling, grown, 1)
        projection = jax.lax.dynamic_update_slice_in_dim(projection, row, count, 0)
        products += taken * self.b * filter.degree
        return _Krylov(
            basis, projection, block, grown, jnp.array(False), steps + taken, products
        )

    def test(
        self, krylov: _Krylov, plan: _Plan, scale: Array, asymmetry: Array
    ) -> _Ritz:
        k, b, m, filter = self.k, self.b, self.m, plan.filter
        square = krylov.projection[:, :m]
        values, rotation = leading_eigh(square, krylov.count)
        coupling = rotation @ jax.lax.dynamic_slice_in_dim(
            krylov.projection, krylov.count, b, 1
        )
        unit = binary_scale(values)
        residual_norms = unit * jnp.linalg.norm(coupling / unit, axis=1)
        eigenvalues = filter.invert(values[:k])
        bounds = filter.residual_bounds(values[: k + 1], residual_norms[: k + 1])
        largest = jnp.where(filter.active, eigenvalues[0], jnp.max(jnp.abs(values)))
        scale = jnp.maximum(scale, jnp.abs(largest))

        # Only a run on A itself, from which nothing was dropped, shows A's symmetry.
        used = jnp.arange(m, dtype=jnp.int32) < krylov.count
        shown = used[:, None] & used[None, :] & ~filter.active & (plan.seen == b)
        skew = jnp.max(jnp.where(shown, jnp.abs(square - square.T), 0))
        asymmetry = jnp.maximum(asymmetry, skew)
        broken = ~jnp.isfinite(values[0]) | is_skewed(self.operator, asymmetry, scale)

        # The residuals are held to the tolerance together, so that it still holds if
        # copies that are found later mix with these vectors.
        goal = self.solver._tolerance(self.operator, scale) / 2
        goal = jnp.maximum(goal, self.eps * scale)
        shares = jnp.where(bounds == 0, 0, bounds / goal)
        converged = (jnp.sum(shares[:k] ** 2) <= 1) & (krylov.count >= k + 2 * b)
        random = (plan.seen == b) & (self.start is None)
        converged &= (
            random
            | (shares[k] <= 1)
            | nothing_hidden(values, residual_norms, k, self.n)
        )

        better = self.survey(krylov.count, plan, values, rotation, residual_norms)
        refilter = plan.surveying & (krylov.count == self.survey_at) & ~converged
        refilter &= better.degree >= jnp.maximum(2 * filter.degree, 5)
        return _Ritz(
            values,
            rotation,
            coupling,
            residual_norms,
            eigenvalues,
            bounds[:k],
            scale,
            asymmetry,
            converged,
            broken,
            better,
            refilter,
        )

    def survey(
        self,
        count: Array,
        plan: _Plan,
        values: Array,
        rotation: Array,
        residual_norms: Array,
    ) -> Filter:
        """The sharpest filter that should let the wanted eigenvalues through.

        The Ritz values are the nodes of a Gauss quadrature for the start's spectral
        measure. The weights of those above a node are at most the mass above it.
        """
        weights = jnp.mean(rotation[: self.survey_at, : self.b] ** 2, axis=1)
        above = jnp.sum(jnp.cumsum(weights) < plan.wanted, dtype=jnp.int32)
        last = count - 1
        cut = values[jnp.minimum(above + self.b, last)]
        ends = values[last] - residual_norms[last], values[0] + residual_norms[0]
        lower, cut, upper = plan.filter.invert(jnp.stack([ends[0], cut, ends[1]]))
        return filter_for(lower - 0.02 * (upper - lower), cut, upper)

    def out_of_steps(self, krylov: _Krylov) -> Bool[Array, ""]:
        return (krylov.steps >= self.max_steps) & (krylov.count >= self.k)

    def may_lack_copies(
        self, plan: _Plan, ritz: _Ritz, tolerance: Array
    ) -> Bool[Array, ""]:
        """Whether an eigenvalue above the last has as many copies as could be seen."""
        values, bounds = ritz.eigenvalues, ritz.bounds
        rounding = 100 * self.eps * ritz.scale
        tolerance = jnp.maximum(tolerance, rounding)
        end = jnp.arange(self.k, dtype=jnp.int32) + plan.seen - 1
        alike = values - values[end] <= 20 * (bounds + bounds[end]) + rounding
        matters = (end < self.k) & (values - values[-1] > tolerance)
        changed = jnp.any(values - plan.locked > tolerance)
        return jnp.any(alike & matters) & changed

    def measure(
        self, basis: Array, count: Array, values: Array, residual_norms: Array
    ) -> tuple[Array, Array]:
        """Replace the first `count` values and residuals by ones from products."""

        def one(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            row = basis[i]
            image = self.mv(row)
            value = row @ image / (row @ row)
            return carry[0].at[i].set(value), carry[1].at[i].set(
                norm(image - value * row)
            )

        return jax.lax.fori_loop(jnp.int32(0), count, one, (values, residual_norms))
