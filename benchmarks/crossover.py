"""Where forming J beats sketching it: `python -m benchmarks.crossover`.

Both policies take `STEPS` steps on Poisson's equation in two dimensions, and are timed
to the loss that the worse of them reaches.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import curvax as cx
from examples.networks import forward_laplacian, init_mlp, mlp
from examples.problem import grid, mean_square_scaled, perimeter

from .tables import Table

STEPS, WIDTHS, SIDES = 30, (6, 10, 15, 22), (14, 44)
BOX = (0, 0), (jnp.pi, jnp.pi)


def residuals(params, args):
    inside, edge = args
    *_, laplacian = jax.vmap(forward_laplacian, (None, 0))(params, inside)
    equation = laplacian[:, 0] + 2 * jnp.prod(jnp.sin(inside), axis=1)
    values = jax.vmap(mlp, (None, 0))(params, edge)
    return mean_square_scaled(equation), mean_square_scaled(values)


def history(policy, params, args):
    solver = cx.HFNGD(policy=policy, residual_rtol=0)
    run = cx.train(residuals, solver, params, args, max_steps=STEPS, progress=False)
    return np.array(run.history["seconds"]), np.array(run.history["loss"])


def main():
    jax.config.update("jax_enable_x64", True)
    history(
        cx.DensePolicy(), init_mlp(jax.random.key(0), [2, 9, 1]), [grid(*BOX, 4)] * 2
    )
    header = "residuals", "unknowns", "(m + n)n²", "dense, s", "sketch, s"
    table = Table("crossover", *header, "dense, compiled", "sketch, compiled")
    for side, width in itertools.product(SIDES, WIDTHS):
        params = init_mlp(jax.random.key(0), [2, width, width, 1])
        args = grid(*BOX, side), perimeter(*BOX, side)
        m, n = sum(map(len, args)), sum(x.size for x in jax.tree.leaves(params))
        runs = [history(x, params, args) for x in (cx.DensePolicy(), cx.SketchPolicy())]
        goal = max(losses[-1] for _, losses in runs)
        whole = [seconds[np.argmax(losses <= goal)] for seconds, losses in runs]
        later = [x - seconds[0] for x, (seconds, _) in zip(whole, runs, strict=True)]
        times = *(f"{x:.1f}" for x in whole), *(f"{x:.2f}" for x in later)
        table.add(f"{m:,}", n, f"{(m + n) * n**2:.0e}", *times)


if __name__ == "__main__":
    main()
