"""A tanh network as a plain pytree, and its derivatives in the input."""

import itertools

import jax
import jax.numpy as jnp


def init_mlp(key, sizes):
    """Glorot normal weights and zero biases, as a list of (weight, bias)."""
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        ((2 / (m + n)) ** 0.5 * jax.random.normal(key, (m, n)), jnp.zeros(n))
        for key, (m, n) in zip(keys, itertools.pairwise(sizes), strict=True)
    ]


def mlp(params, x, activation=jnp.tanh):
    """The network at one point."""
    for weight, bias in params[:-1]:
        x = activation(x @ weight + bias)
    weight, bias = params[-1]
    return x @ weight + bias


def forward_laplacian(params, x):
    """The value, gradient and Laplacian at one point, carried through the layers."""
    gradient, laplacian = jnp.eye(x.size, dtype=x.dtype), jnp.zeros_like(x)
    for weight, bias in params[:-1]:
        x = jnp.tanh(x @ weight + bias)
        gradient, laplacian = gradient @ weight, laplacian @ weight
        slope = 1 - x**2
        laplacian = slope * (laplacian - 2 * x * jnp.sum(gradient**2, axis=0))
        gradient = slope[None] * gradient
    weight, bias = params[-1]
    return x @ weight + bias, gradient @ weight, laplacian @ weight


def nested_laplacian(params, x):
    """The same by nested `jacfwd`, which suits any network but costs more."""
    gradient = jax.jacfwd(mlp, argnums=1)
    hessian = jax.jacfwd(gradient, argnums=1)(params, x)
    laplacian = jnp.trace(hessian, axis1=1, axis2=2)
    return mlp(params, x), gradient(params, x).T, laplacian
