"""Functions of an operator, low-rank approximations and both ends of a spectrum."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.fft
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import curvax as cx

KEY, N, seeds = jax.random.key(0), 150, st.integers(0, 1000)
BASIS = np.linalg.qr(np.random.default_rng(0).normal(size=(N, N)))[0]
DECAYING = 100 * 0.6 ** np.arange(N)


def dense(values):
    return BASIS * values @ BASIS.T


def symmetric(values, tag=lx.symmetric_tag):
    return lx.MatrixLinearOperator(jnp.asarray(dense(values)), tag)


def positive(values):
    return symmetric(values, lx.positive_semidefinite_tag)


def spectrum(seed):
    """Spread, with outliers, or with only a few distinct values."""
    rng = np.random.default_rng(seed)
    kinds = rng.uniform(0.01, 9, N), DECAYING + 0.01, rng.choice([0.1, 1, 50], N)
    return kinds[seed % 3]


@pytest.mark.parametrize("f", [jnp.log, jax.lax.rsqrt, jnp.cos])
@pytest.mark.slow(but="rsqrt")
@given(seeds)
def test_a_function_times_a_vector_is_within_its_error(f, seed):
    values, v = spectrum(seed), np.random.default_rng(seed).normal(size=N)
    found = cx.MatrixFunctionLinearOperator(positive(values), f).estimate(v)
    expected = dense(np.asarray(f(values))) @ v
    assert found.result == lx.RESULTS.successful
    size = np.linalg.norm(expected)
    assert np.linalg.norm(found.value - expected) <= found.error + 1e-12 * size
    assert found.error <= 2e-8 * size


def test_a_cheap_operator_takes_two_passes_and_no_basis(optimised):
    def laplacian(u):
        p = jnp.pad(u, 1)
        return 4 * u - p[2:, 1:-1] - p[:-2, 1:-1] - p[1:-1, 2:] - p[1:-1, :-2]

    v = np.random.default_rng(0).normal(size=(200, 200))
    operator = lx.FunctionLinearOperator(
        laplacian, jax.eval_shape(lambda: v), lx.symmetric_tag
    )
    heat = cx.MatrixFunctionLinearOperator(operator, lambda x: jnp.exp(-100 * x))
    found, line = heat.estimate(v), 2 - 2 * np.cos(np.pi * np.arange(1, 201) / 201)
    modes = np.exp(-100 * np.add.outer(line, line)) * scipy.fft.dstn(v, 1)
    expected = scipy.fft.idstn(modes, 1)
    assert np.linalg.norm(found.value - expected) <= found.error
    assert found.error <= 2e-8 * np.linalg.norm(expected)
    assert 200 < found.num_products < 500


@pytest.mark.slow
def test_the_derivative_where_the_vector_is_an_eigenvector():
    values, way = spectrum(2) / 50, np.random.default_rng(0).normal(size=(N, N))
    way, v = way + way.T, BASIS[:, 0]

    def product(h, rate):
        operator = lx.MatrixLinearOperator(dense(values) + h * way, lx.symmetric_tag)
        return cx.MatrixFunctionLinearOperator(
            operator, lambda x: jnp.exp(rate * x)
        ).mv(v)

    value, change = scipy.linalg.expm_frechet(dense(values), way)
    in_h, in_rate = jax.jit(jax.grad(lambda *x: product(*x).sum(), (0, 1)))(0.0, 1.0)
    assert_allclose(in_h, np.sum(change @ v), rtol=1e-6)
    assert_allclose(in_rate, np.sum(dense(values) @ value @ v), rtol=1e-6)
    with pytest.raises(NotImplementedError, match="only once"):
        jax.eval_shape(jax.hessian(product), 0.0, 1.0)


def on_diagonal(values, f, **kwargs):
    function = cx.MatrixFunctionLinearOperator(
        lx.DiagonalLinearOperator(values), f, **kwargs
    )
    return function.estimate(jnp.ones_like(values))


@pytest.mark.slow
def test_extreme_scales_flat_functions_and_rebound_variables():
    for scale in 1e-22, 1e19:
        values = scale * jnp.linspace(1, 100, 200, dtype="float32")
        error = (on_diagonal(values, jnp.sqrt).value - values**0.5) / scale**0.5
        assert np.linalg.norm(error) <= 3.5e-4 * np.linalg.norm((values / scale) ** 0.5)

    def f(x):
        return 1 - jnp.exp(-rate * x)

    values = jnp.linspace(0, 1, 300)
    for rate in 1, 1e4:
        assert_allclose(
            on_diagonal(values, f).value, 1 - np.exp(-rate * values), atol=1e-6
        )
    found = on_diagonal(values, lambda x: jnp.exp(-1e6 * x), max_steps=20)
    assert found.result == lx.RESULTS.max_steps_reached


@pytest.mark.slow
def test_derivatives_that_are_harder_than_their_values():
    values, way = jnp.linspace(1e-3, 1, 300), np.ones((4, 4)) - np.eye(4)
    slope = jax.jacfwd(lambda p: on_diagonal(values, lambda x: x**p).value)(0.0)
    assert_allclose(slope, np.log(values), atol=1e-6)

    def approximated(h):  # Its eigenvalues are all equal.
        operator = lx.MatrixLinearOperator(np.eye(4) + h * way, lx.symmetric_tag)
        return cx.nystrom(operator, 4, key=KEY).mv(np.eye(4)[0])

    assert_allclose(jax.jacfwd(approximated)(0.0), way[0], atol=1e-12)


def test_each_failure_of_a_function_is_named():
    def result(matrix, **kwargs):
        operator = lx.MatrixLinearOperator(jnp.asarray(matrix), lx.symmetric_tag)
        function = cx.MatrixFunctionLinearOperator(
            operator, jax.lax.rsqrt, max_steps=20
        )
        return function, function.estimate(np.ones(N)).result

    codes = lx.RESULTS
    assert result(dense(spectrum(0) - 1))[1] == codes.nonfinite_input
    assert result(dense(spectrum(0)))[1] == codes.max_steps_reached
    assert result(np.eye(N) + np.tri(N) / N)[1] == codes.breakdown
    assert result(np.diag(np.resize([1e-15, 1], N)))[1] == codes.singular
    with pytest.raises(Exception, match="f is not finite"):
        result(dense(spectrum(0) - 1))[0].mv(np.ones(N))
    with pytest.raises(ValueError, match="each entry"):
        cx.MatrixFunctionLinearOperator(positive(DECAYING), jnp.sum)
    with pytest.raises(ValueError, match="`f` is not finite"):
        cx.estimate_trace(symmetric(spectrum(0) - 1), jnp.log, key=KEY)


@pytest.mark.slow
@given(seeds)
def test_the_trace_of_a_function(seed):
    values = spectrum(seed) - 3
    operator, key = symmetric(values), jax.random.key(seed)
    found = cx.estimate_trace(operator, jnp.tanh, key=key, num_probes=6, num_steps=20)
    assert abs(found.value - np.tanh(values).sum()) <= 5 * found.error


@given(seeds)
def test_nystrom_is_below_the_operator_and_knows_its_error(seed):
    values = DECAYING * (np.arange(N) < [0, 7, N][seed % 3])
    found = cx.nystrom(positive(values), 20, key=jax.random.key(seed))
    left = dense(values) - found.as_matrix()
    assert np.linalg.eigvalsh(left)[0] > -1e-9
    assert np.linalg.norm(left) <= 2 * found.error + 1e-9 <= 300 * values[20] + 1e-8
    assert_allclose(found.eigenvectors.T @ found.eigenvectors, np.eye(20), atol=1e-10)


def test_nystrom_refuses_what_is_not_positive_or_symmetric():
    with pytest.raises(ValueError, match="negative eigenvalue"):
        cx.nystrom(symmetric(DECAYING * np.resize([1, -1], N)), 20, key=KEY)
    with pytest.raises(ValueError, match="show that it is not"):
        cx.nystrom(lx.MatrixLinearOperator(jnp.tri(N), lx.symmetric_tag), 20, key=KEY)


@pytest.mark.parametrize("rank", [3, 9])
@pytest.mark.slow(but="3")
@given(seeds, st.sampled_from([1e-6, 1.0]))
def test_woodburys_logdet_and_root(rank, seed, damping):
    rows, scale = np.split(
        np.random.default_rng(seed).normal(size=(rank + 1, 6)), [rank]
    )
    operator = cx.WoodburyLinearOperator(
        cx.GramLinearOperator(rows), damping, scale=scale[0]
    )
    matrix = (rows * scale).T @ (rows * scale) + damping * np.eye(6)
    assert_allclose(operator.logdet(), np.linalg.slogdet(matrix)[1], atol=1e-6)
    assert_allclose(operator.sqrt().as_matrix(), scipy.linalg.sqrtm(matrix), atol=1e-9)


def near(damping):
    return cx.WoodburyLinearOperator(
        cx.nystrom(positive(DECAYING), 20, key=KEY), damping
    )


def test_a_preconditioned_logdet_and_its_derivative_need_few_steps():
    def logdet(damping):
        settings = {"num_probes": 8, "num_steps": 4, "preconditioner": near(0.1)}
        found = cx.estimate_logdet(positive(DECAYING), damping, key=KEY, **settings)
        return found.value, found.error

    (value, error), slope = jax.value_and_grad(logdet, has_aux=True)(0.1)
    assert abs(value - np.log(DECAYING + 0.1).sum()) <= 4 * error < 0.5
    assert_allclose(slope, np.sum(1 / (DECAYING + 0.1)), rtol=0.02)


@pytest.mark.slow
def test_a_preconditioner_steadies_the_other_estimates():
    operator, settings = positive(DECAYING + 0.1), {"key": KEY, "num_probes": 8}
    settings |= {"preconditioner": near(0.1), "num_steps": 16}
    trace = cx.estimate_trace(operator, **settings)
    assert abs(trace.value - np.sum(DECAYING + 0.1)) <= 4 * trace.error < 0.1
    found = cx.estimate_effective_dimension(positive(DECAYING), 0.1, **settings)
    assert abs(found.value - np.sum(DECAYING / (DECAYING + 0.1))) <= 4 * found.error < 1


@pytest.mark.parametrize("given_as", ["covariance", "precision"])
@pytest.mark.parametrize("preconditioned", [False, True])
@pytest.mark.slow
def test_samples_have_the_right_covariance(given_as, preconditioned):
    values, settings = (
        DECAYING + 0.1,
        {"preconditioner": near(0.1)} if preconditioned else {},
    )
    samples = cx.sample_gaussian(
        200, key=KEY, **{given_as: positive(values)}, **settings
    )
    white = (
        np.asarray(samples)
        @ BASIS
        * values ** (0.5 if given_as == "precision" else -0.5)
    )
    assert abs(np.mean(white**2) - 1) < 0.03
    assert np.abs(white.T @ white / 200 - np.eye(N)).max() < 0.45


@pytest.mark.parametrize("which", ["smallest", "magnitude"])
@pytest.mark.slow
@given(seeds)
def test_either_end_of_a_spectrum(which, seed):
    values = spectrum(seed) * [1, -1, np.resize([1, -1, 0], N)][seed // 3 % 3]
    found = cx.Lanczos()(symmetric(values), 6, key=KEY, which=which)
    assert found.result == lx.RESULTS.successful
    if which == "smallest":
        assert_allclose(found.eigenvalues, np.sort(values)[:6], atol=1e-8)
    else:
        assert_allclose(abs(found.eigenvalues), -np.sort(-abs(values))[:6], atol=1e-8)
    vectors = np.asarray(found.eigenvectors)
    assert_allclose(vectors.T @ vectors, np.eye(6), atol=1e-8)
    assert_allclose(
        dense(values) @ vectors, vectors * found.eigenvalues[None], atol=1e-7
    )


@pytest.mark.slow
@given(seeds)
def test_singular_triplets_of_any_size_and_rank(seed):
    values = [0.01 ** np.arange(90), 1 / np.arange(1, 91), np.arange(90) < 3][seed % 3]
    right = np.linalg.qr(np.random.default_rng(seed).normal(size=(90, 90)))[0]
    matrix = BASIS[:, :90] * values @ right
    found = cx.truncated_svd(lx.MatrixLinearOperator(jnp.asarray(matrix)), 6, key=KEY)
    s, u, v = map(
        np.asarray, (found.singular_values, found.left_vectors, found.right_vectors)
    )
    assert found.result == lx.RESULTS.successful
    assert_allclose(s, values[:6], atol=1e-10)
    assert_allclose([u.T @ u, v.T @ v], [np.eye(6)] * 2, atol=1e-10)
    assert_allclose(
        np.vstack([matrix @ v, matrix.T @ u]), np.vstack([u, v]) * s, atol=1e-9
    )


@given(seeds)
def test_the_lanczos_factorisation_holds(seed):
    values, start = spectrum(seed), np.random.default_rng(seed).normal(size=N)
    found = cx.lanczos_factorisation(symmetric(values), start, 12, key=KEY)
    basis, beside = np.asarray(found.basis), np.diag(found.off_diagonal, 1)
    image = basis @ (np.diag(found.diagonal) + beside + beside.T)
    image[:, -1] += found.remainder
    assert_allclose(dense(values) @ basis, image, atol=1e-10)
    assert_allclose(basis.T @ basis, np.eye(12), atol=1e-12)
    assert_allclose(basis[:, 0], start / np.linalg.norm(start), atol=1e-12)
