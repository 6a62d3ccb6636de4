"""Block Lanczos with thick restarts."""

from types import ModuleType

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, PRNGKeyArray

from ..._checks import check_count
from ..._operators.products import own_block
from ..._trees import dtype_of
from ..._workarounds import dot
from .base import AbstractEigensolver, Pairs, Tolerance
from .krylov import Task, Vectors, advance
from .orthogonal_iteration import OrthogonalIteration
from .restart import Policy, State

# For fewer pairs, a block product saves less than it takes to compile.
_MANY_PAIRS = 32


class Lanczos(AbstractEigensolver):
    """The top k eigenpairs by block Lanczos, reorthogonalised and thick-restarted.

    It succeeds when ‖Av − λv‖ ≤ atol + rtol·‖A‖ for every pair. A spectrum that decays
    takes little more than k products. Where the wanted eigenvalues crowd the top, the
    iteration moves to a Chebyshev polynomial of A, which saves reorthogonalisation.
    A block sees no more copies of an eigenvalue than it has vectors, so whenever that
    many turn up, a fresh random block looks for more.

    If the operator multiplies many vectors far faster together, as a network's does, a
    few sweeps of `OrthogonalIteration` come first, unless a size or cap is set.

    The memory is about 5k vectors, or 2k + 35 blocks if that is more, however many
    restarts there are.

    **Arguments:**

    - `rtol`, `atol`: the tolerances. The default `rtol` is eps^(2/3): 4e-11 in float64
        and 2e-5 in float32.
    - `max_steps`: the cap on block steps, which is raised to what k pairs need. The
        default is 1,000 plus ten times the operator's size.
    - `block_size`: the default is 3 up to k = 32, and 4 beyond.
    - `basis_size`: the vectors held at once. The default is 2k, or k + 16 blocks if
        that is more.
    - `vectorise`: whether to multiply a block under `vmap`. That suits a dense matrix
        or an accelerator; on a CPU most matrix-free operators are faster without.
    """

    rtol: float | None = None
    atol: float = 0.0
    max_steps: int | None = None
    block_size: int | None = None
    basis_size: int | None = None
    vectorise: bool = False

    def __check_init__(self) -> None:
        for name in ("block_size", "basis_size"):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), name)

    def _block_size(self, k: int) -> int:
        return int(self.block_size or (3 if k <= 32 else 4))

    def _basis_size(self, k: int) -> int:
        block = self._block_size(k)
        size = int(self.basis_size or max(2 * k, k + 16 * block))
        if size < k + 4 * block:
            raise ValueError(
                f"`basis_size` is {size}, which leaves no room to restart. Pass at "
                f"least {k + 4 * block}, which is k and four blocks."
            )
        return size + block  # The block that comes next is held too.

    def _iterate(
        self,
        operator: lx.AbstractLinearOperator,
        k: int,
        key: PRNGKeyArray,
        start: Float[Array, "k n"] | None,
    ) -> Pairs:
        inputs = jax.tree.leaves((operator, key, start, self, jax.device_put(0)))
        traced = any(isinstance(leaf, Tracer) for leaf in inputs)
        sweeps = None if start is not None else self._sweeps(operator, k)
        if sweeps is None:
            return self._restarted(operator, k, key, start, traced)
        swept = sweeps._iterate(operator, k, key, None)

        def onward() -> Pairs:
            pairs = self._restarted(operator, k, key, swept.rows, traced)
            return pairs._replace(products=pairs.products + swept.products)

        if traced:
            return jax.lax.cond(swept.finished, lambda: swept, onward)
        return swept if swept.finished else onward()

    def _sweeps(
        self, operator: lx.AbstractLinearOperator, k: int
    ) -> OrthogonalIteration | None:
        """The sweeps that take as long as k single products, if those are a few."""
        extra = max(k // 8, 16)
        chosen = self.max_steps or self.block_size or self.basis_size
        if chosen or k < _MANY_PAIRS or not (block := own_block(operator, k + extra)):
            return None
        count = int(block.gain * k / (k + extra))
        return (
            OrthogonalIteration(self.rtol, self.atol, count, extra)
            if count > 2
            else None
        )

    def _restarted(
        self,
        operator: lx.AbstractLinearOperator,
        k: int,
        key: PRNGKeyArray,
        start: Float[Array, "k n"] | None,
        traced: bool,
    ) -> Pairs:
        n, b = operator.in_size(), self._block_size(k)
        task = Task(operator, key, start, b, self.vectorise)
        max_steps = min(self.max_steps or 1000 + 10 * n, 2**30)
        sizes = k, n, b, self._basis_size(k) - b, max_steps
        # The decisions take several times longer to compile than the work on vectors.
        # Outside a trace they need not be compiled at all.
        return (_run_traced if traced else _run)(
            jnp if traced else np, task, sizes, self._tolerance(operator)
        )


def _run(xp: ModuleType, task: Task, sizes: tuple, tolerance: Tolerance) -> Pairs:
    policy = Policy(xp, *sizes, tolerance=tolerance, warm=task.start is not None)
    dtype, rows = dtype_of(task.operator.in_structure()), policy.m + policy.b

    def one_round(carry: tuple[State, Vectors]) -> tuple[State, Vectors]:
        state, vectors = carry
        vectors, projection = advance((task, state.order), vectors)
        return policy.decide(state, xp.asarray(projection)), vectors

    carry = policy.first(dtype), _blank(rows, policy.n, dtype)
    if xp is np:
        with np.errstate(all="ignore"):  # Both sides of each `where` are computed.
            while not carry[0].stop:
                carry = one_round(carry)
    else:
        carry = jax.lax.while_loop(lambda carry: ~carry[0].stop, one_round, carry)
    pairs = carry[0].pairs
    return pairs._replace(rows=dot(pairs.rows, carry[1].basis))


_run_traced = eqx.filter_jit(_run)


@eqx.filter_jit
def _blank(rows: int, n: int, dtype: np.dtype) -> Vectors:
    return Vectors(jnp.zeros((rows, n), dtype), jnp.zeros(n + rows, dtype))
