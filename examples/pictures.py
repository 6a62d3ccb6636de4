"""A picture of a solution beside its error."""

import numpy as np


def solution_and_error(path, title, axes, solution, exact):
    """Save both fields, which are arrays over the two named `axes`, in that order."""
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    (across, x), (up, y) = axes.items()
    error = np.abs(solution - exact)
    norm = LogNorm(error.max() / 1e3, error.max(), clip=True)
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    figure.colorbar(left.pcolormesh(x, y, solution.T))
    figure.colorbar(right.pcolormesh(x, y, error.T, norm=norm, cmap="magma"))
    left.set(title=title, xlabel=across, ylabel=up)
    right.set(title="Absolute error", xlabel=across)
    figure.savefig(path)
