"""Fit the targets of the SgGN slides, and plot the fit, its breaks and the loss.

python -m examples.shallow [ten_jumps band five_planes_horizontal ...] [--out FOLDER]
"""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optimistix as optx

import curvax as cx

from .shallow_targets import TARGETS
from .shallow_training import train


def plot_curve(ax, network, samples):
    x = np.linspace(samples.points.min(), samples.points.max(), 5000)
    knots = -network.biases / network.weights[:, 0]
    knots = knots[(x[0] <= knots) & (knots <= x[-1])]
    ax.plot(samples.points[:, 0], samples.values, ".", color="0.7", label="samples")
    ax.plot(x, jax.vmap(network)(x), linewidth=1, label="fit")
    ax.plot(knots, jax.vmap(network)(knots), "|", color="C3", label="breaking points")
    ax.legend(loc="upper right", fontsize="small")


def plot_surface(ax, network, samples):
    """The fit in colour, and its breaking lines."""
    low, high = samples.points.min(axis=0), samples.points.max(axis=0)
    x, y = np.meshgrid(*np.linspace(low, high, 200).T)
    grid = np.stack([x, y], axis=-1)
    limits = {"vmin": samples.values.min(), "vmax": samples.values.max()}
    ax.pcolormesh(x, y, jax.vmap(jax.vmap(network))(grid), cmap="coolwarm", **limits)
    for weight, bias in zip(network.weights, network.biases, strict=True):
        ax.contour(x, y, grid @ weight + bias, [0], colors="black", linewidths=0.8)
    ax.set_aspect("equal")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(TARGETS))
    parser.add_argument("--out", type=Path, default=Path("."))
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"unknown targets {sorted(unknown)}; choose from {list(TARGETS)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    jax.config.update("jax_enable_x64", True)

    for name in arguments.targets:
        start, samples = TARGETS[name]()
        solution = optx.least_squares(cx.shallow_residuals, cx.SgGN(), start, samples)
        steps, loss = solution.stats["num_steps"], solution.stats["loss"]
        print(f"{name}: mean square error {loss:.2e} after {steps} iterations")

        _, default_losses = train(cx.SgGN(), start, samples, 100)
        bare, bare_losses = train(cx.SgGN.slides(), start, samples, 100)
        figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
        plot = plot_curve if samples.points.shape[1] == 1 else plot_surface
        curves = {}
        for ax, label, network, losses in [
            (axes[0], "SgGN()", solution.value, default_losses),
            (axes[1], "SgGN.slides()", bare, bare_losses),
        ]:
            plot(ax, network, samples)
            ax.set_title(label)
            curves[label] = np.arange(len(losses)), losses
        cx.plot_convergence(curves, axes[2], xlabel="iteration", ylabel="loss")
        figure.savefig(arguments.out / f"shallow_{name}.png", dpi=80)


if __name__ == "__main__":
    main()
