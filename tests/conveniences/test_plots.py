import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from matplotlib.figure import Figure

import curvax as cx


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_spectrum_is_drawn_in_descending_order(ax):
    solution = cx.EigenSolution(
        jnp.array([5.0, 4.0]), None, None, 0, lx.RESULTS.successful
    )
    spectra = {"all": [1, -1e-17, 3], "top": solution}
    assert cx.plot_spectrum(spectra, ax, threshold=2) is ax
    np.testing.assert_array_equal(ax.lines[0].get_data(), [[1, 2, 3], [3, 1, -1e-17]])
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), [5, 4])
    np.testing.assert_array_equal(ax.lines[2].get_ydata(), [2, 2])
    assert ax.get_yscale() == "log"


@pytest.mark.parametrize("spectrum", [[1, -1], [0, 0], [-1, -2]])
def test_a_spectrum_that_is_not_positive_gets_a_linear_scale(ax, spectrum):
    assert cx.plot_spectrum(spectrum, ax).get_yscale() == "linear"


def test_a_density_is_drawn_with_a_band_of_two_errors(ax):
    value, error, points = jnp.array([[1.0, 2.0], [0.25, 0.5], [0.0, 1.0]])
    cx.plot_spectrum(cx.DensityEstimate(value, error, points, 0.1, 0), ax)
    np.testing.assert_array_equal(ax.lines[0].get_data(), [points, value])
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {0.5, 1, 1.5, 3}


def test_labels_stay_text_and_curves_accumulate(ax):
    labels = ["_hidden", r"$\notmath$"]
    for label in labels:
        cx.plot_convergence(
            {label: ([0, 1], [1, 0.1])}, ax, xlabel=r"$\nor$", log=False
        )
    ax.figure.draw_without_rendering()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == labels
    assert ax.get_yscale() == "linear"


def test_a_figure_is_made_if_none_is_given():
    import matplotlib.pyplot as plt

    ax = cx.plot_convergence({"loss": (range(3), jnp.array([1, 0.1, 0.01]))})
    np.testing.assert_array_equal(ax.lines[0].get_data(), [[0, 1, 2], [1, 0.1, 0.01]])
    assert ax.get_yscale() == "log"
    plt.close(ax.figure)


def test_one_call_plots_a_run():
    history = {
        "step": [1, 2],
        "seconds": [0.5, 0.7],
        "loss": [3.0, 0.3],
        r"loss/$\edge$": [1.0, 0.0],
        "validation": [np.nan, 0.4],
        "rank": [8, 8],
        r"metric/$\error$": [0.1, 0.01],
        "metric/slope": [-1.0, 1.0],
    }
    figure = cx.plot_training(history, Figure(), against="seconds")
    figure.draw_without_rendering()
    losses, error, slope = figure.axes
    labels = [text.get_text() for text in losses.get_legend().get_texts()]
    assert labels == ["loss", "validation", r"loss/$\edge$"]
    for line, name in zip(losses.lines, labels, strict=True):
        np.testing.assert_array_equal(line.get_data(), [[0.5, 0.7], history[name]])
    assert [x.get_yscale() for x in figure.axes] == ["log", "log", "linear"]
    assert (error.get_ylabel(), slope.get_ylabel()) == (r"$\error$", "slope")


def test_bad_input_is_refused(ax):
    with pytest.raises(ValueError, match="has taken a step"):
        cx.plot_training({})
    with pytest.raises(ValueError, match="one length"):
        cx.plot_convergence({"a": ([0, 1], [1])}, ax)
    with pytest.raises(TypeError, match="mapping"):
        cx.plot_convergence([1, 2], ax)
    with pytest.raises(ValueError, match="nothing to plot"):
        cx.plot_convergence({}, ax)
    with pytest.raises(ValueError, match="vector"):
        cx.plot_spectrum(np.eye(2), ax)
