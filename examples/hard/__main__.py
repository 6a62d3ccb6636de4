"""Train and draw one of the hard problems."""

import functools

import jax

from ..command import parser_for, train_and_draw
from . import PDES


def main(arguments=None, **training):
    parser = parser_for("hard")
    parser.add_argument("name", choices=PDES)
    parser.add_argument("--hidden", type=int, nargs="+", help="the layers' widths")
    parser.add_argument("--points", type=int, help="the number of interior points")
    parser.add_argument("--fresh", type=int, default=1, help="steps on a draw, or 0")
    options = parser.parse_args(arguments)
    pde, size = PDES[options.name], {"hidden": options.hidden, "points": options.points}
    if options.fresh:
        sample = jax.jit(functools.partial(pde.sample, points=options.points))
        training |= {"resample": sample, "resample_every": options.fresh}
    return train_and_draw(
        options.name,
        pde.problem,
        size,
        pde.draw,
        options,
        pde.judge.measure,
        **training,
    )


if __name__ == "__main__":
    main()
