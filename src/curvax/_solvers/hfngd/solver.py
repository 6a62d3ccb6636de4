"""The optimistix solver that joins a policy, a control and the stopping rule."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jax.core import Tracer
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..._checks import check_count, check_tolerances, finite_residual, real_arrays
from ..._devices import Devices, default_memory
from ..._trees import detached, ravel, size_of, structure_of, unravel
from ..._workarounds import unfolded
from ..adjoint import as_minimum, as_value_of, loss_of
from .controls.base import AbstractStepControl
from .controls.bold import BoldControl
from .controls.cautious import CautiousControl
from .controls.line_search import LineSearchControl
from .iteration import HFNGDState, Parts, advance, first_state, renewed
from .model import Flag, Model, Scalar
from .policies.base import SKETCH
from .policies.dense import DensePolicy, dense_entries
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
    has stopped halving. It returns the iterate of least loss.

    **Arguments:**

    - `rtol`: stop when the undamped step would change each unknown, or the residual,
        by less than this fraction.
    - `atol`, `norm`: `optimistix.root_find` accepts a root where the `norm` of the
        residual is below `atol`. `least_squares` ignores both, and so ignores units.
    - `residual_rtol`: a residual is negligible if a change of this relative size in the
        unknowns could remove it. The default is eps^⅓. Pass zero to train on.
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

    **Statistics:** `"stop"`, a `curvax.STOP`; `"loss"` (½‖r‖², the least so far);
    `"num_products"` and `"num_cg_steps"` (totals); and the last step's `"rank"`,
    `"damping"` and `"sketch"`, a `curvax.SKETCH`.
    """

    rtol: float = 1e-9
    atol: float = 1e-5
    norm: Callable[[PyTree], Scalar] = optx.max_norm
    residual_rtol: float | None = eqx.field(default=None, kw_only=True)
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
        if bounds := sorted({"lower", "upper"} & set(options or ())):
            raise ValueError(
                f"HFNGD cannot keep to the bounds in the options {bounds}. Transform "
                "the unknown instead, as in `lower + jnp.exp(z)`."
            )
        y = unfolded(real_arrays(y, "y"))
        residual = real_arrays(_checked_pair(fn(y, args))[0], "fn(y, args)")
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
        return _step(self, fn, real_arrays(y, "y"), args, state)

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
        best = unravel(structure_of(y), state.best)
        return best, fn(best, args)[1] if jax.tree.leaves(aux) else aux, state.stats


def _checked_pair(out: Any) -> tuple[PyTree, Any]:
    if not isinstance(out, tuple) or len(out) != 2:
        raise TypeError(
            "Called by hand, a solver needs `fn` to return (residual, aux). Pass "
            "`lambda y, args: (residuals(y, args), None)`."
        )
    return out


@eqx.filter_jit
def _step(
    solver: HFNGD, fn: Callable, y: PyTree[Array], args: PyTree, state: HFNGDState
) -> tuple[PyTree[Array], HFNGDState, Any]:
    """One step, whose outputs are differentiated as if it had reached the minimum."""

    def checked(y: PyTree[Array], args: PyTree) -> tuple[PyTree[Array], Any]:
        residual, aux = fn(y, args)
        return real_arrays(residual, "fn(y, args)"), aux

    converted, before = eqx.filter_closure_convert(checked, y, args), state.best
    solver, state = detached((solver, state))
    memory = solver.memory or default_memory((y, args))
    model = Model(*detached((converted, y, args)), state.start, memory)
    parts = solver._parts(y, _default_policy(model))
    flat, is_best, state = advance(
        parts, model, state, _step_key(solver.key, state.steps)
    )
    if solver.verbose:
        _report(state)

    inputs = structure_of(y)
    new_y = as_minimum(unravel(inputs, flat), converted, args)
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
