"""Every operator and solver under every transformation.

An entry is a function of an array of data and a key, written with curvax, and the same
function in NumPy. Differences of the second give the true derivatives. Strict dtype and
rank promotion are on throughout.
"""

import functools
import gc
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest
import scipy.linalg
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import curvax as cx
from tests.races import racing_lapack_calls

RNG = np.random.default_rng(0)
SIZE = 6
DATA = RNG.uniform(0.5, 1.5, (2, SIZE))  # A batch of two.
DIRECTIONS = RNG.normal(size=DATA.shape)
KEYS = jax.random.split(jax.random.key(0), 2)
TOLERANCES = {"float32": 2e-3, "float64": 1e-6}


class Entry(NamedTuple):
    ours: Callable  # (data, key) -> a vector
    exact: Callable  # data -> that vector, in NumPy


def tree(x):
    """The last axis as a pytree with a scalar, a vector and a matrix."""
    rest = x[..., 5:], x[..., 1:5].reshape(*x.shape[:-1], 2, 2)
    return {"a": x[..., 0], "b": rest[::-1]}


def flat(pytree):
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(pytree)])


def drawn(*shape):
    """An array that depends on the data, and has their dtype and namespace."""
    base, slopes = RNG.normal(size=shape), RNG.normal(size=(*shape, SIZE)) / 10
    return lambda x: base.astype(x.dtype) + slopes.astype(x.dtype) @ x


def times(matrix, v):
    return tree(matrix @ flat(v))


def as_operator(matrix, tags=()):
    """A matrix as an operator between pytrees."""
    mv, structure = (
        jax.tree_util.Partial(times, matrix),
        jax.eval_shape(tree, matrix[0]),
    )
    return lx.FunctionLinearOperator(mv, structure, tags, closure_convert=False)


# Operators. Each is built on `tree`, beside its dense matrix.

N = 40  # More than a block of `as_matrix`, and than the eigensolvers' bases.
factor, tall, vector, image = drawn(3, N), drawn(60, N), drawn(N), drawn(60)
BASIS = np.linalg.qr(RNG.normal(size=(N, N)))[0]


def batch_residuals(y, matrix):
    return jnp.tanh(matrix @ flat(y))


def tree_residuals(y, matrix):
    return tree(batch_residuals(y, matrix))


def gauss_newton(x, weighted=False):
    metric = None
    if weighted:
        weights = lx.DiagonalLinearOperator(tree(image(x) ** 2))
        metric = lx.TaggedLinearOperator(weights, lx.positive_semidefinite_tag)
    y, args = tree(vector(x) / 20), tall(x)
    return cx.GaussNewtonLinearOperator(
        tree_residuals, y, args, 20 * x[0], metric=metric
    )


def dense_jacobian(x):
    return tall(x) / np.cosh(tall(x) @ vector(x) / 20)[:, None] ** 2


def dense_gauss_newton(x, weighted=False):
    weights = image(x) ** 2 if weighted else 1
    return dense_jacobian(x).T * weights @ dense_jacobian(x) + 20 * x[0] * np.eye(N)


def orthonormal(x):
    """Three rows, reflected in a mirror that moves with the data."""
    rows, v = BASIS[:3].astype(x.dtype), vector(x)
    return rows - 2 * (rows @ v)[:, None] * v[None] / (v @ v)


def eigen(x, rows=orthonormal):
    columns = jax.tree.map(lambda v: jnp.moveaxis(v, 0, -1), tree(rows(x)))
    return cx.TruncatedEigenLinearOperator(x[:3], columns)


def dense_eigen(x, rows=orthonormal):
    return rows(x).T * x[:3] @ rows(x)


def gram(x):
    return cx.GramLinearOperator(tree(factor(x)))


def dense_gram(x):
    return factor(x).T @ factor(x)


def nystrom(x):
    return cx.WoodburyLinearOperator(eigen(x), x[3], complement=x[4])


def dense_nystrom(x):
    inside = orthonormal(x).T @ orthonormal(x)
    return dense_eigen(x) + x[3] * inside + x[4] * (np.eye(N) - inside)


def woodbury(make, dense):
    return (
        lambda x: cx.WoodburyLinearOperator(make(x), x[3]),
        lambda x: dense(x) + x[3] * np.eye(N),
    )


def inverse(make, dense):
    return lambda x: make(x).inverse(), lambda x: np.linalg.inv(dense(x))


planes, points = drawn(4, 3), drawn(30, 2)


def sampled(kind, features):
    def make(x):
        network = cx.ShallowReLU(planes(x)[:, 1:], planes(x)[:, 0])
        return kind(network, cx.Samples(points(x), points(x)[:, 0], image(x)[:30] ** 2))

    def dense(x):
        y = np.vstack([np.ones(30), points(x).T])
        rows = features(planes(x) @ y, y)
        return rows * image(x)[:30] ** 2 @ rows.T

    return make, dense


def operator_entry(make, dense):
    """A product, and then the matrix times that."""

    def ours(x, _):
        operator = make(x)
        structure = operator.in_structure()
        v = vector(x)[: operator.in_size()]
        v = tree(v) if isinstance(structure, dict) else v.reshape(structure.shape)
        product = flat(operator.mv(v))
        return jnp.append(product, operator.as_matrix() @ product)

    def exact(x):
        product = dense(x) @ vector(x)[: len(dense(x))]
        return np.append(product, dense(x) @ product)

    return Entry(ours, exact)


def with_rows(function):
    return functools.partial(function, rows=factor)


def soft_maximum(z):
    return jax.nn.logsumexp(flat(z))


def dense_fisher(x):
    p = scipy.special.softmax(np.tanh(tall(x) @ vector(x) / 20))
    return dense_jacobian(x).T @ (np.diag(p) - np.outer(p, p)) @ dense_jacobian(x)


def dense_hessian(x):
    z = tall(x) @ vector(x) / 20
    return -2 * tall(x).T * np.tanh(z) @ dense_jacobian(x)


def at_data(kind, fn, rows=60, **kwargs):
    return lambda x: kind(fn, tree(vector(x) / 20), tall(x)[:rows], **kwargs)


def batch_term(y, batch):
    return cx.GaussNewtonLinearOperator(batch_residuals, y, batch)


def decayed(rate, values):
    return jnp.exp(-rate * values / 500)


def root_of(make, dense):
    return lambda x: make(x).sqrt(), lambda x: scipy.linalg.sqrtm(dense(x))


OPERATORS = {
    "hessian": (
        at_data(cx.HessianLinearOperator, lambda y, a: batch_residuals(y, a).sum()),
        dense_hessian,
    ),
    "fisher": (
        at_data(cx.GaussNewtonLinearOperator, tree_residuals, loss=soft_maximum),
        dense_fisher,
    ),
    "tangent kernel": (
        at_data(cx.TangentKernelLinearOperator, tree_residuals, 20),
        lambda x: dense_jacobian(x)[:20] @ dense_jacobian(x)[:20].T,
    ),
    "batch sum": (
        at_data(cx.BatchSumLinearOperator, batch_term, batch_size=25),
        lambda x: dense_jacobian(x).T @ dense_jacobian(x),
    ),
    "woodbury root": root_of(*woodbury(gram, dense_gram)),
    "complement root": root_of(nystrom, dense_nystrom),
    "gauss-newton": (gauss_newton, dense_gauss_newton),
    "weighted": (
        lambda x: gauss_newton(x, True),
        lambda x: dense_gauss_newton(x, True),
    ),
    "eigen": (eigen, dense_eigen),
    "gram": (gram, dense_gram),
    "woodbury": woodbury(gram, dense_gram),
    "nystrom": (nystrom, dense_nystrom),
    "eigen inverse": inverse(*woodbury(eigen, dense_eigen)),
    "skew inverse": inverse(*woodbury(with_rows(eigen), with_rows(dense_eigen))),
    "gram inverse": inverse(*woodbury(gram, dense_gram)),
    "nystrom inverse": inverse(nystrom, dense_nystrom),
    "mass": sampled(
        cx.MassLinearOperator, lambda z, y: np.vstack([y[:1], np.maximum(z, 0)])
    ),
    "layer": sampled(
        cx.LayerGaussNewtonLinearOperator,
        lambda z, y: ((z > 0)[:, None] * y[None]).reshape(12, -1),
    ),
}


# The row sketch and the linear solvers.


def batch_jacobian(x):
    y = tree(vector(x) / 20)
    return cx.GaussNewtonLinearOperator(batch_residuals, y, tall(x)).jacobian


def sketched_product(x, key):
    """Some of Jv, plus Yv − SJv, which vanishes whatever S is drawn."""
    sketch = cx.row_sketch(batch_jacobian(x), 8, key=key)
    z = tall(x) @ vector(x)
    product = z / jnp.cosh(z / 20) ** 2
    return product[:8] + sketch.factor @ vector(x) - sketch.apply(product)


def pcg(x, key):
    operator = gauss_newton(x)
    sketch = cx.row_sketch(operator.jacobian, 8, key=key)
    preconditioner = cx.WoodburyLinearOperator(sketch, 200.0).inverse()
    options = {"preconditioner": jax.lax.stop_gradient(preconditioner)}
    solution = lx.linear_solve(
        operator, tree(vector(x)), cx.PCG(1e-10), options=options
    )
    return flat(solution.value)


def sketched_pcg(x, key):
    """Its gradient solves with the wide transpose."""
    solver = cx.SketchedPCG(key=key)
    return flat(lx.linear_solve(as_operator(tall(x)), tree(image(x)), solver).value)


def matrix_function(x, _):
    f = eqx.Partial(decayed, x[0])
    operator = cx.MatrixFunctionLinearOperator(gauss_newton(x), f)
    return flat(operator.mv(tree(vector(x))))


def dense_function(x):
    return scipy.linalg.expm(-x[0] * dense_gauss_newton(x) / 500) @ vector(x)


def approximated(x, key):
    """At the operator's own rank, the approximation is exact."""
    return flat(cx.nystrom(gram(x), 3, key=key).mv(tree(vector(x))))


def block_product(x, _):
    columns = jax.vmap(tree, 0, -1)(tall(x)[:9])
    return flat(cx.multiply(gauss_newton(x, True), columns))


def best_of_rank_two(x, key):
    found = cx.truncated_svd(as_operator(tall(x)), 2, key=key)
    left, right = (
        jax.vmap(flat, -1)(v) for v in (found.left_vectors, found.right_vectors)
    )
    return found.singular_values * (right @ vector(x)) @ left


def dense_rank_two(x):
    left, values, right = np.linalg.svd(tall(x))
    return left[:, :2] @ (values[:2] * (right[:2] @ vector(x)))


def misfit(y, args):
    return tree(args[0] @ flat(y) - args[1])


def errors(x, _):
    start = tree(jnp.zeros(8, x.dtype))
    return flat(cx.standard_errors(misfit, start, (tall(x)[:, :8], image(x))))


def dense_errors(x):
    inverse = np.linalg.inv(tall(x)[:, :8].T @ tall(x)[:, :8])
    return np.sqrt(np.diag(inverse) * np.sum(image(x) ** 2) / 52)


LINEAR = {
    "matrix function": Entry(matrix_function, dense_function),
    "nystrom approximation": Entry(approximated, lambda x: dense_gram(x) @ vector(x)),
    "multiply": Entry(
        block_product, lambda x: np.ravel(dense_gauss_newton(x, True) @ tall(x)[:9].T)
    ),
    "woodbury logdet": Entry(
        lambda x, _: cx.WoodburyLinearOperator(gram(x), x[3]).logdet()[None],
        lambda x: np.linalg.slogdet(dense_gram(x) + x[3] * np.eye(N))[1][None],
    ),
    "truncated_svd": Entry(best_of_rank_two, dense_rank_two),
    "standard_errors": Entry(errors, dense_errors),
    "row_sketch": Entry(
        sketched_product, lambda x: (dense_jacobian(x) @ vector(x))[:8]
    ),
    "gram_diagonal": Entry(
        lambda x, _: flat(cx.gram_diagonal(batch_jacobian(x))),
        lambda x: np.sum(dense_jacobian(x) ** 2, axis=0),
    ),
    "PCG": Entry(pcg, lambda x: np.linalg.solve(dense_gauss_newton(x), vector(x))),
    "SketchedPCG": Entry(sketched_pcg, lambda x: np.linalg.pinv(tall(x)) @ image(x)),
}


# Eigensolvers and spectral estimates.


def spiked(x):
    return factor(x).T @ factor(x) + np.diag(np.linspace(-2, 2, N, dtype=x.dtype))


def eigensolver_entry(solver, which="largest"):
    sign = 1 if which == "largest" else -1

    def ours(x, key):
        operator = as_operator(sign * spiked(x), lx.symmetric_tag)
        solution = solver(operator, 2, key=key, which=which)
        rows = jax.vmap(flat, -1)(solution.eigenvectors)
        out = sign * solution.eigenvalues * (rows @ vector(x)) @ rows
        return jnp.where(solution.result == lx.RESULTS.successful, out, jnp.nan)

    def exact(x):
        values, columns = scipy.linalg.eigh(spiked(x), subset_by_index=(N - 2, N - 1))
        return columns @ (values * (vector(x) @ columns))

    return Entry(ours, exact)


def estimate_entry(estimate, exact):
    """Random signs see a diagonal matrix exactly, and so does a full run."""

    def ours(x, key):
        operator = lx.DiagonalLinearOperator(tree(x))
        return flat(estimate(operator, x, key=key, num_probes=2).value)

    return Entry(ours, lambda x: np.ravel(exact(x)))


GRID = np.linspace(0, 2, 5)
SPECTRAL = {
    "Lanczos": eigensolver_entry(cx.Lanczos(basis_size=20)),
    "OrthogonalIteration": eigensolver_entry(cx.OrthogonalIteration()),
    "smallest": eigensolver_entry(cx.Lanczos(basis_size=20), "smallest"),
    "magnitude": eigensolver_entry(cx.Lanczos(), "magnitude"),
    "function trace": estimate_entry(
        lambda a, x, **k: cx.estimate_trace(a, eqx.Partial(decayed, 500 * x[0]), **k),
        lambda x: np.exp(-x[0] * x).sum(),
    ),
    "dense eigensolve": eigensolver_entry(cx.Lanczos()),
    "trace": estimate_entry(lambda a, x, **k: cx.estimate_trace(a, **k), np.sum),
    "diagonal": estimate_entry(lambda a, x, **k: cx.estimate_diagonal(a, **k), np.copy),
    "logdet": estimate_entry(
        lambda a, x, **k: cx.estimate_logdet(a, x[0], **k),
        lambda x: np.log(x + x[0]).sum(),
    ),
    "effective dimension": estimate_entry(
        lambda a, x, **k: cx.estimate_effective_dimension(a, x[0], **k),
        lambda x: np.sum(x / (x + x[0])),
    ),
    "density": estimate_entry(
        lambda a, x, **k: cx.estimate_density(a, GRID, 0.5, **k),
        lambda x: np.exp(-2 * (GRID[:, None] - x) ** 2).mean(1) / (np.pi / 2) ** 0.5,
    ),
}


# Minimisers. The residuals do not vanish, so the derivative needs the true Hessian.


def curved(y, args):
    matrix, target = args
    z = matrix @ flat(y)
    return tree(z + jnp.sin(z) / 4 - target)


def hfngd_entry(unknowns, **settings):
    def ours(x, key):
        args = tall(x)[:, :unknowns], image(x)
        start = tree(jnp.zeros(unknowns, x.dtype))
        solver = cx.HFNGD(key=key, **settings)
        return flat(optx.least_squares(curved, solver, start, args).value)

    def exact(x):
        matrix, y = tall(x)[:, :unknowns], np.zeros(unknowns)
        for _ in range(40):
            z = matrix @ y
            jacobian = (1 + np.cos(z) / 4)[:, None] * matrix
            y -= np.linalg.lstsq(jacobian, z + np.sin(z) / 4 - image(x))[0]
        return y

    return Entry(ours, exact)


CLOUD = RNG.uniform(-1, 1, (60, 2))
CLOUD[:, 0] += 0.2 * np.sign(CLOUD[:, 0])  # No point is near the neuron's plane.
ACTIVE = CLOUD[:, 0] > 0


def ramp(x, dimension, noise=1e-2):
    cloud = CLOUD[:, :dimension].astype(x.dtype)
    return cloud, x[0] * cloud[:, 0] * ACTIVE.astype(x.dtype) + x[1] + noise * image(x)


def one_neuron(dimension, dtype):
    weights = np.eye(1, dimension, dtype=dtype)
    return cx.ShallowReLU(weights, np.full(1, 0.05, dtype))


def ramp_fit(x, dimension, noise=1e-2):
    """One neuron fits a constant on one side of its plane, and a line on the other."""
    cloud, values = ramp(x, dimension, noise)
    design = np.column_stack([np.ones(60), ACTIVE, ACTIVE[:, None] * cloud])
    return design @ np.linalg.lstsq(design, values)[0]


def sggn_entry(dimension, solver):
    def ours(x, _):
        samples = cx.Samples(*ramp(x, dimension))
        start = one_neuron(dimension, x.dtype)
        adjoint = optx.ImplicitAdjoint(lx.SVD())
        solution = optx.least_squares(
            cx.shallow_residuals, solver, start, samples, adjoint=adjoint
        )
        return jax.vmap(solution.value)(samples.points)

    return Entry(ours, lambda x: ramp_fit(x, dimension))


MINIMISERS = {
    "HFNGD dense": hfngd_entry(8),
    "HFNGD sketch": hfngd_entry(8, policy=cx.SketchPolicy(), control=cx.BoldControl()),
    "SgGN line": sggn_entry(1, cx.SgGN()),
    "SgGN space": sggn_entry(2, cx.SgGN()),
}
ENTRIES = {name: operator_entry(*pair) for name, pair in OPERATORS.items()}
ENTRIES |= LINEAR | SPECTRAL | MINIMISERS


# The transformations.


@functools.cache
def truth(name):
    """The values and the Jacobians for the batch."""
    exact, h = ENTRIES[name].exact, 1e-5

    def jacobian(x):
        return np.stack([exact(x + e) - exact(x - e) for e in h * np.eye(SIZE)], 1)

    return np.stack([exact(x) for x in DATA]), np.stack(
        [jacobian(x) / (2 * h) for x in DATA]
    )


def assert_close(found, expected, dtype):
    assert found.dtype == dtype
    assert_allclose(found, expected, atol=TOLERANCES[dtype] * np.abs(expected).max())


def live_referrers(trace, collect=gc.collect, search=gc.get_referrers):
    """Collect garbage only if a tracer may be some. The checker would every time."""
    if any(isinstance(x, jax.core.Tracer) for x in search(trace)):
        collect()
        return search(trace)
    return []


def traced_without_leaks(function, *arguments):
    gc.freeze()  # The checker searches the heap after every trace. Spare it the old.
    try:
        with (
            jax.checking_leaks(),
            mock.patch.multiple(gc, collect=lambda: 0, get_referrers=live_referrers),
        ):
            return jax.jit(function).trace(*arguments)
    finally:
        gc.unfreeze()


# Equinox's closure conversion keeps old tracers. lineax's derivative rules use it for
# these, so there the checker sees the solve alone.
UNCHECKED_DERIVATIVES = ["SketchedPCG", *MINIMISERS]
# These take long to compile, and have quicker tests of their own.
DEAR = (
    "matrix function|truncated_svd|smallest|batch sum|.* root|standard_errors|multiply"
    "|fisher|tangent kernel|function trace|nystrom approximation"
)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", ENTRIES)
@pytest.mark.slow(but=f"^(?!{DEAR}).*(?<!line)(?<!Iteration)(?<!skew inverse)-float32")
def test_jit_vmap_jvp_and_grad(name, dtype):
    def transformed(x, direction, key):
        def ours(x):
            return ENTRIES[name].ours(x, key)

        value, tangent = jax.jvp(ours, (x,), (direction,))
        # The gradient waits for the tangent, so that the two cannot race.
        x += 0 * (tangent[0] + value[0])
        return value, tangent, jax.grad(lambda x: jnp.sum(ours(x) ** 2) / 2)(x)

    batch = DATA.astype(dtype), DIRECTIONS.astype(dtype), KEYS
    if name in UNCHECKED_DERIVATIVES:
        traced_without_leaks(jax.vmap(ENTRIES[name].ours), batch[0], KEYS)
        traced = jax.jit(jax.vmap(transformed)).trace(*batch)
    else:
        traced = traced_without_leaks(jax.vmap(transformed), *batch)
    compiled = traced.lower().compile()
    assert not racing_lapack_calls(compiled)
    values, tangents, gradients = compiled(*batch)
    expected, jacobians = truth(name)
    assert_close(values, expected, dtype)
    assert_close(tangents, np.einsum("bij,bj->bi", jacobians, DIRECTIONS), dtype)
    assert_close(gradients, np.einsum("bij,bi->bj", jacobians, expected), dtype)


@pytest.fixture
def compilations():
    """The durations of the compilations so far."""
    durations = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            durations.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield durations
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("name", ENTRIES)
@pytest.mark.slow(but=f"^(?!SgGN|HFNGD dense|{DEAR})")
def test_a_plain_call_compiles_once_and_repeats_itself(name, compilations):
    ours, data, keys = ENTRIES[name].ours, list(jnp.asarray(DATA)), list(KEYS)
    first = ours(data[0], keys[0])
    compilations.clear()
    second, again = ours(data[1], keys[1]), ours(data[0], keys[0])
    assert not compilations
    assert_close(np.stack([first, second]), truth(name)[0], "float64")
    assert_array_equal(again, first)


@pytest.mark.parametrize(
    "entry",
    [
        hfngd_entry(8, policy=cx.EigenPolicy(), control=cx.LineSearchControl()),
        sggn_entry(2, cx.SgGN.slides()),
    ],
    ids=["paper", "slides"],
)
@pytest.mark.slow
def test_the_published_methods_cannot_hang_under_vmap(entry):
    compiled = jax.jit(jax.vmap(entry.ours)).lower(DATA, KEYS).compile()
    assert not racing_lapack_calls(compiled)


def test_our_own_checks_pass_the_leak_checker_and_still_raise():
    def product(damping):
        operator = cx.WoodburyLinearOperator(gram(DATA[0]), damping)
        return flat(operator.mv(tree(vector(DATA[0]))))

    with jax.checking_leaks():
        compiled = jax.jit(product).lower(1.0).compile()
    expected = (dense_gram(DATA[0]) + np.eye(N)) @ vector(DATA[0])
    assert_close(compiled(1.0), expected, "float64")
    with pytest.raises(Exception, match="`damping` is negative"):
        jax.block_until_ready(compiled(-1.0))


def test_the_guards_see_what_they_look_for(compilations):
    def races(function):
        batch = np.ones((2, 3, 3))
        return racing_lapack_calls(jax.jit(jax.vmap(function)).lower(batch).compile())

    def looped(a):
        return jax.lax.fori_loop(0, 3, lambda _, a: jnp.linalg.eigh(a)[1], a)

    assert races(lambda a: looped(a) + jnp.linalg.cholesky(a))
    assert not races(lambda a: looped(jnp.linalg.cholesky(a)))
    assert len(compilations) == 2
    kept = []
    with pytest.raises(Exception, match="Leaked trace"):
        traced_without_leaks(lambda x: kept.append(x), 1.0)


# What optimistix wraps round a minimiser. HFNGD's are in its test_adjoints.py.


@pytest.mark.slow
def test_sggn_with_aux_in_best_so_far_and_root_find():
    def fn(network, samples):
        return cx.shallow_residuals(network, samples), network.constant

    def solve(method, solver, noise):
        samples = cx.Samples(*ramp(DATA[0], 1, noise))
        start = one_neuron(1, "float64")
        return method(fn, solver, start, samples, has_aux=True, throw=False)

    for method, solver, noise in [
        (optx.least_squares, optx.BestSoFarLeastSquares(cx.SgGN()), 1e-2),
        (optx.root_find, cx.SgGN(), 0),
    ]:
        solution = solve(method, solver, noise)
        assert solution.result == optx.RESULTS.successful
        assert solution.aux == solution.value.constant
        fitted = jax.vmap(solution.value)(CLOUD[:, :1])
        assert_close(fitted, ramp_fit(DATA[0], 1, noise), "float64")
    assert solve(optx.root_find, cx.SgGN(), 1e-2).result != optx.RESULTS.successful


def sggn_gradient(adjoint):
    def total(x):
        samples, start = cx.Samples(*ramp(x, 1)), one_neuron(1, "float64")
        solution = optx.least_squares(
            cx.shallow_residuals, cx.SgGN(), start, samples, adjoint=adjoint
        )
        return jnp.sum(jax.vmap(solution.value)(samples.points) ** 2) / 2

    return eqx.filter_jit(jax.grad(total))(jnp.asarray(DATA[0]))


@pytest.mark.parametrize(
    "adjoint",
    [optx.ImplicitAdjoint(), optx.RecursiveCheckpointAdjoint()],
    ids=["implicit", "checkpointed"],
)
@pytest.mark.slow
def test_sggn_with_an_adjoint(adjoint):
    values, jacobians = truth("SgGN line")
    gradient = sggn_gradient(adjoint)
    assert_close(gradient, values[0] @ jacobians[0], "float64")
