"""f(A)v ≈ ‖v‖·Q·f(T)·e₁, by as many Lanczos steps as a tolerance needs.

The first vectors of Q are kept and reorthogonalised, as many as cost no more than the
operator does. Past those the recurrence runs on three terms, which only delays f(T)e₁
(Musco, Musco and Sidford), and a second pass makes the vectors again.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..._operators.functions import Elementwise
from ..._trees import binary_scale, norm, reciprocal
from ..._workarounds import dot, eigh
from .quadrature import rounding_of
from .recurrence import Product, project

Scalar = Float[Array, ""]
Vector = Float[Array, " n"]
Count = Int[Array, ""]
Flag = Bool[Array, ""]

# The answer is first formed after so many steps, and then after each eighth more.
_FIRST_TEST = 8
# An error that falls only as 1/steps² is this many times the change between two tests.
_SAFETY = 4
# The least of the few sizes, each twice the last, at which T's `eigh` is compiled.
_LEAST_SIZE = 128


class Action(NamedTuple):
    value: Vector
    truncation: Scalar  # From how far the last eighth of the steps moved the value.
    rounding: Scalar  # How far rounding in A's eigenvalues could.
    asymmetry: Scalar  # The largest |uᵀAv − vᵀAu| in the kept vectors, over ‖T‖.
    steps: Count
    products: Count
    converged: Flag


class _Recurrence(NamedTuple):
    steps: Count
    before: Vector
    vector: Vector
    total: Vector  # The sum of the vectors so far, each times its coefficient.
    basis: Float[Array, "kept n"]
    diagonal: Float[Array, " most"]
    couplings: Float[Array, " most"]
    scale: Scalar
    asymmetry: Scalar
    exhausted: Flag


class _Round(NamedTuple):
    run: _Recurrence
    goal: Count
    coefficients: Float[Array, " most"]
    diagonal: Float[Array, " most"]  # That of the T which they come from.
    action: Action
    repeats: Flag
    done: Flag


def _step(
    mv: Product, coefficients: Array, eps: float, run: _Recurrence
) -> _Recurrence:
    j, vector = run.steps, run.vector
    image = mv(vector) - jnp.where(j > 0, run.couplings[j - 1], 0) * run.before
    alpha = dot(vector, image)
    basis = run.basis.at[j].set(vector, mode="drop")
    count = jnp.where(j < len(basis), j + 1, 0)
    (image,), along = project(basis, 0, count, (image - alpha * vector)[None])
    beta = jnp.linalg.norm(image)
    scale = jnp.maximum(run.scale, jnp.hypot(alpha, beta))
    return _Recurrence(
        j + 1,
        vector,
        image * reciprocal(beta),
        run.total + coefficients[j] * vector,
        basis,
        run.diagonal.at[j].set(jnp.where(jnp.isfinite(beta), alpha, jnp.nan)),
        run.couplings.at[j].set(beta),
        scale,
        jnp.maximum(run.asymmetry, jnp.max(jnp.abs(along))),
        ~(beta > 4 * eps * scale) | (count == len(vector)),
    )


def _coefficients(
    f: Elementwise, run: _Recurrence, rtol: float, eps: float
) -> tuple[Float[Array, " most"], Scalar, Flag]:
    """f(T)e₁; how far rounding in the eigenvalues moves it; and whether f is unseen.

    It is unseen if it is flat on the Ritz values, but not as far as they may yet move.
    """
    most, last = len(run.diagonal), run.steps - 1
    index = jnp.arange(most, dtype=last.dtype)
    # The unused rows are not coupled, and have an eigenvalue amid the others.
    diagonal = jnp.where(index <= last, run.diagonal, run.diagonal[0])
    couplings = jnp.where(index < last, run.couplings, 0)

    def at_size(size: int) -> Float[Array, "4 most"]:
        beside = jnp.diag(couplings[: size - 1], 1)
        nodes, vectors = eigh(jnp.diag(diagonal[:size]) + beside + beside.T)
        own = dot(vectors, jnp.where(vectors[0] == 0, 0, f(nodes) * vectors[0]))
        found = jnp.stack([own, nodes, vectors[0], vectors[last]])
        return jnp.pad(found, ((0, 0), (0, most - size)))

    doublings = (_LEAST_SIZE << i for i in range(most.bit_length()))
    sizes = sorted({min(size, most) for size in doublings})
    chosen = jnp.sum(jnp.asarray(sizes, last.dtype) <= last)
    branches = [functools.partial(at_size, size) for size in sizes]
    coefficients, nodes, first, final = jax.lax.switch(chosen, branches)

    nodes = jnp.where(first == 0, nodes[0], nodes)
    values, ends = f(nodes), jnp.stack([0, jnp.argmax(nodes)])
    rounding = norm((f(nodes + rounding_of(nodes, eps)) - values) * first)
    reach = 4 * run.couplings[last] * jnp.abs(final[ends])
    beyond = f(nodes[ends] + reach.at[0].multiply(-1))
    flat = rtol * jnp.max(jnp.abs(values))
    unseen = (jnp.ptp(values) <= flat) & jnp.any(jnp.abs(beyond - values[0]) > 2 * flat)
    return coefficients, rounding, unseen


def _next_test(steps: Count) -> Count:
    return steps + jnp.maximum(steps // 8, 4)


def act(
    mv: Product,
    f: Elementwise,
    v: Vector,
    rtol: float,
    eps: float,
    kept: int,
    most: int,
) -> Action:
    """f(A)v, from at most `most` steps, of which `kept` are stored."""
    size, zeros = norm(v), jnp.zeros_like(v)
    # With A near one, no square overflows or underflows.
    unit = binary_scale(mv(v * reciprocal(size)))
    mv, f = (lambda v, mv=mv: mv(v) / unit), (lambda x, f=f: f(unit * x))
    zero, band = jnp.zeros_like(size), jnp.zeros(most, v.dtype)
    none, no = jnp.int32(0), jnp.array(False)

    def begun(basis: Array) -> _Recurrence:
        first = v * reciprocal(size)
        return _Recurrence(none, zeros, first, zeros, basis, band, band, zero, zero, no)

    def tested(now: _Round) -> _Round:
        run = now.run
        coefficients, rounding, unseen = _coefficients(f, run, rtol, eps)
        change = jnp.where(
            run.exhausted, 0, _SAFETY * norm(coefficients - now.coefficients)
        )
        settled = change <= rtol * norm(coefficients) + rounding
        converged = run.exhausted | (settled & ~unseen)
        ends = converged | (run.steps == most) | ~jnp.all(jnp.isfinite(coefficients))
        errors = size * change, size * rounding, run.asymmetry * reciprocal(run.scale)
        action = Action(zeros, *errors, run.steps, run.steps, converged)
        # No test may follow the one before by less than its share of steps.
        goal = _next_test(run.steps)
        goal = jnp.where(_next_test(goal) > most, most, goal)
        repeats = ends & (run.steps > kept)
        # The basis is passed on as it is, or XLA would copy it.
        head = run._replace(basis=None)
        head = jax.tree.map(functools.partial(jnp.where, repeats), begun(None), head)  # pyright: ignore
        run, goal = head._replace(basis=run.basis), jnp.where(ends, run.steps, goal)
        done = ends & ~repeats
        return _Round(run, goal, coefficients, now.run.diagonal, action, repeats, done)

    # Both passes run the one compiled loop, since they must round alike.
    def one_round(now: _Round) -> _Round:
        run = jax.lax.while_loop(
            lambda run: (run.steps < now.goal) & ~run.exhausted,
            functools.partial(_step, mv, now.coefficients, eps),
            now.run,
        )
        now = now._replace(run=run._replace(basis=None))
        now = jax.lax.cond(now.repeats, lambda x: x._replace(done=~no), tested, now)
        return now._replace(run=now.run._replace(basis=run.basis))

    action = Action(zeros, zero, zero, zero, none, none, size == 0)
    first = (
        begun(jnp.zeros((kept, len(v)), v.dtype)),
        none + (_FIRST_TEST if most >= 12 else most),
    )
    start = _Round(*first, band, band, action, no, size == 0)
    end = jax.lax.while_loop(lambda now: ~now.done, one_round, start)

    run, action = end.run, end.action
    value = jnp.where(end.repeats, run.total, dot(end.coefficients[:kept], run.basis))
    # Products that do not repeat bit for bit can lead the second pass elsewhere.
    strayed = norm((run.diagonal - end.diagonal) * end.coefficients)
    strayed *= reciprocal(run.scale)
    return action._replace(
        value=size * value,
        truncation=action.truncation + size * strayed,
        products=jnp.where(end.repeats, 2, 1) * action.steps + 1,
        converged=action.converged & (strayed <= rtol * norm(end.coefficients)),
    )
