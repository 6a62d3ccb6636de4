"""The reasons for which a solve ends."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
from jaxtyping import Array, ArrayLike, Bool


class STOP(eqx.Enumeration):
    """A stopping rule's verdict. `STOP[verdict]` gives it in words."""

    running = "The solve has not ended by any criterion. Raise `max_steps` to go on."
    converged = "Converged: the stopping rule was met."
    relative_offset = (
        "Converged: the residual is orthogonal to every change in the unknowns."
    )
    small_step = "Converged: a Gauss-Newton step would change no unknown."
    backward_error = (
        "Converged: every residual is negligible, and the loss falls only slowly."
    )
    cut_short = (
        "Every residual is negligible, but the loss is still falling. The solve "
        "stopped at optimistix's default of 256 steps. `curvax.train` goes on."
    )
    noise_floor = (
        "Converged: what is left to gain is lost in the noise of the residual function."
    )
    singular_minimum = (
        "Converged to a minimum at which the data do not determine every unknown."
    )
    level_gradient = "Converged: no step lowers the loss, and its gradient vanishes."
    plateau = (
        "Stalled on a plateau or at a saddle, where an unknown has no effect on the "
        "residual. Start where every unknown matters, and a network from random "
        "weights."
    )
    runaway = (
        "Stalled while an unknown ran off towards infinity. Try another start, or a "
        "model with fewer unknowns."
    )
    stalled = (
        "Stalled short of a minimum: no step lowers the loss. Switch on float64, and "
        "look for a kink, noise or a wrong custom derivative in the residual."
    )
    nonfinite = (
        "The residual or its Jacobian is not finite. Look for NaN or inf in the data, "
        "and start inside the function's domain."
    )


def first_that_holds[Member: eqx.Enumeration](
    *cases: tuple[Bool[ArrayLike, ""], Member], otherwise: Member = STOP.running
) -> Member:
    for holds, member in reversed(cases):
        otherwise = jax.tree.map(partial(jnp.where, holds), member, otherwise)
    return otherwise


def is_any(verdict: STOP, *reasons: STOP) -> Bool[Array, ""]:
    return jnp.any(jnp.stack([verdict == reason for reason in reasons]))


def is_failure(verdict: STOP) -> Bool[Array, ""]:
    return is_any(verdict, STOP.plateau, STOP.runaway, STOP.stalled, STOP.nonfinite)


def is_doubtful(verdict: STOP) -> Bool[Array, ""]:
    """Whether a success could also be a saddle, or the end of a narrow valley."""
    return is_any(verdict, STOP.singular_minimum, STOP.level_gradient)


def result_of(verdict: STOP) -> optx.RESULTS:
    """The nearest of optimistix's codes, whose loop accepts no others."""
    codes = optx.RESULTS
    stagnation = codes.promote(lx.RESULTS.stagnation)
    result = codes.where(is_failure(verdict), stagnation, codes.successful)
    return codes.where(verdict == STOP.nonfinite, codes.nonfinite, result)
