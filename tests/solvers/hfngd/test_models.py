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
