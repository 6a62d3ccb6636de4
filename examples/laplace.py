"""A Laplace approximation of a classifier: `python -m examples.laplace`."""

import jax
import jax.numpy as jnp
import optax
import optimistix as optx

import curvax as cx

from .networks import init_mlp, mlp
from .problem import grid

PRIOR = 1.0  # The precision of each weight.


def moons(key, count):
    first, second = jax.random.split(key)
    labels, angles = jnp.arange(count) % 2, jax.random.uniform(first, (count,)) * jnp.pi
    arcs = jnp.stack([jnp.cos(angles) - 0.5, jnp.sin(angles) - 0.25], 1)
    points = jnp.where(labels[:, None] == 0, arcs, -arcs)
    return points + 0.15 * jax.random.normal(second, points.shape), labels.astype(float)


def logits(params, points):
    return jax.vmap(mlp, (None, 0))(params, points)[:, 0]


def cross_entropy(labels, logits):
    return optax.losses.sigmoid_binary_cross_entropy(logits, labels).sum()


def energy(params, data):
    penalty = PRIOR / 2 * optax.tree.norm(params, squared=True)
    return cross_entropy(data[1], logits(params, data[0])) + penalty


def laplace(params, data, new_points, key):
    """The log evidence and its error, and the variance of the logit at `new_points`."""
    keys, loss = jax.random.split(key, 3), jax.tree_util.Partial(cross_entropy, data[1])
    fisher = cx.GaussNewtonLinearOperator(logits, params, data[0], loss=loss)
    near = cx.WoodburyLinearOperator(cx.nystrom(fisher, 40, key=keys[0]), PRIOR)

    logdet = cx.estimate_logdet(
        fisher, PRIOR, key=keys[1], num_steps=8, preconditioner=near
    )
    occam = (fisher.in_size() * jnp.log(PRIOR) - logdet.value) / 2

    precision = fisher.with_damping(PRIOR)
    samples = cx.sample_gaussian(
        200, key=keys[2], precision=precision, preconditioner=near
    )
    _, linearised = jax.linearize(lambda params: logits(params, new_points), params)
    variance = jnp.mean(jax.lax.map(linearised, samples) ** 2, axis=0)
    return occam - energy(params, data), logdet.error / 2, variance


def main():
    from matplotlib.figure import Figure

    jax.config.update("jax_enable_x64", True)
    keys = jax.random.split(jax.random.key(0), 3)
    data, start = moons(keys[0], 300), init_mlp(keys[1], [2, 32, 32, 1])
    params = optx.minimise(
        energy, optx.LBFGS(1e-5, 1e-5), start, data, max_steps=9999
    ).value
    points = grid((-3, -3), (3, 3), 80)
    evidence, error, variance = laplace(params, data, points, keys[2])
    print(f"Log evidence: {evidence:.2f} ± {error:.2f}")

    # MacKay's probit approximation of the mean over the posterior.
    chance = jax.nn.sigmoid(
        logits(params, points) / jnp.sqrt(1 + jnp.pi / 8 * variance)
    )
    x, y = points.T.reshape(2, 80, 80)
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    panels = {"Predicted probability": chance, "Deviation of the logit": variance**0.5}
    for axes, (title, field) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        figure.colorbar(axes.pcolormesh(x, y, field.reshape(80, 80)))
        axes.scatter(*data[0].T, s=6, c=data[1], cmap="cool")
        axes.set_title(title)
    figure.savefig("laplace.png", dpi=90)
    print("Saved laplace.png.")


if __name__ == "__main__":
    main()
