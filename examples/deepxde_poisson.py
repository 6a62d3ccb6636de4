"""A Poisson equation in DeepXDE: `DDE_BACKEND=jax python -m examples.deepxde_poisson`.

It needs DeepXDE: `pip install ".[frameworks]"`.
"""

import deepxde as dde
import jax
import jax.numpy as jnp
import numpy as np
import optax

import curvax as cx


def compile_with_curvax(model, solver, **settings):
    """`model.compile`, for a mean square loss on DeepXDE's JAX backend.

    DeepXDE gives its optimiser only gradients, so this replaces `model.train_step`.
    """
    optimiser = cx.as_optax(solver)
    model.compile(optimiser, **settings)
    if "loss" in settings or model.net.regularizer is not None:
        raise ValueError("Only the mean square loss has residuals here.")
    # Flax makes the weights float32, whatever DeepXDE's default is.
    model.params = optax.tree.cast(model.params, dde.config.default_float())
    model.opt_state = optimiser.init(model.params)

    def mismatch(wanted, found):
        return (found - wanted) / found.size**0.5

    def residuals(params, inputs, targets):
        weights, unknowns = params

        def network(x):
            return model.net.apply(weights, x, training=True)

        aux = [network, unknowns] if unknowns else [network]
        terms = model.data.losses_train(
            targets, network(inputs), mismatch, inputs, model, aux=aux
        )
        terms = jax.tree.leaves(terms)
        shares = [1] * len(terms) if model.loss_weights is None else model.loss_weights
        return [share**0.5 * term for share, term in zip(shares, terms, strict=True)]

    @jax.jit
    def train_step(params, state, inputs, targets):
        updates, state = optimiser.update(
            None, state, params, residual_fn=lambda y: residuals(y, inputs, targets)
        )
        return optax.apply_updates(params, updates), state

    model.train_step = train_step


def poisson(x, u):
    bend, _ = dde.grad.hessian(u, x)
    return bend + np.pi**2 * jnp.sin(np.pi * x)


def main(hidden=(20, 20), steps=40):
    """Solve −u″ = π² sin πx on [−1, 1], and return the relative L2 error."""
    jax.config.update("jax_enable_x64", True)  # DeepXDE's own setting leaves this off.
    dde.config.set_default_float("float64")
    dde.config.set_random_seed(0)
    interval = dde.geometry.Interval(-1, 1)
    ends = dde.icbc.DirichletBC(interval, lambda x: 0, lambda _, on_edge: on_edge)
    data = dde.data.PDE(interval, poisson, ends, 200, 2, train_distribution="pseudo")
    model = dde.Model(data, dde.nn.FNN([1, *hidden, 1], "tanh", "Glorot normal"))
    compile_with_curvax(model, cx.HFNGD())
    model.train(steps, callbacks=[dde.callbacks.PDEPointResampler(period=1)])
    x = interval.uniform_points(501)
    return dde.metrics.l2_relative_error(np.sin(np.pi * x), model.predict(x))


if __name__ == "__main__":
    print(f"Relative L2 error: {main():.1e}")
