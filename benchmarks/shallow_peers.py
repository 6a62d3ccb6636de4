"""The solvers that `benchmarks.shallow` compares, behind one interface.

`losses(network, samples, steps)` gives the loss at the start and after each iteration.
`solve(network, samples, steps)` is the call that a user would make, and is timed.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
import scipy.optimize
from jax.flatten_util import ravel_pytree

import curvax as cx
from examples.shallow_training import loss, train

ADAM_STEPS = 10_000


class Solver(NamedTuple):
    losses: Callable
    solve: Callable


def from_optimistix(solver):
    def solve(network, samples, steps):
        return optx.least_squares(
            cx.shallow_residuals, solver, network, samples, max_steps=steps, throw=False
        ).value

    return Solver(lambda *arguments: train(solver, *arguments)[1], solve)


@jax.jit
def _flat_loss_and_gradient(flat, like, samples):
    unravel = ravel_pytree(like)[1]
    return jax.value_and_grad(lambda x: loss(unravel(x), samples))(flat)


def bfgs():
    """SciPy's, whose Wolfe line search gets further here than optimistix's Armijo."""

    def solve(network, samples, steps, callback=None):
        def objective(flat):
            value, gradient = _flat_loss_and_gradient(flat, network, samples)
            return float(value), np.asarray(gradient)

        start = np.concatenate([np.ravel(x) for x in jax.tree.leaves(network)])
        options = {"maxiter": steps, "gtol": 0}
        return scipy.optimize.minimize(
            objective,
            start,
            jac=True,
            method="BFGS",
            options=options,
            callback=callback,
        ).x

    def losses(network, samples, steps):
        found = [loss(network, samples)]

        def record(intermediate_result):
            found.append(intermediate_result.fun)

        solve(network, samples, steps, record)
        return np.array(found)

    return Solver(losses, solve)


def _from_update(init, update):
    """A compiled loop of `update(network, samples, state) -> network, state, loss`."""

    @functools.partial(jax.jit, static_argnums=2)
    def run(network, samples, steps):
        def body(carry, _):
            network, state, before = update(carry[0], samples, carry[1])
            return (network, state), before

        (network, _), losses = jax.lax.scan(
            body, (network, init(network)), length=steps
        )
        return network, jnp.append(losses, loss(network, samples))

    return Solver(
        lambda *given: np.asarray(run(*given)[1]), lambda *given: run(*given)[0]
    )


def adam(rate):
    optimiser = optax.adam(optax.cosine_decay_schedule(rate, ADAM_STEPS))

    def update(network, samples, state):
        before, gradient = jax.value_and_grad(loss)(network, samples)
        change, state = optimiser.update(gradient, state)
        return optax.apply_updates(network, change), state, before

    return _from_update(optimiser.init, update)


def kfra(damping):
    """Kronecker-factored Gauss-Newton, a block a layer, with a backtracking search."""

    def update(network, samples, _):
        y = jnp.pad(samples.points, ((0, 0), (1, 0)), constant_values=1)
        inputs = y @ network.planes.T
        hidden = jnp.pad(jax.nn.relu(inputs), ((0, 0), (1, 0)), constant_values=1)
        slopes = jnp.where(inputs > 0, network.coefficients[None], 0)

        def divide(factor, shift, right_side):
            moments = factor.T @ (samples.weights[:, None] * factor)
            return jnp.linalg.solve(moments + shift * jnp.eye(len(moments)), right_side)

        before, g = jax.value_and_grad(loss)(network, samples)
        planes = divide(slopes, damping**0.5, divide(y, damping**0.5, g.planes.T).T) / 2
        linear = divide(hidden, damping, jnp.append(g.constant, g.coefficients)) / 2
        direction = cx.ShallowReLU(planes[:, 1:], planes[:, 0], linear[1:], linear[0])

        def moved(step):
            return jax.tree.map(lambda x, p: x - step * p, network, direction)

        step = jax.lax.while_loop(
            lambda step: (step > 1e-9) & (loss(moved(step), samples) >= before),
            lambda step: step / 2,
            1.0,
        )
        return moved(step), None, before

    return _from_update(lambda _: None, update)


def outside_peers():
    """Each peer's settings, of which the benchmark keeps the best for each target."""
    return {
        "BFGS": [bfgs()],
        "KFRA": [kfra(damping) for damping in (1e-2, 1e-4, 1e-6, 1e-8)],
        "Adam": [adam(rate) for rate in (1e-1, 1e-2, 1e-3)],
        "Levenberg-Marquardt": [from_optimistix(optx.LevenbergMarquardt(1e-16, 1e-16))],
    }
