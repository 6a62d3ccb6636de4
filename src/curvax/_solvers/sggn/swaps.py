"""The default iteration: grow, descend, prune, orient, and descend again."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .descent import descend
from .draws import pick, uniform
from .frame import Frame
from .geometry import KEEP, ORIENT, THIN, AbstractGeometry, Model
from .iteration import AbstractShallowIteration
from .line import Line
from .network import ShallowReLU
from .orientation import orient
from .samples import Samples
from .space import Space

_FIRST_DAMPING = 1e-2
# While the search stalls, its boldness cycles with this period, and it takes in one
# more block of points each time round.
_CYCLE = 4
_ALL_BLOCKS = 2**30
# A search costs about as much as a descent on this many blocks.
_BLOCKS_A_SEARCH = 12


class _Rest(NamedTuple):
    """Where a descent on all the points left off."""

    settled: Bool[Array, ""]
    damping: Float[Array, ""]


class _State(NamedTuple):
    geometry: AbstractGeometry
    step: Int[Array, ""]
    fits: Int[Array, ""]
    # Of the last iteration: the loss that it had to beat, and whether it only went on
    # with a descent.
    rival: Float[Array, ""]
    resumed: Bool[Array, ""]
    proposed: _Rest
    kept: _Rest


class NeuronSwaps(AbstractShallowIteration):
    """Gauss-Newton with variable projection, and a search that leaves local minima.

    An iteration builds one rival to the network in hand.

    1. Add a free linear term, and spare neurons where the fit is worst. Descend.
    2. Drop the neurons of least worth, old or new. Descend.
    3. Turn neurons round so that they absorb the linear term. Descend.

    A descent is a few damped Gauss-Newton steps of the planes, with the coefficients
    refitted at every trial. If the last one was cut short, a later iteration may go on
    with it instead. In one dimension an iteration is at most 19 fits, each of which
    costs O(points + neurons) but for sorting and locating the knots. Otherwise it is at
    most 38 fits to a subsample and 6 to all the points, each of which costs
    O(points · m² + m³), where m is about neurons · (dimension + 1).

    **Arguments:**

    - `seed`: chooses the spare neurons. The same seed gives the same result.
    """

    seed: int = eqx.field(default=0, static=True)

    monotone: ClassVar[bool] = True

    def init(self, network: ShallowReLU, samples: Samples, frame: Frame) -> _State:
        neurons, dimension = network.weights.shape
        geometry = (Line if dimension == 1 else Space)(samples, frame, neurons)
        dtype, zero, no = samples.values.dtype, jnp.int32(0), jnp.array(False)
        rest = _Rest(no, jnp.asarray(_FIRST_DAMPING, dtype))
        return _State(geometry, zero, zero, jnp.asarray(np.inf, dtype), no, rest, rest)

    def propose(
        self,
        network: ShallowReLU,
        samples: Samples,
        residuals: Float[Array, " points"],
        stalled: Int[Array, ""],
        state: _State,
    ) -> tuple[ShallowReLU, _State]:
        geometry, step, dtype = state.geometry, state.step, residuals.dtype
        loss = jnp.sum(residuals**2)
        accepted, halved = loss < state.rival, loss < state.rival / 2
        kept = _Rest(
            jnp.where(
                accepted, state.proposed.settled, state.kept.settled | state.resumed
            ),
            jnp.where(accepted, state.proposed.damping, state.kept.damping),
        )
        # With many points, a few failed searches cost less than a descent on them all.
        delay = min(geometry.block_count // _BLOCKS_A_SEARCH, _CYCLE)
        thrifty = (stalled < delay) & (loss > jnp.finfo(dtype).eps)
        # Searching and descending take turns, but whichever halves the loss goes again.
        resume = ~kept.settled & (state.resumed == halved) & (state.resumed | ~thrifty)

        # A fit corrects the linear parameters, so a start worse than the mean, perhaps
        # by any factor, would only cost digits.
        model = geometry.load(network)
        model = model._replace(
            coefficients=jnp.where(loss < 1, model.coefficients, 0),
            affine=jnp.where(loss < 1, model.affine, 0),
        )
        grown = geometry.grow(
            model,
            samples.points,
            pick(residuals**2 / loss, step, len(model.active)),
            uniform(self.seed, step, model.planes.shape, dtype),
            (stalled % _CYCLE).astype(dtype) / _CYCLE,
        )
        neurons, last = len(network.biases), len(geometry.stages) - 1
        stages = jnp.asarray(np.array(geometry.stages, dtype))

        def run_stage(carry: tuple) -> tuple[Array, Model, _Rest, Array]:
            index, model, rest, fits = carry
            trials, tolerance, edit = stages[index]
            final = index == last
            descent = descend(
                geometry,
                model,
                jnp.minimum(rest.damping, _FIRST_DAMPING),
                free=edit != KEEP,
                part=(step, jnp.where(final, _ALL_BLOCKS, 1 + stalled // _CYCLE)),
                trials=trials.astype(jnp.int32),
                tolerance=tolerance,
                rival=jnp.where(final & ~resume, loss, jnp.inf),
            )
            fit = descent.fit
            excess = jnp.sum(fit.model.active, dtype=jnp.int32) - neurons
            model = jax.lax.cond(
                edit == ORIENT,
                lambda: orient(geometry, fit, neurons, step),
                lambda: geometry.prune(fit, excess, edit == THIN),
            )
            # While the subsample is a good guide, the passes over all points can wait.
            enough = (edit == KEEP) & (thrifty | (halved & (fit.loss < loss / 2)))
            rest = _Rest(descent.settled & final, descent.damping)
            return jnp.where(enough, last, index) + 1, model, rest, fits + descent.fits

        start = (
            jnp.where(resume, last, 0),
            jax.tree.map(lambda a, b: jnp.where(resume, a, b), model, grown),
            kept._replace(damping=jnp.where(resume, kept.damping, _FIRST_DAMPING)),
            state.fits,
        )
        _, model, rest, fits = jax.lax.while_loop(
            lambda c: c[0] <= last, run_stage, start
        )
        state = _State(geometry, step + 1, fits, loss, resume, rest, kept)
        return geometry.store(model, neurons), state
