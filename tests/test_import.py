"""What importing curvax does to the process."""

import os
import subprocess
import sys

import pytest

NAME = "OPENBLAS_THREAD_TIMEOUT"


@pytest.mark.parametrize(("given", "expected"), [({}, "20"), ({NAME: "28"}, "28")])
def test_the_spin_of_openblas_is_cut_before_it_loads_unless_set(given, expected):
    code = (
        "import os, sys, curvax;"
        f"print(os.environ['{NAME}'], 'scipy.linalg' in sys.modules)"
    )
    inherited = {name: value for name, value in os.environ.items() if name != NAME}
    printed = subprocess.check_output(
        [sys.executable, "-c", code], env=inherited | given, text=True
    )
    assert printed.split() == [expected, "False"]
