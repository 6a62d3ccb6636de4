"""float32 is float32 on a GPU, where a product rounds to ten bits by default.

Programs are lowered for CUDA and read, but not compiled, so no GPU is needed.
"""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest

import curvax as cx

HIGHEST = jax.lax.Precision.HIGHEST
ROWS, COLUMNS = 400, 150  # Too many for a dense shortcut to stand in for the iteration.
DATA = jax.ShapeDtypeStruct((ROWS, COLUMNS), np.float32)
KEY = jax.random.key(0)


@pytest.fixture(autouse=True, scope="module")
def _without_callbacks():
    """Run-time errors call back to Python, and that cannot be lowered without a GPU."""

    def blank(_, shapes, *args, **kwargs):
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    jax.clear_caches()
    with mock.patch("jax.pure_callback", blank):
        yield
    jax.clear_caches()


def precisions(function):
    """For each product in the program: the precisions of its operands, and its text."""
    lowered = jax.jit(function).trace(DATA).lower(lowering_platforms=("cuda",))
    products = re.findall(r"stablehlo\.dot_general.*", lowered.as_text())
    return [
        (set(re.findall("DEFAULT|HIGHEST|HIGH", line)) or {"DEFAULT"}, line)
        for line in products
    ]


def with_derivatives(function):
    def total(a):
        leaves = jax.tree.leaves(function(a))
        return sum(jnp.sum(x**2) for x in leaves if x.dtype == np.float32)

    return lambda a: (jax.jvp(total, (a,), (a,)), jax.grad(total)(a))


# The user's programs. lineax's `MatrixLinearOperator` asks for full precision itself.


def fit(y, a):
    return jnp.tanh(jnp.dot(a[:, : len(y)], y, precision=HIGHEST)) - a[:, -1]


def curve(y, a):
    return y[0] * jnp.exp(-y[1] * a[:, 0]) - a[:, 1]


def layers(a):
    return [a[:2, :40], a[:40, :40], a[:40, 0]]


def network(weights, a, precision=HIGHEST):
    def at(x):
        for w in weights:
            x = jnp.tanh(jnp.dot(x, w, precision=precision))
        return x

    return jax.vmap(at)(a[:, :2]) - a[:, 2]


def positive(a):
    return lx.MatrixLinearOperator(a[:COLUMNS], lx.positive_semidefinite_tag)


def gauss_newton(a, weighted=False):
    weights = lx.DiagonalLinearOperator(a[:, 0] ** 2)
    metric = lx.TaggedLinearOperator(weights, lx.positive_semidefinite_tag)
    metric = metric if weighted else None
    return cx.GaussNewtonLinearOperator(fit, a[0], a, a[0, 0], metric=metric)


def network_jacobian(a, precision=HIGHEST):
    fn = functools.partial(network, precision=precision)
    return cx.GaussNewtonLinearOperator(fn, layers(a), a).jacobian


def shallow(a, dimension=2):
    start = cx.ShallowReLU(a[:4, :dimension], a[:4, -1])
    return start, cx.Samples(a[:, :dimension], a[:, -1])


def eigen(a):
    return cx.TruncatedEigenLinearOperator(a[0, :3], a[:COLUMNS, :3])


def gram(a):
    return cx.GramLinearOperator(a[:3])


def applied(make):
    def run(a):
        operator = make(a)
        vector = jnp.full(operator.in_structure().shape, a[0, 0])
        return operator.mv(vector), operator.as_matrix(), lx.diagonal(operator)

    return run


def sketched(jacobian, a):
    sketch = cx.row_sketch(jacobian, 16, key=KEY)
    return sketch.factor, sketch.apply(a[:, 0]), cx.gram_diagonal(jacobian)


def solved(make, solver, **options):
    def run(a):
        operator = make(a)
        given = {name: jax.lax.stop_gradient(f(a)) for name, f in options.items()}
        b = a[: operator.out_size(), 0]
        return lx.linear_solve(operator, b, solver, options=given).value

    return run


def decomposed(solver):
    def run(a):
        solution = solver(positive(a), 2, key=KEY)
        return solution.eigenvalues, solution.eigenvectors

    return run


def estimated(estimate, *arguments):
    return lambda a: estimate(positive(a), *arguments, key=KEY, num_probes=2).value


def minimised(fn, solver, problem):
    return lambda a: optx.least_squares(fn, solver, *problem(a)).value


OPERATORS = {
    "gauss-newton": gauss_newton,
    "weighted": lambda a: gauss_newton(a, True),
    "eigen": eigen,
    "gram": gram,
    "woodbury": lambda a: cx.WoodburyLinearOperator(gram(a), a[0, 0]),
    "gram inverse": lambda a: cx.WoodburyLinearOperator(gram(a), a[0, 0]).inverse(),
    "eigen inverse": lambda a: cx.WoodburyLinearOperator(eigen(a), a[0, 0]).inverse(),
    "nystrom inverse": lambda a: cx.WoodburyLinearOperator(
        eigen(a), a[0, 0], complement=a[0, 1]
    ).inverse(),
    "mass": lambda a: cx.MassLinearOperator(*shallow(a)),
    "layer": lambda a: cx.LayerGaussNewtonLinearOperator(*shallow(a)),
}
CASES = {name: applied(make) for name, make in OPERATORS.items()} | {
    "sketch of a fit": lambda a: sketched(gauss_newton(a).jacobian, a),
    "sketch of a network": lambda a: sketched(network_jacobian(a), a),
    "sketch of a matrix": lambda a: sketched(lx.MatrixLinearOperator(a), a),
    "sketch with a metric": lambda a: gauss_newton(a, True).sketch(16, key=KEY).factor,
    "PCG": solved(positive, cx.PCG(1e-4), preconditioner=OPERATORS["gram inverse"]),
    "SketchedPCG": solved(lx.MatrixLinearOperator, cx.SketchedPCG()),
    "HessianSolver": solved(positive, cx.HessianSolver()),
    "Lanczos": decomposed(cx.Lanczos(basis_size=20)),
    "dense eigensolve": decomposed(cx.Lanczos(basis_size=COLUMNS)),
    "OrthogonalIteration": decomposed(cx.OrthogonalIteration()),
    "trace": estimated(cx.estimate_trace),
    "diagonal": estimated(cx.estimate_diagonal),
    "logdet": estimated(cx.estimate_logdet),
    "effective dimension": estimated(cx.estimate_effective_dimension, np.float32(1)),
    "density": estimated(cx.estimate_density, np.float32([0, 1]), 0.5),
    "HFNGD curve": minimised(curve, cx.HFNGD(), lambda a: (a[0, :2], a)),
    "HFNGD fit": minimised(fit, cx.HFNGD(), lambda a: (a[0], a)),
    "HFNGD network": minimised(network, cx.HFNGD(), lambda a: (layers(a), a)),
    "HFNGD paper": minimised(network, cx.HFNGD.paper(), lambda a: (layers(a), a)),
    "SgGN line": minimised(cx.shallow_residuals, cx.SgGN(), lambda a: shallow(a, 1)),
    "SgGN space": minimised(cx.shallow_residuals, cx.SgGN(), shallow),
    "SgGN slides": minimised(cx.shallow_residuals, cx.SgGN.slides(), shallow),
}


@pytest.mark.parametrize("name", CASES)
def test_our_products_and_their_derivatives_ask_for_full_precision(name):
    found = precisions(with_derivatives(CASES[name]))
    assert not [line for asked, line in found if asked != {"HIGHEST"}]


@pytest.mark.parametrize("precision", [None, "high", "highest"])
def test_the_sketch_keeps_the_precision_of_the_users_products(precision):
    found = precisions(lambda a: sketched(network_jacobian(a, precision), a))
    # Only the user's middle layer has a 40 × 40 operand.
    theirs = [asked for asked, line in found if re.search(r"\(.*<40x40xf32>.*->", line)]
    assert len(theirs) >= 2  # The layer, and its transpose.
    assert set().union(*theirs) == {(precision or "default").upper()}
