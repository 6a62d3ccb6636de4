"""Lanczos against other eigensolvers: `python -m benchmarks.eigensolvers speed`.

`speed` finds the top k pairs to ‖Av − λv‖ ≤ 1e-8·λ₁, each run in a new process.
`memory` reports what Lanczos allocates, in multiples of k × n.
"""

import argparse
import functools
from statistics import median

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import scipy.linalg  # noqa: F401  JAX would import it during the first timed call.
from jax.flatten_util import ravel_pytree

import curvax as cx
from examples import kovasznay, networks

from .measuring import Clock, Worker
from .tables import Table, spread

jax.config.update("jax_enable_x64", True)

TOLERANCE = 1e-8
PEERS = ["eigsh", "lobpcg", "matfree", "CoLA"]


def gauss_newton(width, derivatives=networks.forward_laplacian):
    problem = kovasznay.problem(jax.random.key(0), width, derivatives)
    return cx.GaussNewtonLinearOperator(problem.residuals, problem.params, problem.args)


def stencil(side):
    """The five-point Laplacian on a square, most of whose eigenvalues are double."""

    def laplacian(u):
        p = jnp.pad(u, 1)
        return 4 * u - p[2:, 1:-1] - p[:-2, 1:-1] - p[1:-1, 2:] - p[1:-1, :-2]

    grid = jax.ShapeDtypeStruct((side, side), jnp.float64)
    return lx.FunctionLinearOperator(laplacian, grid, lx.positive_semidefinite_tag)


# Each with its default size, and the fewest steps beyond k worth trying unrestarted.
PROBLEMS = {
    "kovasznay": (gauss_newton, 50, lambda k: 16 if k <= 50 else 4),
    "nested": (
        functools.partial(gauss_newton, derivatives=networks.nested_laplacian),
        50,
        lambda k: 16 if k <= 50 else 4,
    ),
    "stencil": (stencil, 256, lambda k: 512),
}


def flat(operator):
    zeros = jax.tree.map(jnp.zeros_like, operator.in_structure())
    _, unravel = ravel_pytree(zeros)
    return lambda v: ravel_pytree(operator.mv(unravel(v)))[0]


@eqx.filter_jit
def times(operator, columns):
    return jax.lax.map(flat(operator), columns.T).T


# Each solver imports what it needs and returns the call to time. The peers test each
# residual against its own eigenvalue, which is stricter than is asked here, so those
# with a test are told λ₁ and work on A + λ₁I.


def curvax_lanczos(operator, k, top, rng):
    key = jax.random.key(rng.integers(2**31))

    def run():
        solution = cx.Lanczos(rtol=TOLERANCE)(operator, k, key=key)
        return solution.eigenvalues, solution.eigenvectors

    return run


def scipy_eigsh(operator, k, top, rng, ncv, tol):
    from scipy.sparse import diags_array, eye_array, kronsum
    from scipy.sparse.linalg import LinearOperator, eigsh

    n = operator.in_size()
    if isinstance(operator, cx.GaussNewtonLinearOperator):
        mv = eqx.filter_jit(lambda operator, v: flat(operator)(v) + top * v)
        shifted = LinearOperator((n, n), lambda v: mv(operator, v), dtype=float)
    else:
        shape = operator.in_structure().shape
        line = diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=shape)
        shifted = (kronsum(line, line) + top * eye_array(n)).todia()

    def run():
        start = rng.normal(size=n)
        values, vectors = eigsh(shifted, k, which="LA", ncv=ncv, tol=tol, v0=start)
        return values - top, vectors

    return run


def jax_lobpcg(operator, k, top, rng):
    from jax.experimental.sparse.linalg import lobpcg_standard

    n = operator.in_size()

    @eqx.filter_jit
    def solve(operator, start):
        # Its test is ‖r‖ < tol·10·n·(λ + ‖Av‖), and each term is at most 2λ₁.
        shifted = lambda x: times(operator, x) + top * x  # noqa: E731
        values, vectors, _ = lobpcg_standard(shifted, start, 10**5, TOLERANCE / 40 / n)
        return values - top, vectors

    return lambda: solve(operator, rng.normal(size=(n, k)))


def matfree_lanczos(operator, k, top, rng, steps):
    from matfree import decomp, eig

    @eqx.filter_jit
    def solve(operator, start):
        eigh = eig.eigh_partial(decomp.tridiag_sym(steps, reortho="full"))
        values, rows = eigh(flat(operator), start)
        return values[-k:], rows[-k:].T

    return lambda: solve(operator, rng.normal(size=operator.in_size()))


def cola_lanczos(operator, k, top, rng, steps):
    import cola

    n = operator.in_size()

    @eqx.filter_jit
    def solve(operator, start):
        matrix = cola.ops.LinearOperator(
            jnp.float64, (n, n), matmat=lambda x: times(operator, x)
        )
        method = cola.Lanczos(start_vector=start, max_iters=steps, tol=0.0)
        values, vectors = cola.eig(cola.SelfAdjoint(matrix), k, "LM", method)
        return values, vectors.to_dense()

    return lambda: solve(operator, rng.normal(size=n))


def measure(solver, problem, size, k, seed, top, setting, send):
    """In a new process: time one call, then check its answer."""
    operator = jax.block_until_ready(PROBLEMS[problem][0](size))
    run = solver(operator, k, top, np.random.default_rng(seed), **setting)
    clock = Clock()
    send("started")
    clock.start()
    values, vectors = jax.block_until_ready(run())
    send((clock.stop(), clock.seconds - clock.compiling))

    values = np.asarray(values)
    vectors = np.concatenate([x.reshape(-1, k) for x in jax.tree.leaves(vectors)])
    residuals = np.linalg.norm(times(operator, vectors) - vectors * values, axis=0)
    sound = residuals.max() <= TOLERANCE * values.max()
    sound &= np.abs(vectors.T @ vectors - np.eye(k)).max() <= TOLERANCE
    send((bool(sound), np.sort(values)[::-1]))


def attempt(limit, *job):
    """(seconds, seconds not compiling, soundness, eigenvalues), or None if stopped."""
    with Worker(measure, *job) as worker:
        worker.receive()
        seconds = worker.receive(limit)
        return seconds and (*seconds, *worker.receive())


def ladders(problem, k):
    """Each peer's lists of settings. In a list, the first that is right counts."""
    # matfree and CoLA have no test of convergence. They get the fewest steps that
    # suffice, to a factor of two, and are not charged for the runs that failed.
    steps = [{"steps": k + PROBLEMS[problem][2](k) * 2**i} for i in range(4)]
    # eigsh finds a second copy only by rounding, for which it may need a lower `tol`.
    bases = [
        [{"ncv": ncv, "tol": tol} for tol in (TOLERANCE / 2, 1e-12, 0)]
        for ncv in sorted({2 * k + 1, max(2 * k + 1, 40)})
    ]
    return {
        scipy_eigsh: bases,
        jax_lobpcg: [[{}]],
        matfree_lanczos: [steps],
        cola_lanczos: [steps],
    }


def first_right(limit, ours, ladder, *job):
    for setting in ladder:
        if not (outcome := attempt(limit, *job, ours[0], setting)):
            break
        whole, compiled, sound, values = outcome
        # Ritz values are lower bounds, so whoever has lower ones missed a pair.
        assert not sound or np.max(values - ours) <= TOLERANCE * ours[0]
        if sound and np.max(ours - values) <= TOLERANCE * ours[0]:
            return whole, compiled
    return np.inf, np.inf


def speed(problem, size, k, seed, peers, patience):
    """Our seconds and each peer's, with compilation and without."""
    job = problem, size, k, seed
    whole, compiled, sound, ours = attempt(None, curvax_lanczos, *job, None, {})
    assert sound, "Our eigenpairs missed their tolerance."
    if problem == "stencil":
        line = 2 - 2 * np.cos(np.pi * np.arange(1, size + 1) / (size + 1))
        exact = np.sort(np.add.outer(line, line), axis=None)[::-1][:k]
        assert np.abs(ours - exact).max() <= TOLERANCE * exact[0]
    yield whole, compiled
    named = dict(zip(PEERS, ladders(problem, k).items(), strict=True))
    for peer, lists in map(named.get, peers):
        yield min(first_right(patience * whole, ours, x, peer, *job) for x in lists)


def cell(runs):
    whole, compiled = zip(*runs, strict=True)
    alone = median(compiled)
    return spread(whole) + (f"; {alone:.1f}" if np.isfinite(alone) else "")


def memory(problem, size, k):
    """XLA's whole allocation for a solve, which no number of restarts can change."""
    operator = PROBLEMS[problem][0](size)
    arrays, rest = eqx.partition(operator, eqx.is_array)

    def solve(arrays, key):
        return cx.Lanczos(rtol=TOLERANCE)(eqx.combine(arrays, rest), k, key=key)

    usage = jax.jit(solve).lower(arrays, jax.random.key(0)).compile().memory_analysis()
    total = usage.temp_size_in_bytes + usage.output_size_in_bytes
    multiple = total / (8 * k * operator.in_size())
    print(
        f"{problem} {size}, k = {k}: {total / 2**20:.0f} MiB = {multiple:.1f} × k × n"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "memory"])
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument(
        "--size", type=int, help="the network's width or the grid's side"
    )
    parser.add_argument("-k", nargs="+", type=int, default=[10, 50, 250])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument(
        "--patience", type=float, default=3, help="a peer stops at this times our time"
    )
    options = parser.parse_args()
    sizes = {name: options.size or PROBLEMS[name][1] for name in options.problems}
    cases = [(*problem, k) for problem in sizes.items() for k in options.k]
    if options.measure == "memory":
        for case in cases:
            memory(*case)
        return
    peers = options.peers
    table = Table("eigensolvers", "operator", "size", "k", "curvax", *peers)
    for case in cases:
        seeds = [
            [*speed(*case, seed, peers, options.patience)]
            for seed in range(options.seeds)
        ]
        table.add(*case, *map(cell, zip(*seeds, strict=True)))


if __name__ == "__main__":
    main()
