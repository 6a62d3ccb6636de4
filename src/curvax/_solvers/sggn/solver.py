"""The optimistix solver: checks, acceptance and the stopping rule."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._bounds import bounds_in
from ..._trees import detached, dtype_of
from ..adjoint import as_minimum
from .clusters import has_unresolved_detail
from .frame import Frame
from .iteration import AbstractShallowIteration
from .network import ShallowReLU, with_dtype
from .probe import check_residual_function
from .residuals import residuals, shallow_residuals
from .samples import Samples, check_pair
from .slides import BlockGaussSeidel
from .swaps import NeuronSwaps

# What `optimistix.root_find` takes for a root when `atol` is zero, as with `HFNGD`.
_ROOT_ATOL = 1e-5


class SgGNState(eqx.Module):
    """Losses are held in the units of the frame, where they cannot overflow."""

    frame: Frame
    samples: Samples
    scaled_loss: Float[Array, ""]
    # The loss when it last made progress, and the iterations since.
    mark: Float[Array, ""]
    stalled: Int[Array, ""]
    # Whether any proposal since then was finite.
    searched: Bool[Array, ""]
    done: Bool[Array, ""]
    result: optx.RESULTS
    inner: PyTree

    @property
    def loss(self) -> Float[Array, ""]:
        """The sum of the squared residuals of the network that `step` returned."""
        return self.scaled_loss * self.frame.residual_unit**2


class SgGN(optx.AbstractLeastSquaresSolver):
    """Structure-guided Gauss-Newton, for shallow ReLU networks.

    ```python
    optimistix.least_squares(curvax.shallow_residuals, curvax.SgGN(), network, samples)
    ```

    The solve succeeds when the fit is exact to rounding, when the norm of the residuals
    is at most `atol`, or when `patience` iterations in a row have together lowered the
    loss by less than the fraction `rtol`. The last means that the search has stopped
    finding better networks, not that none exists. If the search was unable to look, it
    is a failure: `nonfinite` when no proposal was finite, and `stagnation` when loss is
    left within a cluster of points too narrow to resolve, or the loss has doubled.

    **Arguments:**

    - `rtol`, `atol`, `patience`: the stopping rule above. `optimistix.root_find` also
        demands that the norm of the residuals is below `atol`, or 1e-5 if that is 0.
    - `iteration`: `NeuronSwaps()`, under which the loss never rises, or
        `BlockGaussSeidel()`, which `SgGN.slides()` selects.
    """

    rtol: float
    goal: float  # The `atol` that was passed.
    patience: int
    iteration: AbstractShallowIteration

    def __init__(
        self,
        rtol: float = 1e-2,
        atol: float = 0.0,
        *,
        patience: int = 30,
        iteration: AbstractShallowIteration = NeuronSwaps(),  # noqa: B008
    ):
        if not (0 <= rtol < 1 and atol >= 0 and patience >= 1):
            raise ValueError(
                f"`rtol` is {rtol}, `atol` {atol} and `patience` {patience}. Pass "
                "0 ≤ rtol < 1, atol ≥ 0 and patience ≥ 1."
            )
        if not isinstance(iteration, AbstractShallowIteration):
            raise TypeError(
                f"`iteration` is {iteration!r}. Pass `curvax.NeuronSwaps()` or "
                "`curvax.BlockGaussSeidel()`."
            )
        self.rtol, self.goal = rtol, float(atol)
        self.patience, self.iteration = patience, iteration

    @classmethod
    def slides(
        cls, rtol: float = 1e-6, atol: float = 0.0, *, patience: int = 5
    ) -> Self:
        """The iteration of Cai, Ding, Liu, Liu and Xia, as their slides give it."""
        return cls(rtol, atol, patience=patience, iteration=BlockGaussSeidel())

    @property
    def atol(self) -> float:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.goal or _ROOT_ATOL

    @property
    def norm(self) -> Callable[[PyTree], Array]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return optx.two_norm

    def init(
        self,
        fn: Callable,
        y: ShallowReLU,
        args: Samples,
        options: dict[str, Any],
        f_struct: PyTree,
        aux_struct: PyTree,
        tags: frozenset[object],
    ) -> SgGNState:
        check_pair(y, args)
        if bounds_in(options):
            raise ValueError("`SgGN` keeps to no bounds. Use `HFNGD` for them.")
        y, args = detached((y, args))
        dtype = dtype_of((y, args))
        samples = with_dtype(args, dtype)
        if samples.points.shape[1] == 1:
            samples = _ascending(samples)
        frame = Frame.around(samples)
        unknown = jnp.asarray(np.inf, dtype)
        return SgGNState(
            frame=frame,
            samples=samples,
            scaled_loss=unknown,
            mark=unknown,
            stalled=jnp.int32(0),
            searched=jnp.array(False),
            done=check_residual_function(jnp.array(False), fn, y, args),
            result=jax.tree.map(jnp.asarray, optx.RESULTS.successful),
            inner=self.iteration.init(with_dtype(y, dtype), samples, frame),
        )

    def step(
        self,
        fn: Callable,
        y: ShallowReLU,
        args: Samples,
        options: dict[str, Any],
        state: SgGNState,
        tags: frozenset[object],
    ) -> tuple[ShallowReLU, SgGNState, Any]:
        # No derivative passes through the search. Its result has that of a minimum.
        aux, (y, state) = fn(y, args)[1], detached((y, state))
        samples, frame, unit = state.samples, state.frame, state.frame.residual_unit
        old = residuals(y, samples, ascending=True) / unit
        proposal, inner = self.iteration.propose(
            with_dtype(y, unit.dtype), samples, old, state.stalled, state.inner
        )
        proposal = jax.tree.map(lambda new, x: new.astype(x.dtype), proposal, y)
        new = residuals(proposal, samples, ascending=True) / unit
        before, after = jnp.sum(old**2), jnp.sum(new**2)

        eps = float(jnp.finfo(dtype_of(y)).eps)
        rounding = 2 * eps * (1 + jnp.abs(frame.mean) / frame.deviation)
        at_goal = jnp.sqrt(before) <= self.goal / unit
        exact = at_goal | (jnp.sqrt(before) <= rounding)
        # Near the rounding of terms that cancel, small gains are luck.
        negligible = before <= eps**1.5
        patience = jnp.where(negligible, min(self.patience, 2), self.patience)
        factor = jnp.where(before <= eps, min(0.5, 1 - self.rtol), 1 - self.rtol)
        done = exact | (state.stalled >= patience)
        # The last step returns its input, which is all that `BestSoFar` gets to see.
        bar = before * (1 - 8 * eps) if self.iteration.monotone else jnp.inf
        accept = ~done & (after < bar)
        loss = jnp.where(accept, after, before)
        progress = loss < factor * state.mark

        codes = optx.RESULTS
        risen = before > jnp.maximum(2 * state.mark, eps)
        stall = codes.promote(lx.RESULTS.stagnation)
        result = codes.where(risen, stall, codes.successful)
        result = codes.where(state.searched, result, codes.nonfinite)
        result = codes.where(done & ~exact & ~negligible, result, codes.successful)
        blind = has_unresolved_detail(samples, old, frame, done & ~at_goal)
        result = codes.where(blind, stall, result)
        result = codes.where(jnp.isfinite(loss), result, codes.nonfinite)
        state = SgGNState(
            frame=frame,
            samples=samples,
            scaled_loss=loss,
            mark=jnp.where(progress, loss, state.mark),
            stalled=jnp.where(progress, 0, state.stalled + 1),
            searched=jnp.isfinite(after) | (state.searched & ~progress),
            done=done | ~jnp.isfinite(loss),
            result=result,
            inner=inner,
        )
        new_y = jax.tree.map(lambda a, b: jnp.where(accept, a, b), proposal, y)
        return as_minimum(new_y, _paired, args), state, aux

    def terminate(
        self,
        fn: Callable,
        y: ShallowReLU,
        args: Samples,
        options: dict[str, Any],
        state: SgGNState,
        tags: frozenset[object],
    ) -> tuple[Bool[Array, ""], optx.RESULTS]:
        return state.done, state.result

    def postprocess(
        self,
        fn: Callable,
        y: ShallowReLU,
        aux: Any,
        args: Samples,
        options: dict[str, Any],
        state: SgGNState,
        tags: frozenset[object],
        result: optx.RESULTS,
    ) -> tuple[ShallowReLU, Any, dict[str, Any]]:
        return y, aux, {"loss": state.loss}


def _paired(network: ShallowReLU, samples: Samples) -> tuple[Array, None]:
    return shallow_residuals(network, samples), None


def _ascending(samples: Samples) -> Samples:
    leaves, treedef = jax.tree.flatten(samples)
    points, *others = jax.lax.sort([x.ravel() for x in leaves], num_keys=1)
    return treedef.unflatten([points[:, None], *others])
