"""Stochastic Lanczos quadrature: tr f(A) from a few short runs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..._devices import default_memory
from ..._operators.damped_gram import Eigenpairs
from ..._operators.products import batch_size, batching_mv, products
from ..._trees import column_norms, detached, dtype_of, flat_mv, precision
from ..._workarounds import dot
from .derivative import product_tangent
from .recurrence import single_run, tridiagonalise
from .ritz import leading_eigh

# f(eigenvalue, parameters), which returns a scalar or an array.
Function = Callable[[Float[Array, ""], PyTree], Float[Array, "..."]]

_MOST_TOGETHER = 64
_contracted = functools.partial(jnp.tensordot, precision=jax.lax.Precision.HIGHEST)


def rounding_of(values: Float[Array, " m"], eps: float) -> Float[Array, ""]:
    """How far rounding may have moved computed eigenvalues."""
    return 4 * eps * jnp.max(jnp.abs(values))


class Pilot(NamedTuple):
    """Ritz pairs that hold what dominates the spectrum."""

    values: Float[Array, " m"]
    rows: Float[Array, "m n"]
    asymmetry: Float[Array, ""]


class Probes(eqx.Module):
    """Random vectors z of signs, for which the mean of zᵀBz is tr B."""

    key: PRNGKeyArray
    count: int
    steps: int
    # The eigenpairs of a matrix near A, if the caller has one.
    near: Eigenpairs | None = None

    def map(
        self, operator: lx.AbstractLinearOperator, use: Callable, together: int = 1
    ) -> PyTree:
        """`use(z, key)` for each probe, for `together` of them at a time."""
        dtype, n = dtype_of(operator.in_structure()), operator.in_size()

        def one(keys: PRNGKeyArray) -> PyTree:
            return use(jax.random.rademacher(keys[0], (n,), dtype), keys[1])

        size = self._divisor(together)
        return jax.lax.map(one, self._keys()[1:], batch_size=size if size > 1 else None)

    def images(self, operator: lx.AbstractLinearOperator, use: Callable) -> PyTree:
        """`use(z, Az)` for each probe, with block products."""
        dtype, n = dtype_of(operator.in_structure()), operator.in_size()

        def block(keys: PRNGKeyArray) -> PyTree:
            signs = jax.vmap(lambda key: jax.random.rademacher(key, (n,), dtype))(keys)
            return jax.vmap(use)(signs, products(operator, signs))

        size = self._divisor(_MOST_TOGETHER)
        found = jax.lax.map(block, self._keys()[1:, 0].reshape(-1, size))
        return jax.tree.map(lambda x: x.reshape(self.count, *x.shape[2:]), found)

    @property
    def pilot_steps(self) -> int:
        return self.steps if self.near is None else 0

    def _divisor(self, most: int) -> int:
        """A batch size that leaves no remainder, which would be compiled apart."""
        return max(k for k in range(1, most + 1) if self.count % k == 0)

    def pilot(self, operator: lx.AbstractLinearOperator) -> Pilot:
        """The pairs that are `near`, or else the result of one more Lanczos run."""
        if self.near is not None:
            values, rows, rest = self.near
            rows, none = jnp.pad(rows, ((0, 1), (0, 0))), jnp.zeros_like(rest)
            return Pilot(jnp.append(values, rest), rows, none)
        dtype, n = dtype_of(operator.in_structure()), operator.in_size()
        first, second = self._keys()[0]
        start = jax.random.uniform(first, (n,), dtype, -1, 1)
        mv = flat_mv(detached(operator))
        run = tridiagonalise(mv, start, self.steps, self.steps, second)
        return Pilot(*run.ritz_pairs(self.steps), run.asymmetry)

    def _keys(self) -> PRNGKeyArray:
        return jax.random.split(self.key, (self.count + 1, 2))


class Rule(NamedTuple):
    """Σ weights·f(nodes) approximates zᵀf(A)z."""

    nodes: Float[Array, "*probes m"]
    weights: Float[Array, "*probes m"]

    def __call__(self, f: Function, parameters: PyTree) -> Float[Array, "..."]:
        def term(node: Array, weight: Array) -> Array:
            return weight * jnp.where(weight == 0, 0, f(node, parameters))  # f may be ∞

        return jnp.sum(jax.vmap(term)(self.nodes, self.weights), axis=0)


class Runs(NamedTuple):
    """The pilot's Ritz values, and for each probe two rules whose gap is the error."""

    operator: lx.AbstractLinearOperator
    probes: Probes
    values: Float[Array, " m"]
    asymmetry: Float[Array, ""]
    overlaps: Float[Array, "probes m"]  # squared, with the pilot's Ritz vectors
    gauss: Rule
    other: Rule

    @property
    def nodes(self) -> Float[Array, "probes m"]:
        return self.gauss.nodes

    def trace(self, f: Function, parameters: PyTree) -> tuple[Array, Array]:
        """tr f(A), and the sum of its sampling, quadrature and rounding errors."""

        def each(rules: Rule, shift: Array | float = 0.0) -> Array:
            shifted = rules._replace(nodes=rules.nodes + shift)
            return jax.vmap(lambda rule: rule(f, parameters))(shifted)

        samples = each(self.gauss)
        # The pilot's pairs give a matrix near f(A), up to a multiple of the identity,
        # whose trace is known. Only the difference is left to chance.
        heights = jax.vmap(f, (0, None))(self.values, parameters)
        control = _contracted(self.overlaps - 1, heights - heights[-1:], 1)
        value, error = mean_and_error(samples, samples - control, together=False)

        rounding = rounding_of(
            jnp.append(self.values, self.nodes), precision(self.operator.in_structure())
        )
        gauss, other = each(self.gauss, rounding), each(self.other, rounding)
        error += jnp.mean(jnp.abs(gauss - other) + jnp.abs(gauss - samples), axis=0)
        error = jnp.where(jnp.isinf(value), jnp.inf, jax.lax.stop_gradient(error))
        value += _follows(self.operator, parameters, self.probes, value, f=f)
        return value, error


def lanczos_runs(
    operator: lx.AbstractLinearOperator, probes: Probes, positive: bool
) -> Runs:
    """One Gauss rule for each probe, and a second rule to compare it with.

    For a `positive` semidefinite operator that is the Gauss-Radau rule with a node at
    zero. The two bracket zᵀf(A)z if the derivatives of f alternate in sign. Otherwise
    it is the Gauss rule of a quarter fewer steps.
    """
    m, n, together = probes.steps, operator.in_size(), _together(operator, probes)
    mv = (batching_mv if together > 1 else flat_mv)(detached(operator))
    values, rows, asymmetry = probes.pilot(operator)

    def rule(nodes: Array, rotation: Array) -> Rule:
        return Rule(nodes, n * rotation[:, 0] ** 2)

    def run(probe: Array, key: PRNGKeyArray) -> tuple[Array, Array, Rule, Rule]:
        _, lower, _, coupling, skew = tridiagonalise(mv, probe, m, m, key)
        nodes, rotation = leading_eigh(lower, m)
        if positive:
            # One more row, chosen to put an eigenvalue just below the spectrum.
            node = (
                jnp.minimum(nodes[-1], 0)
                - 4 * precision(operator.in_structure()) * nodes[0]
            )
            reach = coupling * rotation[:, -1]
            corner = node + dot(reach, jnp.where(reach == 0, 0, reach / (nodes - node)))
            extended = jnp.pad(lower, (0, 1)).at[m, m - 1].set(coupling)
            radau, vectors = leading_eigh(extended.at[m, m].set(corner), m + 1)
            other = jnp.maximum(radau, 0), vectors
        else:
            other = leading_eigh(lower, m if m == n else m - max(m // 4, 1))
        return skew, dot(rows, probe) ** 2, rule(nodes, rotation), rule(*other)

    skews, *found = probes.map(operator, run, together)
    return Runs(operator, probes, values, jnp.max(skews, initial=asymmetry), *found)


def _together(operator: lx.AbstractLinearOperator, probes: Probes) -> int:
    """How many runs go in step, to share their products. Each holds its own basis."""
    itemsize = dtype_of(operator.in_structure()).itemsize
    fitting = default_memory(operator) // (
        8 * probes.steps * operator.in_size() * itemsize
    )
    return batch_size(operator, max(1, min(probes.count, fitting, _MOST_TOGETHER)))


def mean_and_error(
    plain: Float[Array, "probes ..."],
    controlled: Float[Array, "probes ..."],
    together: bool,
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """The mean of the steadier of two unbiased samples, and its standard error.

    The choice is made for all entries `together`, or for each.
    """

    def summary(samples: Array) -> tuple[Array, Array]:
        count, mean = len(samples), jnp.mean(samples, axis=0)
        deviations = jax.lax.stop_gradient(samples - mean[None])
        lengths = column_norms(deviations.reshape(count, -1)).reshape(mean.shape)
        return mean, lengths / (count * (count - 1)) ** 0.5

    first, second = summary(plain), summary(controlled)
    gain = 0.75 * first[1] - second[1]
    steadier = (jnp.sum(gain) if together else gain) > 0
    return jax.tree.map(lambda a, b: jnp.where(steadier, b, a), first, second)


@eqx.filter_custom_jvp
def _follows(
    operator: lx.AbstractLinearOperator,
    parameters: PyTree,
    probes: Probes,
    like: Array,
    *,
    f: Function,
) -> Array:
    """Zero, with the derivative in A of tr f(A): the mean of (f′(A)z)ᵀ dA z."""
    return jnp.zeros_like(like)


@_follows.def_jvp
def _(primals: tuple, tangents: tuple, *, f: Function) -> tuple[Array, Array]:
    operator, parameters, probes, like = primals
    zero = _follows(*primals, f=f)
    if not jax.tree.leaves(tangents[0]):
        return zero, jnp.zeros_like(like)

    def sample(probe: Array, key: PRNGKeyArray) -> Array:
        steps = probes.steps
        nodes, rows = single_run(flat_mv(operator), probe, steps, steps, key)
        slopes = jax.vmap(jax.jacfwd(f), (0, None))(nodes, parameters)
        images = _contracted(slopes, dot(rows, probe)[:, None] * rows, (0, 0))
        return dot(images, product_tangent(operator, tangents[0], probe))

    samples = probes.map(operator, sample, _together(operator, probes))
    return zero, jnp.mean(samples, axis=0)
