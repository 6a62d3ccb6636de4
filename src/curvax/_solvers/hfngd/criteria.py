"""The tests that a stopping rule makes of one iterate. None depends on any units."""

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from ..._random import uniform
from .curvature import AbstractCurvature
from .model import Count, Flag, Scalar, Unknowns

# An unknown is dormant if a change by its own size moves r by less than this share.
_DORMANT = 1e-3
# Dormant unknowns are tried a tenth of their size to either side, and then at random
# within this factor of their start, until there have been so many trials.
_REACH, _PROBES = 1000, 32


def is_small_step(
    curvature: AbstractCurvature, change: Unknowns, rtol: ArrayLike
) -> Flag:
    """Whether `change` is within `rtol` of each unknown, or of one that is nought.

    An unknown is nought if its change is lost in rounding, and far below its start.
    """
    model, change = curvature.model, jnp.abs(change)
    lost = curvature.columns * change <= curvature.rounding * model.size
    nought = lost & ((change <= rtol * jnp.abs(model.start)) | (model.start == 0))
    return jnp.all((change <= rtol * jnp.abs(model.y)) | nought)


def backward_error(
    curvature: AbstractCurvature, tolerance: Scalar, at_root: Flag, key: PRNGKeyArray
) -> Scalar:
    """Oettli and Prager's error, max |rᵢ| / (√n·‖Jᵢ·diag(δ)‖).

    It is at most one if each residual, alone, would vanish under some change in the
    unknowns of root mean square δ. So a heavy row hides no other. δ is rounding, plus
    `tolerance` times the least of three sizes, which neither an offset nor a far start
    nor a runaway inflates.

    No relative change reaches a root at zero. So `at_root`, the rows are excused that
    vanish when the unknowns which have all but vanished are set to zero.
    """
    model = curvature.model
    y, start = jnp.abs(model.y), jnp.abs(model.start)
    natural = jnp.minimum(jnp.minimum(y, start), jnp.abs(model.y - model.start))
    allowed = tolerance * natural + 4 * model.eps * y
    reach = len(y) ** 0.5 * curvature.sensitivities(allowed, key)
    faded = (y <= model.eps ** (1 / 6) * start) | (start == 0)
    faded &= jnp.any(jnp.abs(model.residual) > reach)  # Or no row needs it.
    excused = at_root & (model.evaluate(jnp.where(faded, -model.y, 0)) == 0)
    excused |= model.residual == 0
    return jnp.max(jnp.where(excused, 0, jnp.abs(model.residual) / reach))


def has_level_gradient(curvature: AbstractCurvature, gradient: Unknowns) -> Flag:
    """Whether no unknown, alone, can lower the loss by more than rounding.

    That is MINPACK's cosine test, or where a column of J has faded, Dennis and
    Schnabel's relative gradient.
    """
    model, gradient = curvature.model, jnp.abs(gradient)
    slope = 10 * jnp.sqrt(curvature.noise)
    faded = (model.typical > 0) & (gradient * model.typical <= slope * model.size)
    return jnp.all((gradient <= slope * curvature.columns) | faded)


def is_on_plateau(
    curvature: AbstractCurvature, needed: Flag, key: PRNGKeyArray
) -> Flag:
    """Whether unknowns that have no effect nearby have one further off.

    J cannot tell these from unknowns that the residual never uses, nor from a minimum
    like that of x² + 1, so the residual is evaluated, if that is `needed`.
    """
    model, columns, noise = curvature.model, curvature.columns, curvature.noise
    share = jnp.maximum(_DORMANT, 10 * jnp.sqrt(noise))
    dormant = (columns * model.typical <= share * model.size) & ~model.binding
    size = jnp.where(model.typical == 0, 1, model.typical)
    centre = jnp.where(model.start == 0, size, model.start)

    def probe(carry: tuple[Count, Flag, Flag]) -> tuple[Count, Flag, Flag]:
        index, matters, level = carry
        far = centre * _REACH ** uniform(key, index, size) - model.y
        near = jnp.where(index == 0, size, -size) / 10
        change = jnp.where(dormant, jnp.where(index < 2, near, far), 0)
        residual = model.evaluate(change)
        moved = jnp.sqrt(model.loss_ratio(residual - model.residual))
        explained = curvature.reach(change) / model.unit
        matters |= moved > 2 * explained + 10 * curvature.rounding
        level |= (index < 2) & (model.loss_ratio(residual) <= 1 + share**2)
        return index + 1, matters, level

    def undecided(carry: tuple[Count, Flag, Flag]) -> Flag:
        index, matters, level = carry
        settled = (matters & level) | ((index >= 2) & ~level)
        return needed & jnp.any(dormant) & (index < _PROBES) & ~settled

    start = jnp.int32(0), jnp.array(False), jnp.any(dormant & (columns == 0))
    _, matters, level = jax.lax.while_loop(undecided, probe, start)
    return matters & level
