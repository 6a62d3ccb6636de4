"""The command line that the PDE examples share."""

import argparse
import functools

import jax

import curvax as cx

L2 = "Relative L2 error"


def parser_for(name):
    parser = argparse.ArgumentParser(f"python -m examples.{name}")
    parser.add_argument("--seconds", type=float, default=300, help="the time budget")
    parser.add_argument("--checkpoint", help="a file to save to, and to resume from")
    return parser


def main(name, problem, paper_size, draw, redraw, **training):
    """`redraw(args, key)` gives fresh points of the same shapes as `args`."""
    parser = parser_for(name)
    parser.add_argument("--paper", action="store_true", help="use the paper's size")
    options = parser.parse_args()
    size = paper_size if options.paper else {}
    return train_and_draw(name, problem, size, draw, options, redraw=redraw, **training)


def train_and_draw(
    name, problem, size, draw, options, measure=L2, redraw=None, **training
):
    """Train, print the error, save `name`.png and return the parameters."""
    jax.config.update("jax_enable_x64", True)
    residuals, params, args, error = problem(jax.random.key(0), **size)
    if redraw is not None:
        training["resample"] = functools.partial(jax.jit(redraw), args)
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
    print(f"{measure}: {error(run.value):.1e}")
    draw(run.value, f"{name}.png")
    print(f"Saved {name}.png.")
    return run.value
