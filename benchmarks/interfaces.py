"""The other public calls, small and large: `python -m benchmarks.interfaces`.

Each is called as a user would, with no `jit` around it. No default was tuned on these
inputs. The operator is that of the wave equation, for a network of two widths.
"""

import argparse
import functools
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx

import curvax as cx
from examples import wave

from .measuring import seconds_of
from .tables import Table

WIDTHS, DAMPING, RANK = (12, 64), 1e-2, 20


def calls(width, folder):
    key = jax.random.key(0)
    residuals, params, args, _ = wave.problem(key, width)
    build = functools.partial(cx.GaussNewtonLinearOperator, residuals, params, args)
    yield "`GaussNewtonLinearOperator`", build
    plain, damped = build(), build(DAMPING)
    b, jacobian = plain.jacobian.T.mv(plain.residual), plain.jacobian
    yield "its `mv`", lambda: plain.mv(b)
    yield "`gram_diagonal`", lambda: cx.gram_diagonal(jacobian)
    sketch = functools.partial(cx.row_sketch, jacobian, 256, key=key)
    yield "`row_sketch`, rank 256", sketch
    woodbury = cx.WoodburyLinearOperator(sketch(), DAMPING)
    yield "Woodbury's `inverse()` of that", woodbury.inverse
    inverse = woodbury.inverse()
    yield "its `mv`", lambda: inverse.mv(b)

    def solve(operator, b, solver, **options):
        return lambda: lx.linear_solve(operator, b, solver, options=options).value

    yield "`PCG`", solve(damped, b, cx.PCG())
    yield "`PCG`, preconditioned", solve(damped, b, cx.PCG(), preconditioner=inverse)
    yield "`HessianSolver`", solve(damped, b, cx.HessianSolver())
    marquardt = optx.LevenbergMarquardt(0, 0, linear_solver=cx.SketchedPCG())
    yield (
        "`SketchedPCG`, in 5 steps of Levenberg-Marquardt",
        lambda: (
            optx.least_squares(
                residuals, marquardt, params, args, max_steps=5, throw=False
            ).value
        ),
    )
    for solver in cx.Lanczos, cx.OrthogonalIteration:
        top = functools.partial(solver(rtol=1e-8), plain, RANK, key=key)
        yield f"`{solver.__name__}`, k = {RANK}", top
    for estimate in cx.estimate_trace, cx.estimate_diagonal:
        yield f"`{estimate.__name__}`", functools.partial(estimate, plain, key=key)
    for estimate, *damping in (
        [cx.estimate_logdet, DAMPING],
        [cx.estimate_effective_dimension, DAMPING],
        [cx.estimate_density],
    ):
        call = functools.partial(
            estimate, plain, *damping, key=key, num_probes=4, num_steps=24
        )
        yield f"`{estimate.__name__}`, 120 products", call

    path = Path(folder, f"{width}.zip")

    def train():
        path.unlink(missing_ok=True)
        settings = {"max_steps": 5, "checkpoint": path, "progress": False}
        return cx.train(residuals, cx.HFNGD(), params, args, **settings).value

    yield "`train`, 5 steps with a checkpoint", train
    yield "`load_checkpoint`", lambda: cx.load_checkpoint(path, params)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        default="",
        help="a pattern for the calls to time; loading needs `train`",
    )
    only = parser.parse_args().only
    jax.config.update("jax_enable_x64", True)
    jnp.linalg.qr(jnp.eye(2))  # JAX loads LAPACK on its first use.
    sizes = (f"width {x}, {y}, s" for x in WIDTHS for y in ("first", "again"))
    table = Table("interfaces", "call", *sizes)
    with tempfile.TemporaryDirectory() as folder:
        for row in zip(*(calls(width, folder) for width in WIDTHS), strict=True):
            if not re.search(only, row[0][0]):
                continue
            times = (x for _, call in row for x in seconds_of(call, 1))
            table.add(row[0][0], *(f"{x:.2g}" if x < 10 else f"{x:.0f}" for x in times))


if __name__ == "__main__":
    main()
