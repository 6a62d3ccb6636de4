"""Seeded families of small matrices, and what the property tests share."""

import re
from unittest import mock

import jax
import numpy as np
import pytest

precisions = pytest.mark.parametrize("dtype", ["float64", "float32"])


def integer(rng, m, n, eps):
    """Small entries, which cancel exactly in sums with random signs."""
    return rng.integers(-3, 4, (m, n)).astype(float)


def tiny(rng, m, n, eps):
    """Entries whose squares are far below eps."""
    return rng.normal(size=(m, n)) * eps ** rng.uniform(0.5, 1.5)


def singular(rng, m, n, eps):
    """Integer factors, so that the rank is deficient in floating point too."""
    rank = rng.integers(min(m, n))
    return integer(rng, m, rank, eps) @ integer(rng, rank, n, eps)


def coherent(rng, m, n, eps):
    """Each direction rests on one row."""
    rows = np.eye(m, n) * rng.choice([1.0, 2, 3], n)
    return rng.permutation(rows + rng.choice([0, 1e-3]) * rng.normal(size=(m, n)))


def graded(rng, m, n, eps):
    """Singular values that fall geometrically, to between 1 and eps^¼."""
    left, values, right = np.linalg.svd(rng.normal(size=(m, n)), full_matrices=False)
    return left * np.geomspace(1, eps ** rng.uniform(0, 0.25), len(values)) @ right


FAMILIES = integer, tiny, singular, coherent, graded


def matrices(count, m, n, dtype):
    """`count` of each family, rounded to `dtype` and held in float64."""
    rng, eps = np.random.default_rng([m, n]), float(np.finfo(dtype).eps)
    drawn = [family(rng, m, n, eps) for family in FAMILIES for _ in range(count)]
    return rounded(np.stack(drawn), dtype)


def symmetric_matrices(count, n, dtype, definite):
    """BSBᵀ for B from each family, where S holds ones or else random signs."""
    factors = matrices(count, n, n, dtype)
    signs = np.random.default_rng(n).choice(
        [1] if definite else [1, -1], (5 * count, n)
    )
    products = factors * signs[:, None] @ factors.mT
    return rounded((products + products.mT) / 2, dtype)


def rounded(x, dtype):
    return x.astype(dtype).astype(float)


def times(matrices, vectors):
    return np.einsum("bij,bj->bi", matrices, vectors)


def norms(vectors):
    return np.linalg.norm(vectors, axis=-1)


def over_cases(function, dtype, *cases):
    """`function` on one case after another, compiled once. Results are in NumPy."""
    cases = [x.astype(dtype) if x.dtype == float else x for x in cases]
    results = jax.lax.map(lambda case: function(*case), cases)
    return [np.asarray(x, float if x.dtype == dtype else None) for x in results]


def assert_full_precision(function, *arguments):
    """Every product asks for it, in the program as it is lowered for a GPU."""
    # A run-time error is a callback, which cannot be lowered for an absent device.
    with mock.patch("equinox.error_if", lambda value, *_: value):
        traced = jax.jit(function).trace(*arguments)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert not [line for line in products if "[HIGHEST, HIGHEST]" not in line]
