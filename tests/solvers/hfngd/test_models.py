"""Other libraries' networks and Laplacians train, and get the fast sketch."""

import equinox as eqx
import folx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from flax import linen
from jax.experimental.jet import jet
from jax.flatten_util import ravel_pytree

import curvax as cx
from examples import networks
from examples.problem import grid, perimeter, relative_error

KEY, WIDTH, BOX = jax.random.key(0), 10, ((0.2, 0.2), (1.2, 1.2))


def plain():
    params = networks.init_mlp(KEY, [2, WIDTH, WIDTH, 1])
    return params, lambda params, x: networks.mlp(params, x)[0]


def equinox():
    model = eqx.nn.MLP(2, "scalar", WIDTH, 2, jax.nn.silu, key=KEY)
    params, static = eqx.partition(model, eqx.is_inexact_array)
    return params, lambda params, x: eqx.combine(params, static)(x)


def flax_linen():
    def dense(width):
        return linen.Dense(width, param_dtype=float)

    norm = linen.LayerNorm(param_dtype=float)
    layers = dense(WIDTH), linen.gelu, dense(WIDTH), linen.softplus, norm, dense(1)
    model = linen.Sequential(layers)
    return model.init(KEY, jnp.zeros(2)), lambda params, x: model.apply(params, x)[0]


def flax_nnx():
    # NNX imports private names of JAX, and so can lag behind its latest release.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    settings = {"rngs": nnx.Rngs(0), "param_dtype": float}
    first, second = (nnx.Linear(n, WIDTH, **settings) for n in (2, WIDTH))
    last = nnx.Linear(WIDTH, 1, **settings)
    graph, params = nnx.split(nnx.Sequential(first, nnx.tanh, second, jnp.sin, last))
    return params, lambda params, x: nnx.merge(graph, params)(x)[0]


def scanned_layers():
    first, *hidden, last = networks.init_mlp(KEY, [2, WIDTH, WIDTH, WIDTH, 1])

    def apply(params, x):
        def layer(z, pair):
            return jnp.tanh(z @ pair[0] + pair[1]), None

        z = jax.lax.scan(layer, layer(x, params[0])[0], params[1])[0]
        return (z @ params[2][0] + params[2][1])[0]

    return (first, jax.tree.map(lambda *x: jnp.stack(x), *hidden), last), apply


def by_hessian(u, x):
    return jnp.trace(jax.hessian(u)(x))


def by_jet(u, x):
    def second(v):
        return jet(u, (x,), ((v, jnp.zeros_like(v)),))[1][1]

    return jnp.sum(jax.vmap(second)(jnp.eye(2)))


def by_folx(u, x):
    return folx.forward_laplacian(u)(x).laplacian


def exact(x):
    return jnp.exp(x[0]) * jnp.sin(x[1])


@pytest.mark.parametrize(
    ("model", "laplacian"),
    [
        (equinox, by_hessian),
        (flax_linen, by_hessian),
        (flax_nnx, by_hessian),
        (scanned_layers, by_hessian),
        (plain, by_jet),
        (plain, by_folx),
    ],
)
@jax.numpy_dtype_promotion("standard")
@jax.numpy_rank_promotion("allow")
@pytest.mark.slow(but="equinox")
def test_laplaces_equation(model, laplacian):
    params, apply = model()

    def mismatch(params, x):
        return jax.vmap(lambda x: apply(params, x) - exact(x))(x)

    @jax.jit
    def residuals(params, args):
        inside = jax.vmap(lambda x: laplacian(lambda x: apply(params, x), x))(args[0])
        return inside, mismatch(params, args[1])

    args, test = (grid(*BOX, 12), perimeter(*BOX, 12)), grid(*BOX, 17)
    solver = cx.HFNGD(policy=cx.SketchPolicy(160))
    fit = optx.least_squares(residuals, solver, params, args, max_steps=40, throw=False)
    assert fit.stats["sketch"] == cx.SKETCH.batched
    assert np.abs(jax.jit(mismatch)(fit.value, test)).max() < 1e-4

    @jax.jit
    def sketched_product_both_ways(params):
        jacobian = cx.GaussNewtonLinearOperator(residuals, params, args).jacobian
        sketch = cx.row_sketch(jacobian, 16, key=KEY)
        v = jax.random.normal(KEY, sketch.factor.shape[1:])
        tangent = ravel_pytree(params)[1](v)
        image = jax.jvp(lambda p: residuals(p, args), (params,), (tangent,))[1]
        return sketch.factor @ v, sketch.apply(image)

    assert relative_error(*sketched_product_both_ways(params)) < 1e-12


@pytest.mark.slow
def test_chunks_a_constraint_a_mean_and_a_gather_train_with_a_batched_sketch():
    params, apply = plain()
    mesh = jax.sharding.Mesh(jax.devices()[:1], "points")
    x, index = grid(*BOX, 25), np.arange(0, 625, 7)
    target = jax.vmap(exact)(x)

    def residuals(params, x):
        u = jax.lax.map(lambda x: apply(params, x), x, batch_size=32)
        u = jax.lax.with_sharding_constraint(u, jax.NamedSharding(mesh, jax.P()))
        centred = u - u.mean() - (target - target.mean())
        return centred, u[index] - target[index], u.mean() - target.mean()

    solver = cx.HFNGD(policy=cx.SketchPolicy(160))
    fit = optx.least_squares(residuals, solver, params, x, max_steps=40, throw=False)
    assert fit.stats["sketch"] == cx.SKETCH.batched
    assert np.abs(jax.vmap(apply, (None, 0))(fit.value, x) - target).max() < 1e-4


@pytest.mark.slow
def test_a_step_on_chunks_holds_a_fraction_of_their_linearisation():
    params = networks.init_mlp(KEY, [2, 32, 32, 1])
    points, budget = jax.ShapeDtypeStruct((200_000, 2), float), 2**27

    def residuals(params, x):
        def laplacian(x):
            return networks.forward_laplacian(params, x)[2]

        return jax.lax.map(laplacian, x, batch_size=500)

    def solve(y, x):
        solver = cx.HFNGD(policy=cx.SketchPolicy(128), memory=budget)
        return optx.least_squares(residuals, solver, y, x, throw=False).value

    held = jax.jit(solve).lower(params, points).compile().memory_analysis()
    # The values, gradients and Laplacians of the layers alone are three times that.
    assert held.temp_size_in_bytes < budget
