"""A damped Gauss-Newton solve, against plain CG: `python -m benchmarks.linear_solves`.

The system is (JᵀJ + μI)x = Jᵀr for a network after some training, and is solved to a
relative residual of 1e-8. Each solver has a process of its own, and a peer is stopped
at ten times our time with compilation.
"""

import argparse

import equinox as eqx
import jax
import lineax as lx
import numpy as np
import optax
from jax.scipy.sparse.linalg import cg

import curvax as cx

from .measuring import Clock, Worker, in_own_process
from .race import PROBLEMS
from .tables import Table, spread

RTOL, RANK, STEPS, MAX_STEPS = 1e-8, 512, 15, 10**6


def curvax_pcg(operator, b):
    sketch = cx.row_sketch(operator.jacobian, RANK, key=jax.random.key(0))
    inverse = cx.WoodburyLinearOperator(sketch, operator.damping).inverse()
    options = {"preconditioner": inverse}
    return lx.linear_solve(operator, b, cx.PCG(rtol=RTOL), options=options).value


def lineax_cg(operator, b):
    """It also waits for x to settle, which is not asked here, unless x is tiny."""
    size, large = optax.tree.norm(b), 1e30
    scaled = lx.TaggedLinearOperator(large * operator, lx.positive_semidefinite_tag)
    solver = lx.CG(0, RTOL, optax.tree.norm, stabilise_every=None, max_steps=MAX_STEPS)
    x = lx.linear_solve(scaled, optax.tree.scale(1 / size, b), solver).value
    return optax.tree.scale(large * size, x)


def jax_cg(operator, b):
    return cg(lambda v: operator.mv(v), b, tol=RTOL, maxiter=MAX_STEPS)[0]


def trained(problem, seeds):
    """The weights from each seed. All train on the points of the first."""
    jax.config.update("jax_enable_x64", True)
    residuals, _, args, _ = PROBLEMS[problem](jax.random.key(0))
    starts = (PROBLEMS[problem](jax.random.key(seed)).params for seed in seeds)
    runs = (
        cx.train(residuals, cx.HFNGD(), y, args, max_steps=STEPS, progress=False)
        for y in starts
    )
    return jax.device_get([run.value for run in runs])


def measure(solver, problem, params, damping, send):
    jax.config.update("jax_enable_x64", True)
    residuals, _, args, _ = PROBLEMS[problem](jax.random.key(0))
    operator = cx.GaussNewtonLinearOperator(residuals, params, args, damping)
    b, clock = jax.block_until_ready(operator.jacobian.T.mv(operator.residual)), Clock()
    send("started")
    clock.start()
    x = jax.block_until_ready(eqx.filter_jit(solver)(operator, b))
    send((clock.stop(), clock.seconds - clock.compiling))
    left = optax.tree.norm(optax.tree.sub(operator.mv(x), b)) / optax.tree.norm(b)
    send(bool(left <= 2 * RTOL))


def attempt(limit, *job):
    with Worker(measure, *job) as worker:
        worker.receive()
        seconds = worker.receive(limit)
        return seconds if seconds and worker.receive() else (np.inf, np.inf)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problem", choices=PROBLEMS, default="kovasznay")
    parser.add_argument("--dampings", nargs="+", type=float, default=[1e-3, 1e-7])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    networks = in_own_process(trained, options.problem, range(options.seeds))
    table = Table("linear-solves", "damping", "solver", "seconds", "compiled")
    for damping in options.dampings:
        limits = [None] * len(networks)
        for solver in curvax_pcg, lineax_cg, jax_cg:
            runs = [
                attempt(limit, solver, options.problem, params, damping)
                for limit, params in zip(limits, networks, strict=True)
            ]
            whole, compiled = zip(*runs, strict=True)
            if solver is curvax_pcg:
                assert np.all(np.isfinite(whole)), "Our solve missed its tolerance."
                limits = [10 * seconds for seconds in whole]
            table.add(
                f"{damping:.0e}", solver.__name__, spread(whole), spread(compiled)
            )


if __name__ == "__main__":
    main()
