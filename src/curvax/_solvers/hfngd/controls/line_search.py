"""The paper's Algorithm 2: damping from the loss, PCG and a line search."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ...._checks import check_count, check_setting
from ..model import Model, Scalar, Unknowns
from ..parts import AbstractCurvature, AbstractStepControl, Flag, Report

_GOLDEN = (3 - 5**0.5) / 2
_REFINEMENTS = 8


class LineSearchControl(AbstractStepControl):
    """Solve (G + μI)s = ∇L, then search the step −ηs over η in [0, 1].

    Both μ and the relative tolerance of CG are min(`cap`, L), where L = ½‖r‖².

    **Arguments:**

    - `cap`: the paper takes 1 for Kovasznay flow and 1e-5 elsewhere.
    - `max_cg_steps`: where CG is cut off. The paper gives no value.
    """

    cap: float = 1e-5
    max_cg_steps: int = 1000

    def __check_init__(self) -> None:
        check_setting("cap", self.cap, self.cap > 0, "a damping > 0")
        check_count(self.max_cg_steps, "max_cg_steps")

    def prepare(
        self, model: Model, state: None, columns: Unknowns
    ) -> tuple[Unknowns, Scalar]:
        return jnp.ones_like(columns), jnp.minimum(self.cap, model.size**2 / 2)

    def step(
        self, model: Model, curvature: AbstractCurvature, state: None
    ) -> tuple[Report, None]:
        damping = curvature.first_damping
        factor = curvature.factor(damping)
        rtol = jnp.maximum(damping, model.eps)
        solve = curvature.solve(
            factor, model.residual, rtol, self.max_cg_steps, euclidean=True
        )
        length, ratio = _search(
            lambda length: model.loss_ratio(model.evaluate(length * solve.x)),
            jnp.asarray(model.eps, damping.dtype),
        )
        accepted = ratio < 1
        report = Report(
            length * solve.x,
            ratio,
            accepted,
            factor._replace(data=None),
            solve,
            exact=jnp.array(True),
            refused=~accepted,
            cg_steps=solve.steps,
            products=solve.steps,
        )
        return report, None


class _Bracket(NamedTuple):
    low: Scalar
    best: Scalar
    high: Scalar
    value: Scalar


def _search(f: Callable[[Scalar], Scalar], shortest: Scalar) -> tuple[Scalar, Scalar]:
    """A local minimum of `f` on [0, 1], where f(0) = 1, and the value there."""

    def unbracketed(now: _Bracket) -> Flag:
        return (now.low == 0) & (now.best > shortest)

    def halve(now: _Bracket) -> _Bracket:
        length = now.best / 2
        value = f(length)
        onward = _Bracket(now.low, length, jnp.minimum(now.best, 1), value)
        passed = (now.value < 1) & (value >= now.value)
        return jax.lax.cond(passed, lambda: now._replace(low=length), lambda: onward)

    def refine(_: int, now: _Bracket) -> _Bracket:
        left = now.best - now.low > now.high - now.best
        length = now.best + _GOLDEN * (jnp.where(left, now.low, now.high) - now.best)
        value = f(length)
        better = value < now.value
        loser = jnp.where(better, now.best, length)
        return _Bracket(
            jnp.where(left == better, now.low, loser),
            jnp.where(better, length, now.best),
            jnp.where(left == better, loser, now.high),
            jnp.minimum(value, now.value),
        )

    one = jnp.ones_like(shortest)
    start = _Bracket(0 * one, 2 * one, one, jnp.inf * one)
    bracket = jax.lax.while_loop(unbracketed, halve, start)
    found = jax.lax.fori_loop(0, _REFINEMENTS, refine, bracket)
    return found.best, found.value
