"""Orthogonal iteration with Rayleigh-Ritz steps."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..._checks import check_count
from ..._operators.products import products
from ..._trees import dtype_of, flat_mv
from ..._workarounds import dot, qr
from .base import AbstractEigensolver, Pairs, nothing_hidden
from .recurrence import single_run
from .ritz import sweep

# Lanczos steps spent on finding the bottom of a spectrum that may be negative.
_BOTTOM_STEPS = 20


class _State(NamedTuple):
    rows: Float[Array, "m n"]
    shift: Float[Array, ""]
    steps: Int[Array, ""]
    pairs: Pairs


class OrthogonalIteration(AbstractEigensolver):
    """The top k eigenpairs by orthogonal iteration on m = k + `oversample` vectors.

    It succeeds when ‖Av − λv‖ ≤ atol + rtol·‖A‖ for every pair. A step costs m products
    and shrinks the error by λ_{m+1}/λ_k, so this suits a spectrum that decays, with a
    good warm start; otherwise `Lanczos` is faster. An operator that is not tagged
    positive semidefinite is shifted by the bottom of its spectrum, at 20 products.
    The memory is about 5m vectors.

    **Arguments:**

    - `rtol`, `atol`: the tolerances. The default `rtol` is eps^(2/3): 4e-11 in float64
        and 2e-5 in float32.
    - `max_steps`: the step cap. The default is 10,000.
    - `oversample`: the default is 8 + k/2.
    """

    rtol: float | None = None
    atol: float = 0.0
    max_steps: int | None = None
    oversample: int | None = None

    _copies: ClassVar[int] = 5

    def __check_init__(self) -> None:
        if self.oversample is not None:
            check_count(self.oversample, "oversample")

    def _basis_size(self, k: int) -> int:
        return k + int(self.oversample or 8 + k // 2)

    @eqx.filter_jit
    def _iterate(
        self,
        operator: lx.AbstractLinearOperator,
        k: int,
        key: PRNGKeyArray,
        start: Float[Array, "k n"] | None,
    ) -> Pairs:
        mv, dtype = flat_mv(operator), dtype_of(operator.in_structure())
        m, n = self._basis_size(k), operator.in_size()
        tolerance = self._tolerance(operator)
        rows = jax.random.uniform(key, (m, n), dtype, -1, 1)
        zero, no = jnp.zeros((), dtype), jnp.array(False)
        shift, scale, spent = zero, zero, 0
        if not lx.is_positive_semidefinite(operator):
            spent = min(_BOTTOM_STEPS, n)
            values, _ = single_run(mv, rows[0], spent, spent, jax.random.split(key)[0])
            shift, scale = -values[-1], jnp.max(jnp.abs(values))
        if start is not None:
            rows = rows.at[:k].set(start)

        def step(state: _State) -> _State:
            images = products(operator, state.rows)
            new = sweep(state.rows, images + state.shift * state.rows)
            values = new.values - state.shift
            scale = jnp.maximum(state.pairs.scale, jnp.max(jnp.abs(values)))
            goal = tolerance(scale, floor=16)
            finished = jnp.max(new.residual_norms[:k]) <= goal
            # The iteration favours magnitude, which is the right order only above 0.
            finished &= new.values[k - 1] >= -goal
            if start is not None:
                finished &= (new.residual_norms[k] <= goal) | nothing_hidden(
                    values, new.residual_norms, k, n
                )
            skew = dot(state.rows[0], images[1]) - dot(state.rows[1], images[0])
            pairs = Pairs(
                values[:k],
                new.vectors[:k],
                new.residual_norms[:k],
                state.pairs.products + m,
                scale,
                jnp.abs(skew),
                finished,
            )
            shift = jnp.maximum(state.shift, -values[-1])
            return _State(new.next_rows, shift, state.steps + 1, pairs)

        def unfinished(state: _State) -> Bool[Array, ""]:
            ended = state.pairs.finished | tolerance.broken(state.pairs)
            return ~ended & (state.steps < (self.max_steps or 10_000))

        rows, blank = qr(rows.T)[0].T, jnp.zeros(k, dtype)
        pairs = Pairs(blank, rows[:k], blank, jnp.int32(spent), scale, zero, no)
        state = _State(rows, shift, jnp.int32(0), pairs)
        return jax.lax.while_loop(unfinished, step, state).pairs
