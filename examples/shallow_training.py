"""Stepping a solver by hand on a shallow network, to record its loss."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import curvax as cx


@jax.jit
def loss(network, samples):
    return jnp.sum(cx.shallow_residuals(network, samples) ** 2)


def with_aux(network, samples):
    return cx.shallow_residuals(network, samples), None


@eqx.filter_jit
def _step(solver, fn, network, samples, state):
    network, state, _ = solver.step(fn, network, samples, {}, state, frozenset())
    done, _ = solver.terminate(fn, network, samples, {}, state, frozenset())
    return network, state, done


def train(solver, network, samples, steps):
    """Step an optimistix solver by hand, for the network and the loss at each step."""
    fn = eqx.filter_closure_convert(with_aux, network, samples)
    shapes = jax.eval_shape(with_aux, network, samples)
    state = eqx.filter_jit(solver.init)(fn, network, samples, {}, *shapes, frozenset())
    losses = [loss(network, samples)]
    for _ in range(steps):
        network, state, done = _step(solver, fn, network, samples, state)
        losses.append(loss(network, samples))
        if done:
            break
    return network, np.array(losses)
