"""What the eigensolvers share: checks, pytrees, tolerances and the result."""

import abc
import math
from typing import ClassVar, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from ..._checks import (
    check_count,
    check_fits,
    check_shapes,
    check_tolerances,
    real_arrays,
)
from ..._operators.products import as_columns, with_last_axis
from ..._trees import detached, dtype_of, norm, precision, ravel
from ..._workarounds import dot
from ..symmetry import allowed_asymmetry
from .dense import Spectrum
from .derivative import with_derivatives
from .ends import Pairs, by_magnitude, smallest

# The memory of an m × m eigensolve, in units of m².
EIGH_COPIES = 4


class EigenSolution(eqx.Module):
    """k eigenpairs of an operator.

    **Attributes:**

    - `eigenvalues`: the most extreme first, so by default descending.
    - `eigenvectors`: orthonormal; the operator's pytree with a last axis of length k.
    - `residual_norms`: ‖Av − λv‖ for each pair.
    - `num_products`: how many vectors the operator was applied to.
    - `result`: a `lineax.RESULTS`. It is `successful`, `max_steps_reached`,
        `stagnation` (the tolerance is below the error of a product), `breakdown` (the
        operator is not symmetric) or `nonfinite_input`.
    """

    eigenvalues: Float[Array, " k"]
    eigenvectors: PyTree[Float[Array, "... k"]]
    residual_norms: Float[Array, " k"]
    num_products: Int[Array, ""]
    result: lx.RESULTS


class Tolerance(NamedTuple):
    rtol: float
    atol: float
    eps: float

    def __call__(self, scale: Float[Array, ""], floor: int = 0) -> Float[Array, ""]:
        """The residual allowed in an operator of norm `scale`: `floor`·eps at least."""
        xp = scale[None].__array_namespace__()
        rtol, atol = (xp.asarray(x, scale.dtype) for x in (self.rtol, self.atol))
        return xp.maximum(atol + rtol * scale, floor * self.eps * scale)

    def broken(self, pairs: Pairs) -> Bool[Array, ""]:
        """Whether the products were not finite, or too unsymmetric for rounding."""
        sound = pairs.asymmetry <= allowed_asymmetry(pairs.scale, self.eps)
        return ~(sound & (pairs.scale < math.inf))


def checked_symmetric(operator: lx.AbstractLinearOperator) -> lx.AbstractLinearOperator:
    """`operator`, linearised, once it is known to be real, square and symmetric."""
    if not isinstance(operator, lx.AbstractLinearOperator):
        raise TypeError(
            f"`operator` is a {type(operator).__name__}, not a lineax operator. For a "
            "matrix, pass `lineax.MatrixLinearOperator(matrix, lineax.symmetric_tag)`."
        )
    if operator.in_size() != operator.out_size():
        raise ValueError(
            f"The operator is {operator.out_size()} × {operator.in_size()}, not "
            "square. For singular values, use `truncated_svd`."
        )
    structure = operator.in_structure()
    for leaf in jax.tree.leaves(structure):
        if leaf.dtype not in (jnp.float32, jnp.float64):
            raise TypeError(
                f"The operator works on {leaf.dtype}, and complex, integer and "
                "half-precision numbers are not supported. Use float32 or float64."
            )
    if not lx.is_symmetric(operator):
        raise ValueError(
            "The operator is not tagged symmetric. If it is symmetric, wrap it in "
            "`lineax.TaggedLinearOperator(operator, lineax.symmetric_tag)`."
        )
    return lx.linearise(operator)


def nothing_hidden(
    values: Float[Array, " m"], residual_norms: Float[Array, " m"], k: int, n: int
) -> Bool[Array, ""]:
    """Whether Ritz pair k + 1 rules out a larger eigenvalue that has been missed.

    The pair's vector has a component of at most residual/gap along any eigenvector
    above value k. It grew from a random vector, whose component was about 1/√n, and
    the iteration only raises that.
    """
    return residual_norms[k] <= 1e-3 / n**0.5 * (values[k - 1] - values[k])


class AbstractEigensolver(eqx.Module):
    """Finds the top k eigenpairs. Subclasses give `_basis_size` and `_iterate`."""

    rtol: eqx.AbstractVar[float | None]
    atol: eqx.AbstractVar[float]
    max_steps: eqx.AbstractVar[int | None]
    # The memory of an iteration, in units of its basis.
    _copies: ClassVar[int] = 3

    def __check_init__(self) -> None:
        check_tolerances(rtol=0 if self.rtol is None else self.rtol, atol=self.atol)
        if self.max_steps is not None:
            check_count(self.max_steps, "max_steps")

    @abc.abstractmethod
    def _basis_size(self, k: int) -> int:
        """How many vectors the iteration needs room for."""

    @abc.abstractmethod
    def _iterate(
        self,
        operator: lx.AbstractLinearOperator,
        k: int,
        key: PRNGKeyArray,
        start: Float[Array, "k n"] | None,
    ) -> Pairs:
        """Run on an operator that is larger than the basis."""

    def _tolerance(self, operator: lx.AbstractLinearOperator) -> Tolerance:
        eps = precision(operator.in_structure())
        rtol = eps ** (2 / 3) if self.rtol is None else self.rtol
        return Tolerance(rtol, self.atol, eps)

    def __call__(
        self,
        operator: lx.AbstractLinearOperator,
        k: int,
        *,
        key: PRNGKeyArray,
        start: PyTree[ArrayLike] | None = None,
        which: Literal["largest", "smallest", "magnitude"] = "largest",
    ) -> EigenSolution:
        """The k most extreme eigenvalues of `operator`, with their vectors.

        **Arguments:**

        - `operator`: a real lineax operator that is tagged symmetric.
        - `k`: a Python integer from 1 to the operator's size.
        - `key`: draws the random vectors.
        - `start`: a guess at the k eigenvectors, such as an earlier solution's.
        - `which`: `"largest"`, descending; `"smallest"`, ascending; or `"magnitude"`,
            by descending size, which searches both ends and so costs twice as much.
        """
        if which not in ("largest", "smallest", "magnitude"):
            raise ValueError(
                f'`which` is {which!r}. Pass "largest", "smallest" or "magnitude".'
            )
        operator = checked_symmetric(operator)
        structure, n = operator.in_structure(), operator.in_size()
        check_count(k, "k")
        k = int(k)
        if k > n:
            raise ValueError(
                f"`k` is {k}, but the operator has only {n} eigenvalues. Pass k ≤ {n}."
            )
        m = min(self._basis_size(k), n)
        check_fits(
            f"Finding {k:,} eigenpairs with a basis of {m:,} vectors",
            m * (self._copies * n + EIGH_COPIES * m),
            dtype_of(structure),
            "Ask for fewer eigenpairs, or use float32.",
            data=operator,
        )
        if start is not None:
            start = real_arrays(start, "start")
            check_shapes(start, with_last_axis(structure, k), "`start`")
        fixed, start = detached((operator, start))
        if start is not None:
            start = _unit_rows(start, dtype_of(structure))

        def search(operator: lx.AbstractLinearOperator, k: int) -> Pairs:
            if self._basis_size(k) >= n:
                return _dense(operator, k)
            return self._iterate(operator, k, key, None if start is None else start[:k])

        if which == "magnitude" and lx.is_positive_semidefinite(operator):
            which = "largest"
        if which == "largest":
            pairs = search(fixed, k)
        else:
            pairs = (smallest if which == "smallest" else by_magnitude)(
                search, fixed, k
            )
        return _solution(operator, pairs, self._tolerance(operator), which)


@eqx.filter_jit
def _unit_rows(columns: PyTree[Array], dtype: jnp.dtype) -> Float[Array, "k n"]:
    rows = jax.vmap(ravel, in_axes=-1)(columns).astype(dtype)
    rows = rows / jax.vmap(norm)(rows)[:, None]
    return jnp.where(jnp.isfinite(rows), rows, 0)  # Zero or NaN is no guess at all.


@eqx.filter_jit
def _solution(
    operator: lx.AbstractLinearOperator, pairs: Pairs, tolerance: Tolerance, which: str
) -> EigenSolution:
    codes = lx.RESULTS
    small = jnp.max(pairs.residual_norms) <= tolerance(pairs.scale)
    result = codes.where(small, codes.successful, codes.stagnation)
    result = codes.where(pairs.finished, result, codes.max_steps_reached)
    result = codes.where(tolerance.broken(pairs), codes.breakdown, result)
    result = codes.where(jnp.isfinite(pairs.scale), result, codes.nonfinite_input)

    # Signs are fixed against an irregular vector, so that they do not follow the key.
    irregular = jnp.sin(1 + jnp.arange(operator.in_size(), dtype=pairs.rows.dtype) ** 2)
    flipped = dot(pairs.rows, irregular) < 0
    rows = jnp.where(flipped[:, None], -pairs.rows, pairs.rows)
    # Eigenvalues closer than this cannot be told apart.
    blur = pairs.residual_norms + 8 * tolerance.eps * pairs.scale
    values, rows = with_derivatives(operator, pairs.values, rows, blur, which=which)
    vectors = as_columns(operator.in_structure(), rows)
    return EigenSolution(values, vectors, pairs.residual_norms, pairs.products, result)


@eqx.filter_jit
def _dense(operator: lx.AbstractLinearOperator, k: int) -> Pairs:
    """The answer for an operator that is no larger than the basis would be."""
    matrix, values, rows, asymmetry, _ = Spectrum.of(operator)
    residuals = dot(rows[:k], matrix) - values[:k, None] * rows[:k]
    return Pairs(
        values[:k],
        rows[:k],
        jax.vmap(norm)(residuals),
        jnp.int32(len(matrix)),
        jnp.max(jnp.abs(values)),
        asymmetry,
        jnp.array(True),
    )
