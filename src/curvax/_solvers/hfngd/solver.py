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
from ..._trees import detached, dtype_of, ravel, size_of, structure_of
from ..adjoint import as_minimum, as_value_of, loss_of
from .budget import check_step_fits, spare_entries
from .controls.bold import BoldControl
from .controls.cautious import CautiousControl
from .controls.line_search import LineSearchControl
from .fusion import split
from .model import Model, Scalar, Shape, Unknowns
from .parts import (
    SKETCH,
    AbstractPreconditionerPolicy,
    AbstractStepControl,
    Count,
    Flag,
)
from .policies.dense import DensePolicy, dense_entries
from .policies.diagonal import DiagonalPolicy, IdentityPolicy
from .policies.eigen import EigenPolicy
from .policies.sketch import SketchPolicy
from .stopping import Watch, observe, start_watch

# Up to this (m + n)n², QR of J compiles sooner than a sketch by more than it loses in
# its steps. A model with layers takes tens of steps, and any other fit a few.
_MAX_DENSE_WORK, _MAX_DENSE_WORK_WITH_LAYERS = 10**8, 10**7


class HFNGDState(eqx.Module):
    """`best` is the flattened iterate of least loss, and `stats` the statistics."""

    best: Unknowns
    stats: dict[str, Any]
    steps: Count
    policy: Any
    control: Any
    watch: Watch


class HFNGD(optx.AbstractLeastSquaresSolver):
    """Hessian-free natural gradient descent: Gauss-Newton steps without the matrix.

    It succeeds at a stationary point, to `rtol` or to rounding, or once the residual
    is negligible and the loss has stopped halving. It returns the iterate of
    least loss.

    **Arguments:**

    - `rtol`: stop when the undamped step would change each unknown, or the residual,
        by less than this fraction.
    - `atol`, `norm`: `optimistix.root_find` accepts a root where the `norm` of the
        residual is below `atol`. `least_squares` ignores both, and so ignores units.
    - `residual_rtol`: the residual is negligible below this multiple of its
        sensitivity to the unknowns, once it has fallen by the square root of it. The
        default is eps^⅓, or zero with at most 32 unknowns. Pass zero to train on.
    - `policy`: the preconditioner policy. The default is `SketchPolicy()`, or
        `DensePolicy()` where J is small.
    - `control`: the step control. The default is `BoldControl()`, or
        `CautiousControl()` with at most 32 unknowns.
    - `memory`: the bytes that a step may hold on each device. The default is three
        quarters of an accelerator's memory, or half of the host's.
    - `key`: the source of the sketches. The default is a fixed one.
    - `verbose`: whether to print the statistics at every step.

    **Statistics:** `"loss"` (½‖r‖², the least so far), `"num_products"` and
    `"num_cg_steps"` (totals), and the last step's `"rank"`, `"damping"` and
    `"sketch"`, a `curvax.SKETCH`.
    """

    rtol: float = 1e-9
    atol: float = 1e-5
    norm: Callable[[PyTree], Scalar] = optx.max_norm
    residual_rtol: float | None = eqx.field(default=None, kw_only=True)
    policy: AbstractPreconditionerPolicy | None = eqx.field(default=None, kw_only=True)
    control: AbstractStepControl | None = eqx.field(default=None, kw_only=True)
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
        if not isinstance(self.policy, AbstractPreconditionerPolicy | None):
            raise TypeError("`policy` is no policy. Pass one, as `SketchPolicy()`.")
        if not isinstance(self.control, AbstractStepControl | None):
            raise TypeError("`control` is no control. Pass one, as `BoldControl()`.")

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

    def _budget(self) -> int:
        return self.memory or default_memory()

    def _policy(self, model: Model) -> AbstractPreconditionerPolicy:
        if self.policy:
            return self.policy
        n, m, *_ = model.shape
        matrices = sum(x.ndim > 1 for x in jax.tree.leaves(model.linear.inputs))
        most = _MAX_DENSE_WORK_WITH_LAYERS if matrices > 1 else _MAX_DENSE_WORK
        small = model.shape.is_fit or (m + n) * n**2 <= most
        if small and dense_entries(model.shape) <= spare_entries(model):
            return DensePolicy()
        # Only the dense policy can do without one of Jv and Jᵀw.
        return SketchPolicy() if model.linear.is_two_way() else DensePolicy()

    def _control(self, shape: Shape) -> AbstractStepControl:
        return self.control or (CautiousControl() if shape.is_fit else BoldControl())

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
        # From a constant start XLA would run the solve in its slow constant folder.
        y = jax.lax.optimization_barrier(real_arrays(y, "y"))
        residual = real_arrays(_checked_pair(fn(y, args))[0], "fn(y, args)")
        # Under jit the first step finds this out, and reports it as a result code.
        if not isinstance(ravel(residual), Tracer):
            finite_residual(None, residual)
        shape = Shape(size_of(y), size_of(residual), dtype_of(y), self._budget())
        if not shape.unknowns or not shape.residuals:
            raise ValueError(
                f"There are {shape.unknowns} unknowns and {shape.residuals} residuals. "
                "Pass at least one of each."
            )
        zero = jnp.int32(0)
        stats = {
            "loss": jnp.full((), jnp.inf, shape.dtype),
            "num_products": zero,
            "num_cg_steps": zero,
            "rank": zero,
            "damping": jnp.zeros((), shape.dtype),
            "sketch": SKETCH.none,
        }
        flat = ravel(y)
        # The default may turn out to be `DensePolicy`, which takes any state.
        parts = (self.policy or SketchPolicy()), self._control(shape)
        policy, control = (part.init(shape) for part in parts)
        state = HFNGDState(
            flat, stats, zero, policy, control, start_watch(detached(flat))
        )
        # Result codes hold NumPy arrays, which jit would tell from a step's output.
        return Devices((residual, args, y)).replicate(jax.tree.map(jnp.asarray, state))

    def renew(self, y: PyTree[Array], state: HFNGDState) -> HFNGDState:
        """The state for going on from `y` after `args` has changed.

        Unlike `init`, it keeps the damping, the rank and the totals.
        """
        flat = ravel(y)
        fresh = flat, start_watch(detached(flat))
        state = eqx.tree_at(lambda state: (state.best, state.watch), state, fresh)
        return Devices(y).replicate(state)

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
        return state.watch.outcome()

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
        best = split(structure_of(y), state.best)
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

    converted, best = eqx.filter_closure_convert(checked, y, args), state.best
    solver, state = detached((solver, state))
    model = Model(*detached((converted, y, args)), solver._budget())
    flat, is_best, state = _advance(solver, model, state)

    inputs = model.linear.inputs
    new_y = as_minimum(split(inputs, flat), converted, args)
    best = jnp.where(is_best, ravel(new_y), best)
    loss = as_value_of(
        state.stats["loss"], loss_of, split(inputs, best), (converted, args)
    )
    state = eqx.tree_at(lambda s: (s.best, s.stats["loss"]), state, (best, loss))
    aux = as_value_of(model.linear.aux, _aux_of, converted, y, args)
    return *model.devices.replicate((new_y, state)), aux


def _aux_of(fn: Callable, y: PyTree[Array], args: PyTree) -> Any:
    return fn(y, args)[1]


def _step_key(key: PRNGKeyArray | None, step: Count) -> PRNGKeyArray:
    """A key of its own for each step. `fold_in` would compile a hash for it."""
    key = jax.random.key(0) if key is None else key
    data = jax.random.key_data(key) + step.astype(jnp.uint32)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))


def _advance(
    solver: HFNGD, model: Model, state: HFNGDState
) -> tuple[Unknowns, Flag, HFNGDState]:
    """The next iterate, whether it is the best, and the state but for `best`."""
    policy, control = solver._policy(model), solver._control(model.shape)
    curvature, policy_state = policy.build(
        model,
        state.policy,
        lambda columns: control.prepare(model, state.control, columns),
        _step_key(solver.key, state.steps),
    )
    # A policy that holds much has made this check already, with its own share added.
    check_step_fits(model)
    report, control_state = control.step(model, curvature, state.control)

    residual_rtol = solver.residual_rtol
    if residual_rtol is None:
        residual_rtol = 0.0 if model.shape.is_fit else model.eps ** (1 / 3)
    watch, lowest, accepted, is_best, retry = observe(
        state.watch, model, curvature, report, solver.rtol, residual_rtol
    )
    control_state = jax.tree.map(
        lambda fresh, kept: jnp.where(retry, fresh, kept),
        control.init(model.shape),
        control_state,
    )
    products = curvature.products + report.products
    stats = {
        "loss": lowest**2 / 2,
        "num_products": state.stats["num_products"] + products,
        "num_cg_steps": state.stats["num_cg_steps"] + report.cg_steps,
        "rank": curvature.rank,
        "damping": report.factor.damping,
        "sketch": curvature.kind,
    }
    state = HFNGDState(
        state.best,
        stats,
        state.steps + 1,
        policy.adapt(curvature, policy_state, report),
        control_state,
        watch,
    )
    if solver.verbose:
        numbers = {name: value for name, value in stats.items() if name != "sketch"}
        jax.debug.print(
            "step {step}: loss {loss:.3e}, damping {damping:.1e}, rank {rank}, "
            "{num_cg_steps} CG steps, {num_products} products, "
            f"sketch {SKETCH[curvature.kind]}",
            step=state.steps,
            **numbers,
        )
    return jnp.where(accepted, model.y + report.step, model.y), is_best, state
