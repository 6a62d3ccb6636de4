"""The interfaces between HFNGD, its preconditioner policy and its step control.

A step works in scaled unknowns x, with δy = D·x for a diagonal D that the control
picks. Below, J stands for the Jacobian in x, and G for JᵀJ.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from ..._linalg.pcg import Run, conjugate_gradients
from ..._trees import binary_scale, norm
from .model import Model, Residuals, Scalar, Shape, Unknowns

Flag = Bool[Array, ""]
Count = Int[Array, ""]
# From the norms of the Jacobian's columns to D and the damping that will be tried.
Prepare = Callable[[Unknowns], tuple[Unknowns, Scalar]]


class SKETCH(eqx.Enumeration):
    """Which kind of sketch a step used. `SKETCH[kind]` is its name."""

    none = "none"
    batched = "batched"
    partial = "partial"
    plain = "plain"
    dense = "dense"


class Factor(NamedTuple):
    """The preconditioner at one damping."""

    damping: Scalar
    shift: Scalar  # The damping inside the preconditioner, which may be larger.
    fill: Scalar  # The effective dimension of G at that shift, over the rank.
    data: Any

    @property
    def effective_damping(self) -> Scalar:
        """The damping at which an exact solve resembles a sketched one."""
        return self.shift / (1 - self.fill)


class Solve(NamedTuple):
    """An x that lowers ‖Jx + b‖² + damping·‖x‖²."""

    x: Unknowns
    gradient: Unknowns  # Jᵀb/‖b‖.
    gain: Scalar  # 1 − ‖Jx + b‖²/‖b‖².
    steps: Count
    converged: Flag


class AbstractCurvature(abc.ABC):
    """One step's approximation of G. Subclasses give `factor` and `precondition`.

    **Attributes:** `columns`, the norms of the unscaled Jacobian's columns; `scale`,
    D; `rounding`, about how far rounding moves the residual, relative to its norm;
    `noise`, the least gain that can be told from that; `floor`, the least useful
    damping when G has unit trace; `rank`; `products`, the Gauss-Newton products spent
    on building it; and `kind`.
    """

    def __init__(self, model: Model, columns: Unknowns, prepare: Prepare):
        self.model, self.columns = model, columns
        self.scale, self.first_damping = prepare(columns)
        moved = jnp.linalg.norm(columns * model.y / model.unit)
        self.rounding: Scalar = model.eps * (1 + jnp.minimum(moved, model.eps**-2))
        self.noise: Scalar = 4 * self.rounding
        self.floor: float = model.eps / 4
        self.rank: Count = jnp.int32(0)
        self.products: Count = jnp.int32(0)
        self.kind: SKETCH = SKETCH.none

    def factor(self, damping: Scalar) -> Factor:
        """Whatever `precondition` needs at this damping."""
        return Factor(damping, damping, jnp.zeros_like(damping), None)

    @abc.abstractmethod
    def precondition(self, factor: Factor, v: Unknowns) -> Unknowns:
        """A multiple of an approximation to (G + damping·I)⁻¹v."""

    def barely_damps(self, factor: Factor) -> Flag:
        """Whether the damping is known to be far below every eigenvalue of G."""
        return jnp.array(False)

    def mv(self, v: Unknowns) -> Unknowns:
        """Gv, exactly."""
        return self.scale * self.model.pull(self.model.push(self.scale * v))

    def solve(
        self,
        factor: Factor,
        b: Residuals,
        rtol: ArrayLike = 0.1,
        max_steps: int = 30,
        euclidean: bool = False,
    ) -> Solve:
        """Run PCG until the residual of the normal equations falls by `rtol`.

        The residual is measured in the preconditioner's norm, unless `euclidean`.
        """
        size = self.model.size if b is self.model.residual else norm(b)
        gradient = self.scale * self.model.pull(b / jnp.where(size > 0, size, 1))
        unit = binary_scale(gradient)
        rhs = -gradient / unit

        def converged(run: Run) -> Flag:
            if not euclidean:
                return run.has_fallen_by(rtol)
            small = jnp.linalg.norm(run.residual) <= rtol * jnp.linalg.norm(rhs)
            return (run.steps > 0) & small

        run = conjugate_gradients(
            lambda v: self.mv(v) + factor.damping * v,
            lambda v: self.precondition(factor, v),
            rhs,
            max_steps,
            converged,
        )
        x = unit * run.x
        # CG's iterates satisfy xᵀ(G + damping·I)x = −xᵀJᵀb, which spares a product.
        gain = factor.damping * (x @ x) - gradient @ x
        return Solve(size * x, gradient, gain, run.steps, converged(run))

    def estimate(
        self, factor: Factor, b: Residuals, minus: Unknowns | None = None
    ) -> tuple[Unknowns, Count]:
        """A cheap solve for b − J·`minus`, and the CG steps that it took."""
        if minus is not None:
            b = b - self.model.push(self.scale * minus)
        solve = self.solve(factor, b)
        return solve.x, solve.steps


class Report(NamedTuple):
    """What a step control did."""

    step: Unknowns  # The change in y that it tried last.
    loss_ratio: Scalar  # The loss there over the loss at y.
    accepted: Flag
    factor: Factor  # Of that trial, without its data.
    solve: Solve  # Of that trial.
    exact: Flag  # Whether `solve` is of the exact G. If not, only its x is set.
    refused: Flag  # Whether a longer step was tried and failed.
    cg_steps: Count
    products: Count
    undamped: Flag | bool = False  # Whether the damping is known not to matter.


class AbstractPreconditionerPolicy(eqx.Module):
    """Builds the curvature of each step. Its state is a pytree of arrays."""

    def init(self, shape: Shape) -> Any:
        return None

    @abc.abstractmethod
    def build(
        self, model: Model, state: Any, prepare: Prepare, key: PRNGKeyArray
    ) -> tuple[AbstractCurvature, Any]:
        """The curvature at `model`, and the new state."""

    def adapt(self, curvature: Any, state: Any, report: Report) -> Any:
        """The state for the next step, given how this one went."""
        return state


class AbstractStepControl(eqx.Module):
    """Takes a step, given the curvature. Its state is a pytree of arrays."""

    def init(self, shape: Shape) -> Any:
        return None

    @abc.abstractmethod
    def prepare(
        self, model: Model, state: Any, columns: Unknowns
    ) -> tuple[Unknowns, Scalar]:
        """D, and the damping that `step` will start from."""

    @abc.abstractmethod
    def step(
        self, model: Model, curvature: AbstractCurvature, state: Any
    ) -> tuple[Report, Any]:
        """Try one or more steps, and report the last or the best."""
