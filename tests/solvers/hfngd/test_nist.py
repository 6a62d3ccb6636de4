"""NIST's Statistical Reference Datasets, against their certified parameters."""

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
    residuals, starts, data, certified = nist.load(path)
    for start in starts:
        fit = optx.least_squares(residuals, cx.HFNGD(), start, data, max_steps=2000)
        assert_allclose(fit.value, certified, rtol=1e-6)
