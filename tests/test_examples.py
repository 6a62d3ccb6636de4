"""The examples and the code in the manual run, and do what they say."""

import re
from pathlib import Path

import jax
import pytest
from matplotlib.image import imread

from examples import kovasznay, levenberg_marquardt, own_loop, poisson

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("example", [levenberg_marquardt, own_loop])
def test_the_operators_train_a_network_in_other_solvers(example):
    residuals, params, args, error = poisson.problem(jax.random.key(0), hidden=(16,))
    assert error(example.train(residuals, params, args, steps=50)) < error(params) / 10


def test_the_picture_of_the_flow(tmp_path):
    kovasznay.draw(kovasznay.problem(jax.random.key(0), 4).params, tmp_path / "a.png")
    assert imread(tmp_path / "a.png").std() > 0.1


@pytest.mark.parametrize("page", ["README.md", "docs/hfngd.md", "docs/operators.md"])
def test_the_code_of_a_page_passes_its_own_assertions(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    code = "\n".join(
        re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    )
    assert "assert" in code
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec(code, {"__name__": "manual"})
