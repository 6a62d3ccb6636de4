"""The paper's baselines: no preconditioner, and the diagonal of G."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from ...._operators.sketch import gram_diagonal
from ...._rows.cost import CHUNK_ENTRIES
from ...._trees import column_norms, ravel
from ..budget import check_step_fits
from ..model import Model, Unknowns
from ..parts import AbstractCurvature, AbstractPreconditionerPolicy, Factor, Prepare

_PROBES = 4


def probed_columns(model: Model, key: PRNGKeyArray) -> Unknowns:
    """The norms of J's columns, roughly, from a few reverse passes."""
    shape = _PROBES, model.shape.residuals
    images = jax.lax.map(model.pull, jax.random.normal(key, shape, model.shape.dtype))
    return column_norms(images) / _PROBES**0.5


class IdentityPolicy(AbstractPreconditionerPolicy):
    """Plain conjugate gradients, in O(n) memory."""

    def build(
        self, model: Model, state: None, prepare: Prepare, key: PRNGKeyArray
    ) -> tuple[AbstractCurvature, None]:
        return _Identity(model, probed_columns(model, key), prepare), None


class DiagonalPolicy(AbstractPreconditionerPolicy):
    """Precondition with the exact diagonal of G, computed afresh at every step."""

    def build(
        self, model: Model, state: None, prepare: Prepare, key: PRNGKeyArray
    ) -> tuple[AbstractCurvature, None]:
        check_step_fits(model, 2 * CHUNK_ENTRIES, "A step with the diagonal")
        columns = jnp.sqrt(ravel(gram_diagonal(model.linear.jacobian())))
        return _Diagonal(model, columns, prepare), None


class _Identity(AbstractCurvature):
    def precondition(self, factor: Factor, v: Unknowns) -> Unknowns:
        return v


class _Diagonal(AbstractCurvature):
    def precondition(self, factor: Factor, v: Unknowns) -> Unknowns:
        return v / ((self.scale * self.columns) ** 2 + factor.shift)
