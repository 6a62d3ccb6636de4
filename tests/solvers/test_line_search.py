import jax
import jax.numpy as jnp
import numpy as np
import pytest

from curvax._solvers.line_search import line_search

GRID = np.concatenate([[0], 2.0 ** np.arange(-6, 1)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_zoom_quarters_the_error_and_the_grid_bounds_the_length(dtype):
    targets = np.linspace(-0.25, 1.25, 101, dtype=dtype)

    def search(target):
        return line_search(lambda t: jnp.abs(t - target), jnp.asarray(GRID, dtype), 6)

    lengths, values = jax.vmap(search)(targets)
    assert lengths.dtype == values.dtype == dtype
    np.testing.assert_allclose(lengths, np.clip(targets, 0, 1), atol=0.26 / 4**6)
    np.testing.assert_array_equal(values, np.abs(lengths - targets))


def test_the_least_of_several_minima_is_found_among_nans():
    def loss(t):
        wells = jnp.minimum(1 + (t - 0.02) ** 2, 100 * (t - 0.3) ** 2)
        return jnp.where((t == 0) | (t > 0.4), jnp.nan, wells)

    length, _ = line_search(loss, jnp.asarray(GRID), 10)
    assert length == pytest.approx(0.3, abs=1e-6)
    assert line_search(lambda t: t * jnp.nan, jnp.asarray(GRID)) == (0, np.inf)


@pytest.mark.parametrize("zooms", [0, 3])
def test_the_loss_is_traced_once_and_no_length_is_tried_twice(zooms):
    traced, tried = [], []

    def loss(t):
        traced.append(t)
        jax.debug.callback(lambda t: tried.append(float(t)), t)
        return (t - 0.3) ** 2

    line_search(loss, jnp.asarray(GRID), zooms)
    jax.effects_barrier()
    assert len(traced) == 1
    assert len(tried) == len(set(tried)) == len(GRID) + 6 * zooms
