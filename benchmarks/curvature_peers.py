"""Second-order peers, as generators of iterates."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import lineax as lx
import optimistix as optx
from jax.flatten_util import ravel_pytree

from .optax_peers import STEPS_AT_ONCE, loss_of

# Importing these changes JAX's settings, so only a process that runs one does.
PACKAGES = {
    "SSBroyden": "ssbroyden_optimistix",
    "randngd": "randngd",
    "SOAP": "jno.optimizers",
    "DSGNAR": "benchmarks.scimba_peers",
    "ANaGRAM": "benchmarks.scimba_peers",
}


def _stepped(solver, objective, params, args, at_once=1):
    def fn(y, args):
        return objective(y, args), None

    def strong(tree):
        """Weak types in the first state would cost the peer a second compilation."""
        weak = lambda x: getattr(x, "weak_type", False)  # noqa: E731
        return jax.tree.map(lambda x: x.astype(x.dtype) if weak(x) else x, tree)

    @eqx.filter_jit
    def start(y, args):
        out = jax.eval_shape(objective, y, args)
        return strong(solver.init(fn, y, args, {}, out, None, frozenset()))

    @eqx.filter_jit(donate="all-except-first")
    def advance(given, state):
        y, args = given
        state, static = eqx.partition(state, eqx.is_array)

        def step(_, carry):
            y, state = carry[0], eqx.combine(carry[1], static)
            y, state, _ = solver.step(fn, y, args, {}, state, frozenset())
            return strong((y, eqx.filter(state, eqx.is_array)))

        y, state = jax.lax.fori_loop(0, at_once, step, (y, state))
        return y, eqx.combine(state, static)

    y, state = params, start(params, args)
    while True:
        y, state = advance((y, args), state)
        yield y


def _minimised(solver, residuals, *rest):
    return _stepped(solver, lambda y, args: loss_of(residuals, args)(y), *rest)


def levenberg_marquardt(linear_solver, *problem):
    return _stepped(
        optx.LevenbergMarquardt(0, 0, linear_solver=linear_solver), *problem
    )


def ssbroyden(*problem):
    import ssbroyden_optimistix

    solver = ssbroyden_optimistix.SSBroyden(rtol=0, atol=0)
    return _minimised(solver, *problem, STEPS_AT_ONCE)


def scimba(*problem, **settings):
    from .scimba_peers import iterates

    return iterates(*problem, **settings)


# A batch must divide the number of points, which the default of 1,024 does not.
dsgnar = functools.partial(scimba, optimizer="DSGNAR", batch_size=1000)
anagram = functools.partial(scimba, optimizer="ANaGRAM")


def _point_terms(residuals, args):
    """The interior and the boundary term, each as a function of one row of its data."""
    interior, *boundary = args
    cuts = [x.shape[1] for x in boundary[:-1]]

    def inside(y, x):
        return residuals(y, (x[None], *(x[:1] for x in boundary)))[0].ravel()

    def outside(y, x):
        return residuals(y, (interior[:1], *jnp.split(x[None], cuts, 1)))[1].ravel()

    return [(inside, interior), (outside, jnp.hstack(boundary))]


def randngd(kind, residuals, params, args):
    """Its README's Nyström setting, or RPCholesky with its Kovasznay damping."""
    import randngd

    metric = randngd.metrics.gauss_newton(_point_terms(residuals, args), params)
    if kind == "nystrom":
        method = randngd.NystromNGD(metric, kind="gaussian", ell_max=500, key=0)
    else:
        damping = randngd.LevenbergMarquardt()
        # It compiles a branch for each multiple of `rank_round`, by default 25.
        method = randngd.RPCholNGD(metric, damping=damping, rank_round=250, key=0)
    return _minimised(randngd.ngd_solver(method), residuals, params, args)


def dense_gauss_newton(residuals, params, args):
    """J point by point, Cholesky in the smaller space, and Marquardt's damping rule."""
    flat, unravel = ravel_pytree(params)

    @jax.jit
    def step(y, damping, args):
        def rows(fn, x):
            one = jax.jacrev(lambda y, x: fn(unravel(y), x))
            return jax.vmap(one, (None, 0))(y, x).reshape(-1, len(y)) / len(x) ** 0.5

        def residual(y):
            return ravel_pytree(residuals(unravel(y), args))[0]

        jacobian = jnp.vstack([rows(*term) for term in _point_terms(residuals, args)])
        r, tall = residual(y), len(jacobian) > len(y)
        gram = jacobian.T @ jacobian if tall else jacobian @ jacobian.T

        def attempt(carry):
            damping = 4 * carry[1]
            factor = jsl.cho_factor(gram + damping * jnp.eye(len(gram)))
            solved = jsl.cho_solve(factor, r @ jacobian if tall else r)
            trial = y - (solved if tall else solved @ jacobian)
            return trial, damping, jnp.sum(residual(trial) ** 2) < r @ r

        y, damping, _ = jax.lax.while_loop(
            lambda carry: ~carry[2] & (carry[1] < 1e10),
            attempt,
            (y, damping / 12, False),
        )
        return y, damping, unravel(y)

    damping = jnp.ones(())
    while True:
        flat, damping, y = step(flat, damping, args)
        yield y


SOLVERS = {
    "LM-dense": functools.partial(levenberg_marquardt, lx.QR()),
    "LM-CG": functools.partial(
        levenberg_marquardt, lx.Normal(lx.CG(rtol=0, atol=0, max_steps=100))
    ),
    "SSBroyden": ssbroyden,
    "randngd-Nystrom": functools.partial(randngd, "nystrom"),
    "randngd-RPCholesky": functools.partial(randngd, "cholesky"),
    "dense-GN": dense_gauss_newton,
    "DSGNAR": dsgnar,
    # Its authors' examples start the equation at weights from 1e-2 to 1e-6.
    "DSGNAR-weighted": functools.partial(dsgnar, interior_weight=1e-4),
    "ANaGRAM": anagram,
    # The default cutoff is absolute, and stalls on Helmholtz's equation.
    "ANaGRAM-relative": functools.partial(
        anagram,
        relative_threshold=True,
        svd_threshold=1e-4,
        linesearch="armijo",
        nb_max_steps=20,
    ),
}
