"""The optimistix solver that joins a policy, a control and the stopping rule."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jax.core import Tracer
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..._bounds import bounds_in, box_of, checked_inside
from ..._checks import check_count, check_tolerances, finite_residual
from ..._complex import join, split
from ..._devices import Devices, default_memory
from ..._linalg.qr import dense_entries
from ..._operators.losses import AbstractRobustLoss, check_loss
from ..._trees import detached, ravel, size_of, structure_of, unravel
from ..._workarounds import unfolded
from ..adjoint import as_minimum, as_value_of, loss_of
from ..objective import Objective
from .controls.base import AbstractStepControl
from .controls.bold import BoldControl
from .controls.cautious import CautiousControl
from .controls.line_search import LineSearchControl
from .iteration import HFNGDState, Parts, advance, first_state, renewed
from .model import Flag, Model, Scalar
from .policies.base import SKETCH
from .policies.dense import DensePolicy
from .policies.eigen import EigenPolicy
from .policies.function import (
    DiagonalPolicy,
    FunctionPolicy,
    IdentityPolicy,
    Preconditioner,
)
from .policies.sketch import SketchPolicy
from .stopping import AbstractStoppingRule, StoppingRule
from .verdicts import STOP, result_of

Policy = SketchPolicy | DensePolicy | EigenPolicy | DiagonalPolicy | IdentityPolicy

# A problem with so few unknowns gets the defaults of a curve fit.
_MAX_FIT = 32
# Up to this (m + n)n², QR of J compiles sooner than a sketch by more than it loses in
# its steps. A model with layers takes tens of steps, and any other fit a few.
_MAX_DENSE_WORK, _MAX_DENSE_WORK_WITH_LAYERS = 10**8, 10**7
# A rank that is held in reserve slows every step a little, which a fit can afford.
_MAX_RANK_WITHOUT_LAYERS = 4096


class HFNGD(optx.AbstractLeastSquaresSolver):
    """Hessian-free natural gradient descent: Gauss-Newton steps without the matrix.

    It succeeds at a stationary point, or once every residual is negligible and the loss
    has stopped halving. It returns the iterate of least loss. Unknowns and residuals
    may be complex.

    **Arguments:**

    - `rtol`: stop when the undamped step would change each unknown, or the residual,
        by less than this fraction.
    - `atol`, `norm`: `optimistix.root_find` accepts a root where the `norm` of the
        residual is below `atol`. `least_squares` ignores both, and so ignores units.
    - `residual_rtol`: a residual is negligible if a change of this relative size in the
        unknowns could remove it. The default is eps^⅓. Pass zero to train on.
    - `loss`: a robust loss, such as `HuberLoss(scale)`, in place of ½‖r‖².
    - `policy`: how JᵀJ is approximated. The default is `SketchPolicy()`, or
        `DensePolicy()` where J is small.
    - `preconditioner`: in place of a policy, a function from the scaled and damped
        `GaussNewtonLinearOperator` to a positive definite operator near its inverse.
    - `control`: the step control. The default is `BoldControl()`, or
        `CautiousControl()` with at most 32 unknowns.
    - `stopping`: a stopping rule, in place of `StoppingRule(rtol, residual_rtol)`.
    - `memory`: the bytes that a step may hold on each device. The default is three
        quarters of an accelerator's memory, or half of the host's.
    - `key`: the source of the sketches. The default is a fixed one.
    - `verbose`: whether to print the statistics at every step.

    **Options:** `"lower"` and `"upper"` bound the unknowns. Each is a pytree like `y0`,
    in which a number or None may stand for any part. Equal bounds fix an unknown, and
    the residual is never evaluated outside them.

    **Statistics:** `"stop"`, a `curvax.STOP`; `"loss"` (the least so far);
    `"num_products"` and `"num_cg_steps"` (totals); and the last step's `"rank"`,
    `"damping"` and `"sketch"`, a `curvax.SKETCH`.
    """

    rtol: float = 1e-9
    atol: float = 1e-5
    norm: Callable[[PyTree], Scalar] = optx.max_norm
    residual_rtol: float | None = eqx.field(default=None, kw_only=True)
    loss: AbstractRobustLoss | None = eqx.field(default=None, kw_only=True)
    policy: Policy | None = eqx.field(default=None, kw_only=True)
    control: AbstractStepControl | None = eqx.field(default=None, kw_only=True)
    preconditioner: Preconditioner | None = eqx.field(default=None, kw_only=True)
    stopping: AbstractStoppingRule | None = eqx.field(default=None, kw_only=True)
    memory: int | None = eqx.field(default=None, kw_only=True)
    key: PRNGKeyArray | None = eqx.field(default=None, kw_only=True)
    verbose: bool = eqx.field(default=False, kw_only=True)

    def __check_init__(self) -> None:
        check_tolerances(
            rtol=self.rtol,
            atol=self.atol,
            residual_rtol=0 if self.residual_rtol is None else self.residual_rtol,
        )
        if self.memory is not None:
            check_count(self.memory, "memory")
        check_loss(self.loss)
        kinds = {
            "policy": (Policy, "a policy, such as `SketchPolicy()`"),
            "preconditioner": (Callable, "a function of the Gauss-Newton operator"),
            "control": (AbstractStepControl, "a control, such as `BoldControl()`"),
            "stopping": (AbstractStoppingRule, "a rule, such as `StoppingRule()`"),
        }
        for name, (kind, wanted) in kinds.items():
            if (part := getattr(self, name)) is not None and not isinstance(part, kind):
                raise TypeError(f"`{name}` is a {type(part).__name__}. Pass {wanted}.")
        if self.policy is not None and self.preconditioner is not None:
            raise ValueError("`preconditioner` takes the place of `policy`. Pass one.")

    @classmethod
    def paper(cls, cap: float = 1e-5, **kwargs: Any) -> Self:
        """The published method: `EigenPolicy()` and `LineSearchControl(cap)`."""
        return cls(policy=EigenPolicy(), control=LineSearchControl(cap), **kwargs)

    @classmethod
    def ugnng(cls, cap: float = 1e-5, **kwargs: Any) -> Self:
        """The paper's baseline with no preconditioner."""
        return cls(policy=IdentityPolicy(), control=LineSearchControl(cap), **kwargs)

    @classmethod
    def dgnng(cls, cap: float = 1e-5, **kwargs: Any) -> Self:
        """The paper's baseline that preconditions with the diagonal of G."""
        return cls(policy=DiagonalPolicy(), control=LineSearchControl(cap), **kwargs)

    def _rule(self) -> AbstractStoppingRule:
        return self.stopping or StoppingRule(self.rtol, self.residual_rtol)

    def _parts(self, y: PyTree[Array], default_policy: Policy) -> Parts:
        given = self.preconditioner and FunctionPolicy(self.preconditioner)
        control = CautiousControl() if size_of(y) <= _MAX_FIT else BoldControl()
        policy = given or self.policy or default_policy
        return Parts(policy, self.control or control, self._rule())

    def init(
        self,
        fn: Callable,
        y: PyTree[Array],
        args: PyTree,
        options: dict[str, Any],
        f_struct: PyTree[jax.ShapeDtypeStruct],
        aux_struct: PyTree[jax.ShapeDtypeStruct],
        tags: frozenset[object],
    ) -> HFNGDState:
        y = split(y, "y")
        y = unfolded(checked_inside(box_of(options, y), y, "y0"))
        residual, _ = Objective(fn, self.loss)(y, args)
        # Under jit the first step finds this out, and reports it as a result code.
        if not isinstance(ravel(residual), Tracer):
            finite_residual(None, residual)
        if not size_of(y) or not size_of(residual):
            raise ValueError(
                f"There are {size_of(y)} unknowns and {size_of(residual)} residuals. "
                "Pass at least one of each."
            )
        # The default may turn out to be `DensePolicy`, which takes any state.
        parts = self._parts(y, SketchPolicy())
        memory = self.memory or default_memory((y, args))
        state = first_state(parts, ravel(y), size_of(residual), memory)
        # Result codes hold NumPy arrays, which jit would tell from a step's output.
        return Devices((residual, args, y)).replicate(jax.tree.map(jnp.asarray, state))

    def renew(self, y: PyTree[Array], state: HFNGDState) -> HFNGDState:
        """The state for going on from `y` after `args` has changed.

        Unlike `init`, it keeps the damping, the rank and the totals.
        """
        y = split(y, "y")
        state = renewed(state, self._parts(y, SketchPolicy()), ravel(y))
        return Devices(y).replicate(jax.tree.map(jnp.asarray, state))

    def step(
        self,
        fn: Callable,
        y: PyTree[Array],
        args: PyTree,
        options: dict[str, Any],
        state: HFNGDState,
        tags: frozenset[object],
    ) -> tuple[PyTree[Array], HFNGDState, Any]:
        y, state, aux = _step(self, fn, split(y, "y"), args, bounds_in(options), state)
        return join(y), state, aux

    def terminate(
        self,
        fn: Callable,
        y: PyTree[Array],
        args: PyTree,
        options: dict[str, Any],
        state: HFNGDState,
        tags: frozenset[object],
    ) -> tuple[Flag, optx.RESULTS]:
        verdict = state.stats["stop"]
        return verdict != STOP.running, result_of(verdict)

    def postprocess(
        self,
        fn: Callable,
        y: PyTree[Array],
        aux: Any,
        args: PyTree,
        options: dict[str, Any],
        state: HFNGDState,
        tags: frozenset[object],
        result: optx.RESULTS,
    ) -> tuple[PyTree[Array], Any, dict[str, Any]]:
        best = join(unravel(structure_of(split(y, "y")), state.best))
        return best, fn(best, args)[1] if jax.tree.leaves(aux) else aux, state.stats


def inside(solver: object) -> HFNGD | None:
    """The `HFNGD` that `solver` is, or that it wraps."""

    def first(kind: type) -> Any:
        nodes = jax.tree.leaves(solver, is_leaf=lambda node: isinstance(node, kind))
        return next((node for node in nodes if isinstance(node, kind)), None)

    ours = first(HFNGD)
    if ours and ours.loss and first(optx.BestSoFarLeastSquares):
        raise ValueError(
            "`BestSoFarLeastSquares` would rank the iterates without the robust loss. "
            "Leave it out: `HFNGD` returns its best iterate already."
        )
    return ours


@eqx.filter_jit
def _step(
    solver: HFNGD,
    fn: Callable,
    y: PyTree[Array],
    args: PyTree,
    bounds: dict[str, Any],
    state: HFNGDState,
) -> tuple[PyTree[Array], HFNGDState, Any]:
    """One step, whose outputs are differentiated as if it had reached the minimum."""
    converted = eqx.filter_closure_convert(Objective(fn, solver.loss), y, args)
    box, before = box_of(bounds, y), state.best
    solver, state = detached((solver, state))
    memory = solver.memory or default_memory((y, args))
    model = Model(*detached((converted, y, args, box)), state.start, memory)
    parts = solver._parts(y, _default_policy(model))
    flat, is_best, state = advance(
        parts, model, state, _step_key(solver.key, state.steps)
    )
    if solver.verbose:
        _report(state)

    inputs = structure_of(y)
    new_y = as_minimum(unravel(inputs, flat), converted, args, box)
    # An older best iterate keeps the derivative that it came with.
    best = jnp.where(jnp.all(state.best == before), before, state.best)
    best = jnp.where(is_best, ravel(new_y), best)
    loss = as_value_of(
        state.stats["loss"], loss_of, unravel(inputs, best), (converted, args)
    )
    state = eqx.tree_at(lambda s: (s.best, s.stats["loss"]), state, (best, loss))
    aux = as_value_of(model._aux, _aux_of, converted, y, args)
    return *model._devices.replicate((new_y, state)), aux


def _aux_of(fn: Callable, y: PyTree[Array], args: PyTree) -> Any:
    return fn(y, args)[1]


def _step_key(key: PRNGKeyArray | None, step: Array) -> PRNGKeyArray:
    """A key of its own for each step. `fold_in` would compile a hash for it."""
    key = jax.random.key(0) if key is None else key
    data = jax.random.key_data(key) + step.astype(jnp.uint32)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))


def _default_policy(model: Model) -> Policy:
    m, n = len(model.residual), len(model.y)
    matrices = sum(x.ndim > 1 for x in jax.tree.leaves(model.operator.in_structure()))
    layered = matrices > 1
    most = _MAX_DENSE_WORK_WITH_LAYERS if layered else _MAX_DENSE_WORK
    small = n <= _MAX_FIT or (m + n) * n**2 <= most
    # With one mode of differentiation, J has to be formed in any case.
    dense = (small and dense_entries(m, n) <= model._budget.spare) or not model._two_way
    if dense:
        return DensePolicy()
    return SketchPolicy() if layered else SketchPolicy(_MAX_RANK_WITHOUT_LAYERS)


def _report(state: HFNGDState) -> None:
    def show(step: int, stats: dict[str, Any]) -> None:
        print(
            "step {step}: loss {loss:.3e}, damping {damping:.1e}, rank {rank}, "
            "{num_cg_steps} CG steps, {num_products} products, sketch {kind}".format(
                step=step, kind=SKETCH[stats["sketch"]], **stats
            )
        )

    jax.debug.callback(show, state.steps, state.stats)
