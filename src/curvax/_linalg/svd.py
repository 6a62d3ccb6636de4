"""The top singular triplets of any operator."""

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._checks import check_count, check_real_operator
from .._operators.base import AbstractSymmetricOperator
from .._operators.jacobian import transposed_mv
from .._operators.products import as_columns
from .._trees import Structure, ravel
from .._workarounds import qr
from .eigen.base import AbstractEigensolver, EigenSolution
from .eigen.lanczos import Lanczos


class SingularSolution(eqx.Module):
    """The top k singular triplets, with Av = σu and Aᵀu = σv.

    **Attributes:**

    - `singular_values`: descending.
    - `left_vectors`, `right_vectors`: orthonormal; the operator's output and input
        pytrees, with a last axis of length k.
    - `residual_norms`: the root mean square of ‖Av − σu‖ and ‖Aᵀu − σv‖.
    - `num_products`: the products with A. There were as many with Aᵀ.
    - `result`: as in `EigenSolution`.
    """

    singular_values: Float[Array, " k"]
    left_vectors: PyTree[Float[Array, "... k"]]
    right_vectors: PyTree[Float[Array, "... k"]]
    residual_norms: Float[Array, " k"]
    num_products: Int[Array, ""]
    result: lx.RESULTS


class _JordanWielandt(AbstractSymmetricOperator):
    """[0 A; Aᵀ 0], whose eigenpairs are ±σ with (u, ±v)/√2."""

    operator: lx.AbstractLinearOperator

    def _mv(self, vector: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        return self.operator.mv(vector[1]), transposed_mv(self.operator, vector[0])

    def in_structure(self) -> Structure:
        return self.operator.out_structure(), self.operator.in_structure()

    def _is_positive_semidefinite(self) -> bool:
        return False


def truncated_svd(
    operator: lx.AbstractLinearOperator,
    k: int,
    *,
    key: PRNGKeyArray,
    eigensolver: AbstractEigensolver | None = None,
) -> SingularSolution:
    """The k largest singular values of a real operator, with their vectors.

    `eigensolver`, by default `Lanczos()`, works on [0 A; Aᵀ 0] and sets the tolerance.
    So nothing is squared, and every value is right to its rtol·‖A‖.
    """
    check_real_operator(operator, "operator")
    check_count(k, "k")
    if k > (most := min(operator.in_size(), operator.out_size())):
        raise ValueError(
            f"`k` is {k}, but the operator has only {most} singular values. Pass k ≤ "
            f"{most}."
        )
    joined = _JordanWielandt(lx.linearise(operator))
    return _triplets((eigensolver or Lanczos())(joined, k, key=key))


@eqx.filter_jit
def _triplets(pairs: EigenSolution) -> SingularSolution:
    def orthonormal(half: PyTree[Array]) -> PyTree[Array]:
        """At σ = 0 the halves are of any length, but still in the null spaces."""
        columns = 2**0.5 * jax.vmap(ravel, -1, -1)(half)
        fixed = jax.lax.stop_gradient(columns)
        q, r = qr(fixed)
        q = jnp.where(jnp.diagonal(r)[None] < 0, -q, q)
        shapes = jax.eval_shape(lambda: jax.tree.map(lambda x: x[..., 0], half))
        return as_columns(shapes, (q + (columns - fixed)).T)

    left, right = map(orthonormal, pairs.eigenvectors)
    values = jnp.maximum(pairs.eigenvalues, 0)
    tally = pairs.residual_norms, pairs.num_products, pairs.result
    return SingularSolution(values, left, right, *tally)
