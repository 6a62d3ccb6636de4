"""Burgers' equation inside `jinns.solve`: `python -m examples.jinns_burgers`.

It needs jinns: `pip install ".[frameworks]"`.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import jinns

import curvax as cx

from .hard.posing import on_grid
from .hard.references import VISCOSITY, cole_hopf
from .problem import relative_error


def get_residual_fn(loss, batch):
    """Residuals whose squares add up to the loss, for any jinns problem with a `PINN`.

    jinns calls a function whose name starts with "get", and passes it those of its own
    variables that the arguments name.
    """

    def residual_fn(params):
        residuals = {}
        for name, term in loss.evaluate_per_sample(params, batch).items():
            if name == "norm_loss":  # The samples of an integral, which is to be one.
                term = term.mean(axis=-1, keepdims=True) - 1
            parts = jax.tree.leaves(term)  # One for each equation, or for each facet.
            weights = jnp.array(getattr(loss.loss_weights, name)) * jnp.ones(len(parts))
            residuals[name] = [
                part * jnp.sqrt(weight / part[..., 0].size)
                for part, weight in zip(parts, weights, strict=True)
            ]
        return residuals

    return residual_fn


def with_curvax(solver):
    """The arguments that make `jinns.solve` train with `solver`."""
    return {
        "optimizer": cx.as_optax(solver),
        "extra_optax_args_and_kwargs": {"residual_fn": get_residual_fn},
    }


def problem(key, hidden=(20,) * 4, points=10_000, batches=50, viscosity=VISCOSITY):
    """The other arguments of `jinns.solve`. A step takes one of `batches` batches."""
    network_key, point_key = jax.random.split(key)
    layers = []
    for sizes in zip((2, *hidden), (*hidden, 1), strict=True):
        layers += [(eqx.nn.Linear, *sizes), (jnp.tanh,)]
    u, weights = jinns.nn.PINN_MLP.create(
        key=network_key, eqx_list=layers[:-1], eq_type="PDENonStatio"
    )
    params = jinns.parameters.Params(weights, {"nu": jnp.array(viscosity)})
    data = jinns.data.CubicMeshPDENonStatio(
        key=point_key,
        dim=1,
        min_pts=(-1,),
        max_pts=(1,),
        tmin=0,
        tmax=1,
        n=batches * points,
        nb=batches * 400,
        ni=batches * 256,
        domain_batch_size=points,
        border_batch_size=200,
        initial_batch_size=256,
    )
    loss = jinns.loss.LossPDENonStatio(
        u=u,
        dynamic_loss=jinns.loss.BurgersEquation(Tmax=1),
        boundary_condition=jinns.loss.Dirichlet(),
        initial_condition_fun=lambda x: -jnp.sin(jnp.pi * x),
        loss_weights=jinns.loss.LossWeightsPDENonStatio(
            dyn_loss=1.0, boundary_loss=1.0, initial_condition=1.0
        ),
        params=params,
    )
    return {"init_params": params, "data": data, "loss": loss}


def error(u, params):
    *axes, exact = cole_hopf()
    found = on_grid(lambda t, x: u(jnp.stack([t, x]), params)[0], *axes)
    return relative_error(found, exact)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    posed = problem(jax.random.key(0))
    trained, *_ = jinns.solve(n_iter=200, **posed, **with_curvax(cx.HFNGD()))
    print(f"Relative L2 error: {error(posed['loss'].u, trained):.1e}")
