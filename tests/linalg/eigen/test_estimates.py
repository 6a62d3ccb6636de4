import functools

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.fft
from jax.scipy.fft import dct, idct
from scipy.stats import norm

import curvax as cx
from tests.linalg.systems import assert_full_precision

KEY = jax.random.key(0)
N = 300
LARGE = 1100  # More than the 1,088 products that an estimate samples by default.
SPECTRA = {
    "even": lambda n: np.linspace(1, 2, n),
    "geometric": lambda n: 0.7 ** np.arange(n),
    "wide": lambda n: np.logspace(0, -8, n),
    "outliers": lambda n: np.r_[1e4, 1e3, np.linspace(1, 0, n - 2)],
    "low rank": lambda n: np.r_[3.0, 2, 1, np.zeros(n - 3)],
    "identity": np.ones,
    "zero": np.zeros,
}
DAMPINGS = np.array([1e-6, 1e-3, 1.0])
spectra = pytest.mark.parametrize("spectrum", SPECTRA.values(), ids=SPECTRA)
either_way = pytest.mark.parametrize("n", [60, LARGE], ids=["exact", "sampled"])
ESTIMATES = {
    "trace": cx.estimate_trace,
    "diagonal": cx.estimate_diagonal,
    "logdet": functools.partial(cx.estimate_logdet, damping=1e-3),
    "dimension": functools.partial(cx.estimate_effective_dimension, damping=1e-3),
    "density": functools.partial(cx.estimate_density, points=[0, 1.5], width=0.5),
}
every_estimate = pytest.mark.parametrize("estimate", ESTIMATES.values(), ids=ESTIMATES)


def cosine_product(spectrum, v):
    return idct(spectrum * dct(v, norm="ortho"), norm="ortho")


def with_cosines(spectrum):
    """A full matrix of that spectrum whose products are cheap."""
    mv = jax.tree_util.Partial(cosine_product, jnp.asarray(spectrum))
    structure = jax.ShapeDtypeStruct(spectrum.shape, spectrum.dtype)
    return lx.FunctionLinearOperator(
        mv, structure, lx.symmetric_tag, closure_convert=False
    )


def assert_covers(estimate, truth, errors=4.5):
    assert np.all(np.abs(estimate.value - truth) <= errors * estimate.error + 1e-11)


@spectra
@either_way
@pytest.mark.slow(but="^(?!.*even)")
def test_the_errors_cover_the_truth(spectrum, n):
    spectrum = spectrum(n)
    operator, shifted = with_cosines(spectrum), spectrum + DAMPINGS[:, None]
    diagonal = spectrum @ scipy.fft.dct(np.eye(n), norm="ortho", axis=0) ** 2
    assert_covers(cx.estimate_trace(operator, key=KEY), spectrum.sum())
    assert_covers(cx.estimate_diagonal(operator, key=KEY), diagonal, 6)
    assert_covers(
        cx.estimate_logdet(operator, DAMPINGS, key=KEY), np.log(shifted).sum(1)
    )
    dimension = cx.estimate_effective_dimension(operator, DAMPINGS, key=KEY)
    assert_covers(dimension, (spectrum / shifted).sum(1))


@spectra
@either_way
@pytest.mark.slow(but="exact")
def test_the_density_is_that_of_the_smoothed_spectrum(spectrum, n):
    spectrum = spectrum(n) - spectrum(n).mean() / 2
    density = cx.estimate_density(with_cosines(spectrum), key=KEY)
    points, value, error = map(
        np.asarray, (density.points, density.value, density.error)
    )
    truth = norm.pdf(points[:, None], spectrum, float(density.width)).mean(axis=1)
    assert np.all(np.abs(value - truth) <= 6 * error + 1e-6 * truth.max())
    assert np.trapezoid(np.abs(value - truth), points) < 0.1
    np.testing.assert_allclose(np.trapezoid(value, points), 1, atol=0.02)


@pytest.mark.slow
def test_the_errors_are_neither_too_small_nor_too_large(with_spectrum):
    spectrum = SPECTRA["even"](N)
    operator = with_spectrum(spectrum)
    run = jax.vmap(lambda key: cx.estimate_logdet(operator, key=key, num_steps=10))
    logdets = jax.jit(run)(jax.random.split(KEY, 60))
    traces = [cx.estimate_trace(operator, key=jax.random.key(i)) for i in range(60)]
    for scores in (
        (logdets.value - np.log(spectrum).sum()) / logdets.error,
        [(trace.value - spectrum.sum()) / trace.error for trace in traces],
    ):
        assert 0.75 < np.sqrt(np.mean(np.square(scores))) < 1.4


def test_a_few_dominant_pairs_leave_nothing_to_chance():
    operator = with_cosines(SPECTRA["low rank"](LARGE))
    assert cx.estimate_trace(operator, key=KEY).error < 1e-10
    assert cx.estimate_diagonal(operator, key=KEY).error.max() < 1e-10
    assert cx.estimate_logdet(operator, DAMPINGS, key=KEY).error.max() < 1e-5


@either_way
def test_a_singular_operator_has_no_confident_logdet(n):
    estimate = cx.estimate_logdet(
        with_cosines(SPECTRA["low rank"](n)), 0 * DAMPINGS, key=KEY
    )
    assert np.all(estimate.value < -30 * n) and np.all(estimate.error > n)


@pytest.mark.parametrize("scale", [1, 1e30, 1e-30])
def test_a_diagonal_pytree_in_float32_is_exact(scale):
    tree = {
        "a": np.float32(3 * scale),
        "b": np.float32(scale * np.arange(1, 91).reshape(9, 10)),
    }
    operator = lx.DiagonalLinearOperator(tree)
    diagonal = cx.estimate_diagonal(operator, key=KEY)
    logdet = cx.estimate_logdet(operator, key=KEY)
    assert diagonal.value["b"].dtype == logdet.value.dtype == jnp.float32
    for name, leaf in tree.items():
        np.testing.assert_allclose(diagonal.value[name], leaf, rtol=1e-5)
    truth = np.log(scale * np.r_[3, 1:91]).sum()
    np.testing.assert_allclose(logdet.value, truth, rtol=1e-5)
    assert logdet.error < 0.1


def test_a_small_operator_is_exact_from_a_product_for_each_column(with_spectrum):
    spectrum = np.geomspace(1, 1e-6, 100)
    operator = with_spectrum(spectrum)
    for name, settings, truth in [
        ("trace", {"num_probes": 68}, spectrum.sum()),
        ("diagonal", {"num_probes": 68}, np.diag(operator.matrix)),
        ("logdet", {"damping": 0.0}, np.log(spectrum).sum()),
        ("dimension", {}, np.sum(spectrum / (spectrum + 1e-3))),
        ("density", {}, norm.pdf([[0], [1.5]], spectrum, 0.5).mean(axis=1)),
    ]:
        estimate = ESTIMATES[name](operator, key=KEY, **settings)
        assert estimate.num_products == 100
        np.testing.assert_allclose(estimate.value, truth, rtol=1e-10)
        assert np.all(estimate.error <= 1e-10 * np.abs(truth))


def test_an_exact_estimate_has_exact_derivatives_at_repeated_eigenvalues(with_spectrum):
    matrix = with_spectrum([1.0, 1, 1, 2, 3]).matrix
    change = with_spectrum(np.arange(-2.0, 3), seed=1).matrix

    def ours(t):
        operator = lx.MatrixLinearOperator(matrix + t * change, lx.symmetric_tag)
        return cx.estimate_logdet(operator, 1 + t, key=KEY).value

    ratio = np.linalg.solve(matrix + np.eye(5), change + np.eye(5))
    found = jax.jit(jax.value_and_grad(jax.grad(ours)))(0.0)
    np.testing.assert_allclose(found, (np.trace(ratio), -np.trace(ratio @ ratio)))


@every_estimate
@pytest.mark.parametrize("n", [12, N], ids=["exact", "sampled"])
@pytest.mark.slow(but="exact")
def test_under_jit_it_takes_python_numbers_and_refuses_asymmetry(estimate, n):
    @jax.jit
    def value(matrix):
        operator = lx.MatrixLinearOperator(matrix, lx.positive_semidefinite_tag)
        return estimate(operator, key=KEY, num_steps=4).value

    truths = {
        "trace": n,
        "diagonal": 1,
        "logdet": n * np.log(1.001),
        "dimension": n / 1.001,
        "density": norm.pdf([0, 1.5], 1, 0.5),
    }
    truth = dict(zip(ESTIMATES.values(), truths.values(), strict=True))[estimate]
    np.testing.assert_allclose(value(np.eye(n)), truth, rtol=1e-9)
    noise = np.random.default_rng(0).normal(size=(n, n))
    with pytest.raises(Exception, match="its products show that it is not"):
        jax.block_until_ready(value(np.eye(n) + 0.3 * noise / n**0.5))


@pytest.mark.parametrize("n", [12, LARGE], ids=["exact", "sampled"])
def test_the_products_are_in_full_precision(n):
    def total(values):
        operator = lx.DiagonalLinearOperator(values)
        return sum(ESTIMATES[x](operator, key=KEY).value for x in ("trace", "logdet"))

    assert_full_precision(jax.value_and_grad(total), jnp.ones(n, "float32"))


def test_bad_input_is_refused(with_spectrum):
    operator = with_spectrum(SPECTRA["even"](N))
    with pytest.raises(ValueError, match="negative eigenvalue"):
        cx.estimate_logdet(with_spectrum(np.linspace(-1, 1, N)), DAMPINGS, key=KEY)
    with pytest.raises(ValueError, match="`damping` is negative"):
        cx.estimate_logdet(operator, -1.0, key=KEY)
    with pytest.raises(ValueError, match="no damping"):
        cx.estimate_effective_dimension(operator, 0.0, key=KEY)
    with pytest.raises(ValueError, match="num_probes"):
        cx.estimate_trace(operator, key=KEY, num_probes=1)
    with pytest.raises(ValueError, match="width"):
        cx.estimate_density(operator, width=0.0, key=KEY)
    with pytest.raises(ValueError, match="not tagged symmetric"):
        cx.estimate_diagonal(lx.MatrixLinearOperator(operator.matrix), key=KEY)
