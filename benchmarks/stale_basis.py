"""The Nyström scaling against the paper's: `python -m benchmarks.stale_basis`.

Eigenpairs are taken at one iterate of a training run, and precondition the damped
solves at that iterate and at later ones.
"""

import itertools

import equinox as eqx
import jax
import lineax as lx

import curvax as cx
from examples import kovasznay

from .tables import Table

RANK, START, AGES, DAMPINGS = 20, 20, (0, 1, 3), (1e-2, 1e-4)
MAX_STEPS = 500


@eqx.filter_jit
def cg_steps(operator, preconditioner):
    gradient = operator.jacobian.T.mv(operator.residual)
    options = {"preconditioner": preconditioner and preconditioner.inverse()}
    solver = cx.PCG(rtol=1e-3, max_steps=MAX_STEPS, truncate=True)
    return lx.linear_solve(operator, gradient, solver, options=options).stats[
        "num_steps"
    ]


def main():
    jax.config.update("jax_enable_x64", True)
    key = jax.random.key(0)
    residuals, params, args, _ = kovasznay.problem(key)
    iterates, steps = [], START + max(AGES) + 1
    cx.train(
        residuals,
        cx.HFNGD.ugnng(1.0),
        params,
        args,
        max_steps=steps,
        callback=lambda run: iterates.append(run.value),
    )
    del iterates[:START]
    first = cx.GaussNewtonLinearOperator(residuals, iterates[0], args)
    pairs = cx.Lanczos()(first, RANK, key=key)
    top = cx.TruncatedEigenLinearOperator(pairs.eigenvalues, pairs.eigenvectors)
    print(f"λ₁ = {pairs.eigenvalues[0]:.1e}, λ_k = {pairs.eigenvalues[-1]:.1e}")

    header = "damping", "age of the basis, steps", "none", "paper", "Nyström"
    table = Table("stale-basis", *header)
    for damping, age in itertools.product(DAMPINGS, AGES):
        operator = cx.GaussNewtonLinearOperator(residuals, iterates[age], args, damping)
        choices = [
            None,
            cx.WoodburyLinearOperator(top, damping),
            cx.WoodburyLinearOperator(
                top, damping, complement=pairs.eigenvalues[-1] + damping
            ),
        ]
        table.add(f"{damping:.0e}", age, *(cg_steps(operator, x) for x in choices))


if __name__ == "__main__":
    main()
