import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from scipy.stats import norm

import curvax as cx

KEY = jax.random.key(0)
N = 300
SPECTRA = {
    "even": np.linspace(1, 2, N),
    "geometric": 0.7 ** np.arange(N),
    "wide": np.logspace(0, -8, N),
    "outliers": np.r_[1e4, 1e3, np.linspace(1, 0, N - 2)],
    "low rank": np.r_[3.0, 2, 1, np.zeros(N - 3)],
    "identity": np.ones(N),
    "zero": np.zeros(N),
}
DAMPINGS = np.array([1e-6, 1e-3, 1.0])
spectra = pytest.mark.parametrize("spectrum", SPECTRA.values(), ids=SPECTRA)


def assert_covers(estimate, truth, errors=4.5):
    assert np.all(np.abs(estimate.value - truth) <= errors * estimate.error + 1e-11)


@spectra
def test_the_errors_cover_the_truth(spectrum, with_spectrum):
    operator, shifted = with_spectrum(spectrum), spectrum + DAMPINGS[:, None]
    assert_covers(cx.estimate_trace(operator, key=KEY), spectrum.sum())
    assert_covers(cx.estimate_diagonal(operator, key=KEY), np.diag(operator.matrix), 6)
    assert_covers(
        cx.estimate_logdet(operator, DAMPINGS, key=KEY), np.log(shifted).sum(1)
    )
    dimension = cx.estimate_effective_dimension(operator, DAMPINGS, key=KEY)
    assert_covers(dimension, (spectrum / shifted).sum(1))


@spectra
def test_the_density_is_that_of_the_smoothed_spectrum(spectrum, with_spectrum):
    spectrum = spectrum - spectrum.mean() / 2
    density = cx.estimate_density(with_spectrum(spectrum), key=KEY)
    points, value, error = map(
        np.asarray, (density.points, density.value, density.error)
    )
    truth = norm.pdf(points[:, None], spectrum, float(density.width)).mean(axis=1)
    assert np.all(np.abs(value - truth) <= 6 * error + 1e-6 * truth.max())
    assert np.trapezoid(np.abs(value - truth), points) < 0.1
    np.testing.assert_allclose(np.trapezoid(value, points), 1, atol=0.02)


def test_the_errors_are_neither_too_small_nor_too_large(with_spectrum):
    spectrum = SPECTRA["even"]
    operator = with_spectrum(spectrum)
    run = jax.vmap(lambda key: cx.estimate_logdet(operator, key=key, num_steps=10))
    logdets = jax.jit(run)(jax.random.split(KEY, 60))
    traces = [cx.estimate_trace(operator, key=jax.random.key(i)) for i in range(60)]
    for scores in (
        (logdets.value - np.log(spectrum).sum()) / logdets.error,
        [(trace.value - spectrum.sum()) / trace.error for trace in traces],
    ):
        assert 0.75 < np.sqrt(np.mean(np.square(scores))) < 1.4


def test_a_few_dominant_pairs_leave_nothing_to_chance(with_spectrum):
    spectrum = SPECTRA["low rank"]
    operator = with_spectrum(spectrum)
    assert cx.estimate_trace(operator, key=KEY).error < 1e-10
    assert cx.estimate_diagonal(operator, key=KEY).error.max() < 1e-10
    assert cx.estimate_logdet(operator, DAMPINGS, key=KEY).error.max() < 1e-5


def test_a_singular_operator_has_no_confident_logdet(with_spectrum):
    estimate = cx.estimate_logdet(
        with_spectrum(SPECTRA["low rank"]), 0 * DAMPINGS, key=KEY
    )
    assert np.all(estimate.value < -30 * N) and np.all(estimate.error > N)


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


def test_bad_input_is_refused(with_spectrum):
    operator = with_spectrum(SPECTRA["even"])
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
