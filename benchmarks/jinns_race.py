"""Optimisers in `jinns.solve`, on Burgers: `python -m benchmarks.jinns_race`.

It needs `pip install ".[frameworks]"`. The clock counts compilation. The table is
written to `results/jinns.md`.
"""

import argparse
import time
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import jinns
import optax
from jax.experimental import io_callback
from jinns.solver import GetJinnsVariableName
from jinns.validation import AbstractValidationModule

import curvax as cx
from examples.jinns_burgers import error, problem, with_curvax

from .measuring import in_own_process
from .tables import Table

MOST_STEPS = 100_000


def get_value_fn(loss, batch):
    return lambda params: loss(params, batch)[0]


def get_grad_fn(loss, batch):
    return jax.grad(get_value_fn(loss, batch))


def ssbroyden():
    extras = {
        "value": GetJinnsVariableName("train_loss_value"),
        "grad_pt": GetJinnsVariableName("grads"),
        "value_fn": get_value_fn,
        "grad_fn": get_grad_fn,
    }
    optimiser = jinns.optimizers.scale_by_SSBroyden_family()
    return {"optimizer": optimiser, "extra_optax_args_and_kwargs": extras}


def ngd(ridge):
    quiet = optax.scale_by_backtracking_linesearch(max_backtracking_steps=15)
    return {"optimizer": jinns.optimizers.vanilla_ngd(gram_reg=ridge, linesearch=quiet)}


# The arguments of `jinns.solve`, and the number of batches. A quasi-Newton method needs
# the same batch at every step.
OPTIMISERS = {
    "HFNGD": (with_curvax(cx.HFNGD()), 50),
    "SSBroyden": (ssbroyden(), 1),
    "NGD": (ngd(1e-5), 50),
    "NGD-light": (ngd(1e-8), 50),
    "Adam": ({"optimizer": optax.adam(1e-3)}, 50),
}


class Deadline(AbstractValidationModule):
    """Ends a solve, whose best parameters are then the last that came in time."""

    is_late: Callable = eqx.field(static=True, kw_only=True)
    call_every: int = eqx.field(default=1, kw_only=True)

    def __call__(self, params):
        flag = jax.ShapeDtypeStruct((), bool)
        late = io_callback(self.is_late, flag, jax.tree.leaves(params)[0])
        return self, late, jnp.ones(()), ~late


def run(name, seed, points, seconds, clock):
    jax.config.update("jax_enable_x64", True)
    arguments, batches = OPTIMISERS[name]
    posed = problem(jax.random.key(seed), points=points, batches=batches)
    times, start = [], clock()

    def is_late(_):
        times.append(clock() - start)
        return times[-1] > seconds

    *_, params = jinns.solve(
        n_iter=MOST_STEPS,
        validation=Deadline(is_late=is_late),
        verbose=False,
        **posed,
        **arguments,
    )
    found = jax.jit(lambda params: error(posed["loss"].u, params))(params)
    return f"{found:.1e}", len(times), f"{times[0]:.0f}", f"{times[-1]:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--solvers", nargs="+", choices=OPTIMISERS, default=OPTIMISERS)
    parser.add_argument("--points", type=int, default=10_000, help="in a batch")
    parser.add_argument("--seconds", type=float, default=120, help="for each run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    header = "optimiser", "error", "steps", "first step, s", "last step, s"
    table = Table("jinns", *header)
    for name in options.solvers:
        settings = options.seed, options.points, options.seconds, clock
        table.add(name, *in_own_process(run, name, *settings))


if __name__ == "__main__":
    main()
