"""Plots of a spectrum and of training. They need matplotlib: `curvax[plot]`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

import numpy as np
from jaxtyping import ArrayLike

from .._linalg.eigen.base import EigenSolution
from .._linalg.eigen.estimates import DensityEstimate
from .history import History, is_under
from .results import Training

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Spectrum = ArrayLike | EigenSolution

# On a linear scale, what is so many times lower than the peak cannot be read.
_TALL = 30


def plot_spectrum(
    spectrum: Spectrum | Mapping[str, Spectrum] | DensityEstimate,
    ax: "Axes | None" = None,
    *,
    threshold: float | None = None,
) -> "Axes":
    """Plot eigenvalues against their rank, or a spectral density with its error.

    The scale is logarithmic, and leaves out what rounding has put at or below zero,
    unless an eigenvalue is plainly negative. A density gets a logarithmic scale if its
    peak would hide a single eigenvalue, whose height is then marked.

    **Arguments:**

    - `spectrum`: eigenvalues in any order, an eigensolver's solution, a mapping from
        labels to either, or what `estimate_density` returns.
    - `ax`: the matplotlib axes to draw on and return. The default is a new figure's.
    - `threshold`: an eigenvalue to mark with a line, such as the damping.
    """
    if isinstance(spectrum, DensityEstimate):
        return _plot_density(spectrum, ax, threshold)
    labelled = spectrum if isinstance(spectrum, Mapping) else {None: spectrum}
    curves, logarithmic = {}, True
    for label, values in labelled.items():
        if isinstance(values, EigenSolution):
            values = values.eigenvalues
        values = -np.sort(-_vector(values, "the spectrum"))
        curves[label] = np.arange(1, len(values) + 1), values
        logarithmic &= values[-1] > -(np.finfo(values.dtype).eps ** 0.5) * values[0]
    ax = _draw(curves, ax, "rank", "eigenvalue", marker=".", markersize=4, linestyle="")
    if logarithmic:
        ax.set_yscale("log", nonpositive="mask")
    if threshold is not None:
        ax.axhline(threshold, color="grey", linestyle="--", linewidth=1)
    return ax


def plot_convergence(
    curves: Mapping[str, tuple[ArrayLike, ArrayLike]],
    ax: "Axes | None" = None,
    *,
    xlabel: str = "step",
    ylabel: str = "error",
    log: bool = True,
) -> "Axes":
    """Plot an error, a loss or a count against steps or time.

    **Arguments:**

    - `curves`: a mapping from each label to its (x, y).
    - `ax`: the matplotlib axes to draw on and return. The default is a new figure's.
    - `xlabel`, `ylabel`: plain text, like the labels of the curves.
    - `log`: whether y has a logarithmic scale.
    """
    if not isinstance(curves, Mapping):
        raise TypeError(
            f"`curves` is a {type(curves).__name__}. Pass a mapping such as "
            '`{"label": (x, y)}`.'
        )
    checked = {}
    for label, curve in curves.items():
        parts = [_vector(part, f"a part of curve {label!r}") for part in curve]
        if len(parts) != 2 or len(parts[0]) != len(parts[1]):
            raise ValueError(
                f"Curve {label!r} has parts of lengths {[len(x) for x in parts]}. Pass "
                "(x, y), of one length."
            )
        checked[label] = parts
    ax = _draw(checked, ax, xlabel, ylabel)
    if log:
        ax.set_yscale("log")
    return ax


def plot_training(
    run: Training | History,
    figure: "Figure | None" = None,
    *,
    against: Literal["step", "seconds"] = "step",
) -> "Figure":
    """Plot a run: its losses in one panel, and each metric in another.

    The losses are the training loss, its named terms, and that on unseen points.

    **Arguments:**

    - `run`: what `train` returns, or a history, as from `load_checkpoint`.
    - `figure`: the empty matplotlib figure to draw on and return. The default is a new
        one.
    - `against`: the column for the horizontal axis.
    """
    import matplotlib.pyplot as plt

    history = run.history if isinstance(run, Training) else run
    if not isinstance(history, Mapping) or not {"loss", against} <= set(history):
        raise ValueError(
            f"There is no history with the columns 'loss' and {against!r}. Pass a run "
            "that has taken a step, and plot it against 'step' or 'seconds'."
        )
    terms = [x for x in history if is_under(x, "loss") and x != "loss"]
    panels = {"loss": [x for x in ("loss", "validation", *terms) if x in history]}
    panels |= {x: [x] for x in history if is_under(x, "metric")}
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    if figure is None:
        figure = plt.figure(figsize=(5 * columns, 3.8 * rows), layout="constrained")
    for index, (title, names) in enumerate(panels.items(), 1):
        curves = {x: (history[against], history[x]) for x in names}
        values = np.array([history[x] for x in names], float)
        ax = _draw(
            curves if title == "loss" else {None: curves[title]},
            figure.add_subplot(rows, columns, index),
            against,
            title.removeprefix("metric/"),
        )
        if np.any(values > 0) and not np.any(values < 0):
            ax.set_yscale("log", nonpositive="mask")
    return figure


def _plot_density(
    density: DensityEstimate, ax: "Axes | None", threshold: float | None
) -> "Axes":
    points, value, error = map(
        np.asarray, (density.points, density.value, density.error)
    )
    ax = _draw({None: (points, value)}, ax, "eigenvalue", "density")
    band = np.maximum(value - 2 * error, 0), value + 2 * error
    ax.fill_between(points, *band, color=ax.lines[-1].get_color(), alpha=0.25)
    single = 1 / (density.size * (2 * np.pi) ** 0.5 * float(density.width))
    # Beside a tall bulk, the bump of one eigenvalue shows only on a log scale.
    if np.max(value) > _TALL * single and np.min(value) < np.max(value) / _TALL:
        ax.set_yscale("log")
        ax.set_ylim(single / 30, 3 * np.max(value))
        ax.axhline(single, color="grey", linestyle=":", linewidth=1)
        place = ax.get_yaxis_transform()
        ax.text(0.99, 1.2 * single, "one eigenvalue", ha="right", transform=place)
    if threshold is not None:
        ax.axvline(threshold, color="grey", linestyle="--", linewidth=1)
    return ax


def _vector(values: object, name: str) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or array.size == 0 or array.dtype.kind not in "iuf":
        raise ValueError(
            f"In a plot, {name} has shape {array.shape} and dtype {array.dtype}. Pass "
            "a vector of at least one real number."
        )
    return array if array.dtype.kind == "f" else array.astype(float)


def _draw(
    curves: Mapping, ax: "Axes | None", xlabel: str, ylabel: str, **style
) -> "Axes":
    import matplotlib.pyplot as plt

    if not curves:
        raise ValueError("There is nothing to plot. Pass at least one curve.")
    if ax is None:
        _, ax = plt.subplots(layout="constrained")
    for label, (x, y) in curves.items():
        (line,) = ax.plot(x, y, **style)
        if label is not None:
            line.set(label=str(label), gid="labelled")
    lines = [line for line in ax.lines if line.get_gid() == "labelled"]
    if lines:
        # The labels are set afterwards, or one that starts with "_" would be dropped.
        legend = ax.legend(lines, [""] * len(lines))
        for text, line in zip(legend.get_texts(), lines, strict=True):
            text.set(text=line.get_label(), parse_math=False)
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    ax.grid(True, alpha=0.3)
    return ax
