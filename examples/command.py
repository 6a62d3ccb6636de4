"""The command line that the five PDE examples share."""

import argparse

import jax

import curvax as cx


def main(name, problem, paper_size, draw, **training):
    """Train, print the error, save `name`.png and return the parameters."""
    parser = argparse.ArgumentParser(f"python -m examples.{name}")
    parser.add_argument("--paper", action="store_true", help="use the paper's size")
    parser.add_argument("--seconds", type=float, default=300, help="the time budget")
    parser.add_argument("--checkpoint", help="a file to save to, and to resume from")
    options = parser.parse_args()

    jax.config.update("jax_enable_x64", True)
    size = paper_size if options.paper else {}
    residuals, params, args, error = problem(jax.random.key(0), **size)
    run = cx.train(
        residuals,
        cx.HFNGD(),
        params,
        args,
        seconds=options.seconds,
        metric=jax.jit(error),
        checkpoint=options.checkpoint,
        **training,
    )
    print(f"Relative L2 error: {error(run.value):.1e}")
    draw(run.value, f"{name}.png")
    print(f"Saved {name}.png.")
    return run.value
