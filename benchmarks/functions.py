"""Functions of an operator, against their peers: `python -m benchmarks.functions`.

Each run has a process of its own, and its time includes compilation. A peer with no
test of convergence gets the fewest steps that are right, and is not charged for the
runs that find them. A peer is stopped at five times our time.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import scipy.fft
import scipy.linalg
import scipy.sparse.linalg
import scipy.spatial

import curvax as cx
from examples import kovasznay

from .eigensolvers import flat, stencil
from .measuring import Worker, in_own_process
from .tables import Table

SIDE, POINTS, NOISE, PATIENCE = 512, 10_000, 0.01, 5
FUNCTIONS = {
    "exp(−100A)v": lambda xp, x: xp.exp(-100 * x),
    "(A + 0.001 I)^(−½)v": lambda xp, x: (x + 0.001) ** -0.5,
}


# f(A)v, to 1e-8. Each solver does its imports, and returns the call to time.


def vector():
    return np.random.default_rng(0).normal(size=(SIDE, SIDE))


def action_error(name, found):
    line = 2 - 2 * np.cos(np.pi * np.arange(1, SIDE + 1) / (SIDE + 1))
    modes = FUNCTIONS[name](np, np.add.outer(line, line)) * scipy.fft.dstn(vector(), 1)
    exact = scipy.fft.idstn(modes, 1).ravel()
    return np.linalg.norm(np.ravel(found) - exact) / np.linalg.norm(exact) / 1e-8


def our_action(name):
    operator, v = stencil(SIDE), vector()
    return lambda: cx.MatrixFunctionLinearOperator(
        operator, lambda x: FUNCTIONS[name](jnp, x)
    ).mv(v)


def matfree_action(name, steps):
    from matfree import decomp, funm

    dense = funm.dense_funm_sym_eigh(lambda x: FUNCTIONS[name](jnp, x))
    action = funm.funm_lanczos_sym(dense, decomp.tridiag_sym(steps, reortho="none"))
    mv, v = flat(stencil(SIDE)), vector().ravel()
    return lambda: jax.jit(lambda v: action(mv, v))(v)


def cola_action(name, steps):
    import cola

    mv, v = jax.vmap(flat(stencil(SIDE)), 1, 1), vector().ravel()
    matrix = cola.SelfAdjoint(cola.ops.LinearOperator(jnp.float64, (v.size,) * 2, mv))
    method = cola.Lanczos(max_iters=steps, tol=0.0)

    def action(v):
        return (
            cola.linalg.apply_unary(lambda x: FUNCTIONS[name](jnp, x), matrix, method)
            @ v
        )

    return lambda: jax.jit(action)(v)


def scipy_action(name):
    line = scipy.sparse.diags_array(
        [-1.0, 2, -1], offsets=[-1, 0, 1], shape=(SIDE, SIDE)
    )
    matrix, v = -100 * scipy.sparse.kronsum(line, line).tocsr(), vector().ravel()
    return lambda: scipy.sparse.linalg.expm_multiply(matrix, v)


# The log-determinant of a Gaussian kernel matrix, to 0.1%.


def kernel(noise):
    points = np.random.default_rng(0).random((POINTS, 3))
    matrix = scipy.spatial.distance.cdist(points, points, "sqeuclidean")
    matrix = np.exp(matrix / (-2 * 0.3**2), out=matrix)
    matrix[np.diag_indices(POINTS)] += noise
    return matrix


def our_logdet(_):
    matrix = jax.block_until_ready(jnp.asarray(kernel(0)))
    operator = lx.MatrixLinearOperator(matrix, lx.positive_semidefinite_tag)

    def logdet():
        near = cx.WoodburyLinearOperator(cx.nystrom(operator, 256, key=key), NOISE)
        settings = {"num_probes": 4, "num_steps": 3, "preconditioner": near}
        return cx.estimate_logdet(operator, NOISE, key=other, **settings).value

    key, other = jax.random.split(jax.random.key(0))
    return logdet


def cholesky_logdet(_):
    matrix = kernel(NOISE).T  # In LAPACK's order.
    settings = {"overwrite_a": True, "check_finite": False}
    return lambda: (
        2 * np.log(scipy.linalg.cho_factor(matrix, **settings)[0].diagonal()).sum()
    )


def matfree_logdet(_, steps):
    from matfree import decomp, funm, stochtrace

    matrix = jax.block_until_ready(jnp.asarray(kernel(NOISE)))
    integrand = funm.monte_carlo_funm_sym_logdet(decomp.tridiag_sym(steps))
    sampler = stochtrace.sampler_signs(matrix[0], num=16)
    estimate = stochtrace.estimator_monte_carlo(integrand, sampler)
    run = jax.jit(lambda a: estimate(lambda v: a @ v, jax.random.key(0)))
    return lambda: run(matrix)


def cola_logdet(_, steps):
    import cola

    matrix = jax.block_until_ready(jnp.asarray(kernel(NOISE)))
    methods = cola.Lanczos(max_iters=steps, tol=0.0), cola.Hutch(bs=16, max_iters=1)
    return lambda: cola.logdet(cola.PSD(cola.ops.Dense(matrix)), *methods)


def measure(solver, arguments, send):
    run = solver(*arguments)
    send("started")
    began = time.perf_counter()
    value = np.asarray(run())
    send((time.perf_counter() - began, value))


def first_right(solver, name, ladder, error, limit):
    """The time of the first setting whose error, over that allowed, is at most one."""
    for setting in ladder:
        with Worker(measure, solver, (name, *setting)) as worker:
            worker.receive()
            if not (outcome := worker.receive(limit)):
                break
        if error(outcome[1]) <= 1:
            return outcome[0]
    return np.inf


def race(table, name, error, ours, peers):
    seconds = first_right(ours, name, [()], error, None)
    table.add(name, "curvax", f"{seconds:.1f}")
    for peer, (solver, ladder) in peers.items():
        taken = first_right(solver, name, ladder, error, PATIENCE * seconds)
        table.add(name, peer, f"{taken:.1f}" if np.isfinite(taken) else "–")


def run_actions(table):
    for name, least in zip(FUNCTIONS, (110, 620), strict=True):
        steps = [(int(least * 1.1**i),) for i in range(6)]
        peers = {"matfree": (matfree_action, steps), "CoLA": (cola_action, steps)}
        if name.startswith("exp"):
            peers["`expm_multiply`"] = scipy_action, [()]
        race(table, name, lambda x, name=name: action_error(name, x), our_action, peers)


def run_logdet(table):
    exact, steps = cholesky_logdet(None)(), [(100,), (150,), (225,)]
    peers = {"Cholesky": (cholesky_logdet, [()]), "matfree": (matfree_logdet, steps)}
    peers["CoLA"] = cola_logdet, steps
    race(table, "log det", lambda x: abs(x / exact - 1) / 1e-3, our_logdet, peers)


def linear_solve(solver):
    problem = kovasznay.problem(jax.random.key(0), width=50)
    parts = problem.residuals, problem.params, problem.args
    operator = cx.GaussNewtonLinearOperator(*parts, 1e-3)
    b = jax.block_until_ready(operator.jacobian.T.mv(operator.residual))
    began = time.perf_counter()
    steps = int(lx.linear_solve(operator, b, solver).stats["num_steps"])
    return f"{time.perf_counter() - began:.1f}, in {steps} steps"


def run_solves(table):
    for kind in cx.PCG, cx.HessianSolver:
        seconds = in_own_process(linear_solve, kind(rtol=1e-8))
        table.add("(JᵀJ + 0.001 I)x = b", f"`{kind.__name__}`", seconds)


if __name__ == "__main__":
    parts = {"actions": run_actions, "logdet": run_logdet, "solves": run_solves}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    results = Table("functions", "task", "solver", "seconds")
    for part in parser.parse_args().parts or parts:
        parts[part](results)
