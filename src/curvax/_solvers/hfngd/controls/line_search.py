"""The paper's Algorithm 2: damping from the loss, PCG and a line search."""

import jax.numpy as jnp
import numpy as np

from ...._checks import check_count, check_setting
from ...line_search import line_search
from ..curvature import AbstractCurvature
from .base import AbstractStepControl, Step

# Halvings of the whole step, and then ever shorter ones down to rounding.
_LENGTHS = 0.5 ** np.array([0, 1, 2, 3, 4, 6, 8, 11, 15, 21, 30, 42])


class LineSearchControl(AbstractStepControl):
    """Solve (G + μI)s = ∇L, then search the step −ηs over η in [0, 1].

    Both μ and the relative tolerance of CG are min(`cap`, L), where L = ½‖r‖².

    **Arguments:**

    - `cap`: the paper takes 1 for Kovasznay flow and 1e-5 elsewhere.
    - `max_cg_steps`: where CG is cut off. The paper gives no value.
    """

    cap: float = 1e-5
    max_cg_steps: int = 1000

    def __check_init__(self) -> None:
        check_setting("cap", self.cap, self.cap > 0, "a damping > 0")
        check_count(self.max_cg_steps, "max_cg_steps")

    def step(self, curvature: AbstractCurvature, state: None) -> tuple[Step, None]:
        model = curvature.model
        damping = jnp.minimum(self.cap, model.size**2 / 2)
        direction = curvature.damped(damping).solve(
            model.residual,
            jnp.maximum(damping, model.eps),
            self.max_cg_steps,
            euclidean=True,
        )
        length, ratio = line_search(
            lambda length: model.loss_ratio(model.evaluate(length * direction.change)),
            jnp.asarray(_LENGTHS, damping.dtype),
        )
        return Step(length * direction.change, ratio, ratio < 1, direction), None
