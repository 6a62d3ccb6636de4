"""The paper's Figure 1: `python -m benchmarks.paper_spectrum`.

All 7,953 eigenvalues of the Gauss-Newton matrix on Kovasznay flow, from a dense
eigensolve, and the top 270, which the paper highlights, from Lanczos.
"""

import argparse

import jax
import matplotlib.pyplot as plt
import numpy as np
import optimistix as optx
from jax.flatten_util import ravel_pytree

import curvax as cx
from examples import kovasznay

jax.config.update("jax_enable_x64", True)

HIGHLIGHTED = 270


def dense_jacobian(problem, params):
    """J, by a reverse pass through one point at a time."""
    flat, unravel = ravel_pytree(params)
    interior, boundary, given = problem.args

    def term(index, points, arguments):
        def rows(point):
            at = arguments(*(x[None] for x in point))
            return jax.jacrev(lambda y: problem.residuals(unravel(y), at)[index])(flat)

        blocks = jax.lax.map(rows, points, batch_size=50)
        return np.asarray(blocks).reshape(-1, flat.size) / len(points[0]) ** 0.5

    return np.vstack(
        [
            term(0, (interior,), lambda x: (x, boundary[:1], given[:1])),
            term(1, (boundary, given), lambda x, u: (interior[:1], x, u)),
        ]
    )


def main(steps, output):
    problem = kovasznay.problem(jax.random.key(0), width=50)
    params = problem.params
    if steps:
        solver, options = cx.HFNGD(), {"max_steps": steps, "throw": False}
        params = optx.least_squares(
            problem.residuals, solver, params, problem.args, **options
        ).value
    print(f"relative error after {steps} steps: {problem.error(params):.1e}")

    operator = cx.GaussNewtonLinearOperator(problem.residuals, params, problem.args)
    top = cx.Lanczos()(operator, HIGHLIGHTED, key=jax.random.key(1))
    jacobian = dense_jacobian(problem, params)
    spectrum = np.linalg.eigvalsh(jacobian.T @ jacobian)[::-1]

    gap = np.abs(top.eigenvalues - spectrum[:HIGHLIGHTED]).max() / spectrum[0]
    print(f"λ₁ = {spectrum[0]:.3g}, λ₂₇₀ = {spectrum[HIGHLIGHTED - 1]:.3g}")
    print(f"Lanczos: {top.num_products} products, within {gap:.0e}·λ₁ of dense")
    for power in (4, 8, 12):
        print(f"above 1e-{power}·λ₁: {np.sum(spectrum > spectrum[0] / 10**power)}")

    _, ax = plt.subplots(layout="constrained")
    ax.set_prop_cycle(color=["tab:red", "tab:blue"])
    cx.plot_spectrum({"all, dense": spectrum, f"top {HIGHLIGHTED}, Lanczos": top}, ax)
    ax.set_ylim(bottom=1e-19 * spectrum[0])
    ax.set_xlim(-100, len(spectrum))
    ax.set_title(f"Kovasznay flow, {len(spectrum):,} parameters, after {steps} steps")
    ax.figure.savefig(output, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=0, help="of training beforehand")
    parser.add_argument("--output", default="docs/figures/spectrum.png")
    main(**vars(parser.parse_args()))
