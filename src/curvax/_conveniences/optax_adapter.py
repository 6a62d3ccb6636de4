"""HFNGD as an optax transformation. It needs optax: `curvax[optax]`."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array, Bool, Int, PyTree

from .._checks import real_arrays
from .._closures import opened
from .._solvers.hfngd.iteration import HFNGDState
from .._solvers.hfngd.solver import HFNGD
from .._solvers.hfngd.verdicts import STOP
from .._trees import size_of, structure_of
from .._workarounds import select
from .stepping import NO_TAGS

if TYPE_CHECKING:
    import optax


class OptaxState(NamedTuple):
    """The state of `as_optax`: the `solver`'s, and the number of `skipped` batches."""

    solver: HFNGDState
    skipped: Int[Array, ""]

    @property
    def stats(self) -> dict[str, Any]:
        """`HFNGD`'s statistics. `"loss"` is that of the last batch, after its step."""
        # One step on one batch is no ground for a verdict.
        return {name: x for name, x in self.solver.stats.items() if name != "stop"}


def as_optax(solver: HFNGD) -> "optax.GradientTransformationExtraArgs":
    """An optax transformation whose update is one step of `solver`.

    Call it as `update(grads, state, params, residual_fn=f)`, where `f(params)` gives
    the residuals on the present batch. `grads` is unused, and may be `None`.

    The batch may differ at every call, in its shape too. An update never raises the
    loss on its batch. If the residuals or their derivatives are not finite, the update
    is zero, the batch is counted in `state.skipped`, and the first such batch gives a
    `RuntimeWarning`.
    """
    import optax

    if not isinstance(solver, HFNGD):
        raise TypeError(f"`solver` is a {type(solver).__name__}. Pass `HFNGD()`.")

    def init(params: PyTree[Array]) -> OptaxState:
        y = _trainable(params)
        # optax gives no batch yet. Any residual will do, as no state depends on it.
        shape = structure_of(y)
        state = solver.init(lambda y, _: (y, None), y, None, {}, shape, None, NO_TAGS)
        return OptaxState(state, jnp.int32(0))

    def update(
        updates: PyTree,
        state: OptaxState,
        params: PyTree[Array] | None = None,
        *,
        residual_fn: Callable[[PyTree[Array]], PyTree[Array]] | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree[Array], OptaxState]:
        if params is None or not callable(residual_fn):
            raise TypeError(
                "A Gauss-Newton step needs the parameters and a function that gives "
                "their residuals. Call `update(grads, state, params, residual_fn=f)`."
            )
        y = _trainable(params)
        if size_of(y) != (size := state.solver.best.shape[-1]):
            raise ValueError(
                f"`params` holds {size_of(y)} numbers, and `state` was made for "
                f"{size}. Pass the state from `init(params)`."
            )
        if any(isinstance(x, Tracer) for x in jax.tree.leaves((y, state))):
            return _update(solver, lambda y: residual_fn(y), y, state)
        return _update(solver, opened(residual_fn, y), y, state)

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]


def _trainable(params: PyTree) -> PyTree[Array]:
    y = real_arrays(params, "params")
    for path, leaf in jax.tree.leaves_with_path(params):
        # `apply_updates` would round every step away.
        if not jnp.issubdtype(dtype := jnp.result_type(leaf), jnp.floating):
            raise TypeError(
                f"`params{jax.tree_util.keystr(path)}` has the dtype {dtype}. Make it "
                "a float, or keep it out of `params`."
            )
    return y


@eqx.filter_jit
def _update(
    solver: HFNGD, residual_fn: Callable, y: PyTree[Array], state: OptaxState
) -> tuple[PyTree[Array], OptaxState]:
    def fn(y: PyTree[Array], _: None) -> tuple[PyTree[Array], None]:
        residual = real_arrays(residual_fn(y), "residual_fn(params)")
        if not size_of(residual):
            raise ValueError("`residual_fn` gave no residuals. Is the batch empty?")
        return residual, None

    renewed = solver.renew(y, state.solver)
    new_y, stepped, aux = solver.step(fn, y, None, {}, renewed, NO_TAGS)
    _, result = solver.terminate(fn, new_y, None, {}, stepped, NO_TAGS)
    # The solver may go uphill or restart, and an optax loop keeps no best iterate.
    best, _, stats = solver.postprocess(
        fn, new_y, aux, None, {}, stepped, NO_TAGS, result
    )
    skips = stats["stop"] == STOP.nonfinite
    first = skips & (state.skipped == 0)
    jax.lax.cond(first, lambda: jax.debug.callback(_warn_if, first), lambda: None)
    return select(
        skips,
        (jax.tree.map(jnp.zeros_like, y), state._replace(skipped=state.skipped + 1)),
        (jax.tree.map(jnp.subtract, best, y), state._replace(solver=stepped)),
    )


def _warn_if(first: Bool[Array, ""]) -> None:
    if first:  # Under `vmap` both branches of a `cond` run.
        warnings.warn(
            "`as_optax` skipped a batch, and left the parameters as they were. "
            f"{STOP[STOP.nonfinite]} `state.skipped` counts such batches.",
            RuntimeWarning,
            stacklevel=1,
        )
