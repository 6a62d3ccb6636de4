"""NIST's Statistical Reference Datasets, against their certified values."""

import optimistix as optx
import pytest
from numpy.testing import assert_allclose

import curvax as cx
from benchmarks import nist


@pytest.mark.parametrize("name", nist.MODELS)
@pytest.mark.slow(but="MGH|Thurber|Rat")
def test_six_certified_digits_from_both_starts(name, reference_data):
    path = reference_data / "nist" / f"{name}.dat"
    if not path.exists():
        pytest.skip(f"the reference data has no {path.name}")
    residuals, starts, data, certified, deviations = nist.load(path)
    for start in starts:
        fit = optx.least_squares(residuals, cx.HFNGD(), start, data, max_steps=2000)
        assert_allclose(fit.value, certified, rtol=1e-6)
    if name != "Lanczos1":  # Its residual is rounding.
        errors = cx.standard_errors(residuals, fit.value, data)
        assert_allclose(errors, deviations, rtol=5e-5)
