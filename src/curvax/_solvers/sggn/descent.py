"""Levenberg-Marquardt on the planes, with the linear parameters projected out."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .geometry import AbstractGeometry, Fit, Model, Part

# The factors on the damping after a step that lowers the loss, and one that fails.
_EASE, _STIFFEN = 0.2, 4.0
# A descent gives up if this many of its promised gains would not beat its rival.
_HOPE = 4


class Descent(NamedTuple):
    fit: Fit  # The best so far.
    trial: Model
    damping: Float[Array, ""]
    fits: Int[Array, ""]
    settled: Bool[Array, ""]


def descend(
    geometry: AbstractGeometry,
    model: Model,
    damping: Float[Array, ""],
    *,
    free: Bool[Array, ""],
    part: Part,
    trials: Int[Array, ""],
    tolerance: Float[Array, ""],
    rival: Float[Array, ""],
) -> Descent:
    """Fit, then step and refit, for at most `trials` passes over `part` of the points.

    The first fit is made inside the loop too, so that it is compiled only once.
    """
    eps = float(jnp.finfo(damping.dtype).eps)
    refit = jax.jit(lambda model: geometry.fit(model, free, part))

    def attempt(state: Descent) -> Descent:
        new, first = refit(state.trial), state.fits == 0
        better = first | (new.loss < state.fit.loss)
        best = jax.tree.map(lambda a, b: jnp.where(better, a, b), new, state.fit)
        factor = jnp.where(first, 1, jnp.where(better, _EASE, _STIFFEN))
        damping = jnp.clip(state.damping * factor, eps, 1 / eps)
        trial, gain = geometry.move(best, free, damping)
        settled = (
            (gain <= (tolerance + 16 * eps) * best.loss)
            | (best.loss <= eps**2)
            | (best.loss - _HOPE * gain > rival)
        )
        return Descent(best, trial, damping, state.fits + 1, settled)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(refit, model))
    start = Descent(blank, model, damping, jnp.int32(0), jnp.array(False))
    return jax.lax.while_loop(lambda s: (s.fits < trials) & ~s.settled, attempt, start)
