"""The plain way to pose a PDE on a rectangle, which the hard problems share.

A tanh network reads inputs scaled to [−1, 1]. Derivatives are nested `grad`, and every
condition is a term of the residual, with unit weight.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..command import L2
from ..networks import init_mlp, mlp
from ..pictures import solution_and_error
from ..problem import Problem, mean_square_scaled, midpoints, relative_error

INITIAL_POINTS, END_POINTS, TEST_POINTS = 256, 200, 128


def d(u, *axes):
    """The derivative of u(a, b) along each of `axes` in turn."""
    for axis in axes:
        u = jax.grad(u, axis)
    return u


def laplacian(u, x, y):
    return d(u, 0, 0)(x, y) + d(u, 1, 1)(x, y)


def zero(a, b):
    return 0.0


def value(u, a, b):
    return u(a, b)


def on_grid(fn, a, b):
    return jax.vmap(jax.vmap(fn, (None, 0)), (0, None))(a, b)


class Term(NamedTuple):
    """The condition `operator(*fields, a, b) = given(a, b)` on sides of the box.

    A side (axis, end) is where that coordinate is least (0) or greatest (1), and has
    `count` evenly spaced points. A term with no sides has random points inside.
    """

    operator: Callable
    given: Callable = zero
    sides: tuple[tuple[int, int], ...] = ()
    count: int = 0


def initially(given, operator=value):
    return Term(operator, given, ((0, 0),), INITIAL_POINTS)


def zero_at_the_ends():
    return Term(value, zero, ((1, 0), (1, 1)), END_POINTS)


def on_the_boundary(given=zero, operator=value, count=END_POINTS):
    return Term(operator, given, ((0, 0), (0, 1), (1, 0), (1, 1)), count)


def periodic(period, order):
    """A term for each derivative in x below the equation's `order`."""

    def matching(axes):
        def jump(u, t, x):
            return d(u, *axes)(t, x + period) - d(u, *axes)(t, x)

        return Term(jump, zero, ((1, 0),), END_POINTS)

    return [matching([1] * k) for k in range(order)]


class Reference(NamedTuple):
    """Judges a field by its relative L2 error from a computed solution."""

    solution: Callable  # () -> two axes, and the solution on their grid
    measure = L2

    def table(self, box):
        return self.solution()

    def error(self, box):
        a, b, exact = self.table(box)
        return lambda u: relative_error(on_grid(u, a, b), exact)

    def draw(self, path, box, u):
        a, b, exact = self.table(box)
        axes = dict(zip(box, (a, b), strict=True))
        solution_and_error(path, "u", axes, on_grid(u, a, b), exact)


class ClosedForm(Reference):
    """The same, where `solution(a, b)` is a formula for the solution."""

    def table(self, box):
        a, b = (jnp.linspace(*ends, TEST_POINTS) for ends in box.values())
        return a, b, on_grid(self.solution, a, b)


class Network(NamedTuple):
    """A multilayer perceptron of a point in [−1, 1]²."""

    activation: Callable = jnp.tanh
    features: Callable = lambda a, b: (a, b)

    def init(self, key, hidden, outputs):
        return init_mlp(key, [len(self.features(0.0, 0.0)), *hidden, outputs])

    def __call__(self, params, a, b):
        return mlp(params, jnp.stack(self.features(a, b)), self.activation)


class PDE(NamedTuple):
    box: dict[str, tuple[float, float]]  # The range of each coordinate, by name.
    terms: list[Term]
    judge: Any  # Has `measure`, `error` and `draw`, as `Reference` does.
    hidden: tuple[int, ...]
    points: int
    outputs: int = 1
    network: Network = Network()
    weight: float = 1.0  # Of every condition on a side.
    spread: Callable = lambda unit: unit  # Moves points about the unit square.

    def fields(self, params):
        """Each output of the network, as a function of the two coordinates."""

        def network(*point):
            pairs = zip(point, self.box.values(), strict=True)
            scaled = [(2 * x - low - high) / (high - low) for x, (low, high) in pairs]
            return self.network(params, *scaled)

        return [lambda a, b, i=i: network(a, b)[i] for i in range(self.outputs)]

    def mismatches(self, fields, args):
        """The residuals of any functions, term by term."""

        def mismatch(term, points, given):
            found = jax.vmap(lambda point: term.operator(*fields, *point))(points)
            weight = self.weight if term.sides else 1
            return weight * mean_square_scaled(found - given)

        return [mismatch(x, *data) for x, data in zip(self.terms, args, strict=True)]

    def sample(self, key, points=None):
        """The points of each term and the values given there, with a fresh interior."""
        lower, upper = jnp.array([*self.box.values()], dtype=float).T[:, None]

        def side(axis, end, count):
            return jnp.stack([midpoints(0, 1, count)] * 2, 1).at[:, axis].set(end)

        def data(term):
            if term.sides:
                unit = jnp.concatenate([side(*x, term.count) for x in term.sides])
            else:
                unit = jax.random.uniform(key, (points or self.points, 2))
            where = lower + (upper - lower) * self.spread(unit)
            return where, jax.vmap(term.given)(*where.T).astype(where.dtype)

        return [data(term) for term in self.terms]

    def problem(self, key, hidden=None, points=None):
        """`hidden` gives the layers' widths, and `points` the number inside the box."""
        network_key, point_key = jax.random.split(key)
        error = self.judge.error(self.box)
        return Problem(
            lambda params, args: self.mismatches(self.fields(params), args),
            self.network.init(network_key, hidden or self.hidden, self.outputs),
            self.sample(point_key, points),
            lambda params: error(*self.fields(params)),
        )

    def draw(self, params, path):
        self.judge.draw(path, self.box, *self.fields(params))
