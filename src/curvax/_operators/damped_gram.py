"""The eigenpairs, the log-determinant and the square root of YᵀY + μI, for k rows Y."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._workarounds import dot, qr, singular_rows, solve_upper
from .functions import small_function

Scalar = Float[Array, ""]
Rows = Float[Array, "k n"]


class Eigenpairs(NamedTuple):
    """A matrix with `values` along orthonormal or zero `rows`, and `rest` else."""

    values: Float[Array, " k"]
    rows: Float[Array, "k n"]
    rest: Float[Array, ""]

    def power(self, power: float, v: Float[Array, "*k n"]) -> Float[Array, "*k n"]:
        """That power of the matrix, times a vector or each of some rows."""
        excess = jnp.expand_dims(
            self.values**power - self.rest**power, range(v.ndim - 1)
        )
        return self.rest**power * v + dot(excess * dot(v, self.rows.T), self.rows)

    def logdet(self) -> Float[Array, ""]:
        used = jnp.any(self.rows != 0, axis=1)
        excess = jnp.sum(jnp.log(self.values / self.rest), where=used)
        return self.rows.shape[1] * jnp.log(self.rest) + excess


@jax.jit
def eigenpairs(factor: Rows, damping: Scalar) -> Eigenpairs:
    singular, rows = singular_rows(factor)
    return Eigenpairs(singular**2 + damping, rows, damping)


@jax.jit
def logdet(factor: Rows, damping: Scalar) -> Scalar:
    """The determinant is μⁿ·det(YYᵀ/μ + I), or μⁿ·det(R)² for [Yᵀ/√μ; I] = QR."""
    k, n = factor.shape
    tall = (factor.T if k < n else factor) / jnp.sqrt(damping)
    stacked = jnp.vstack([tall, jnp.eye(min(k, n), dtype=tall.dtype)])
    return n * jnp.log(damping) + 2 * _log_volume(stacked)


@jax.custom_jvp
def _log_volume(tall: Float[Array, "m k"]) -> Float[Array, ""]:
    """log |det R| for A = QR. Its derivative is tr(A⁺·dA)."""
    return jnp.sum(jnp.log(jnp.abs(jnp.diagonal(qr(tall)[1]))))


@_log_volume.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    q, r = qr(primals[0])
    return _log_volume(*primals), jnp.sum(solve_upper(r, q.T).T * tangents[0])


def _root_weight(damping: Array, values: Array) -> Array:
    return (jnp.sqrt(jnp.maximum(values, 0) + damping) + jnp.sqrt(damping)) ** -0.5


@jax.jit
def root_factor(factor: Rows, damping: Scalar) -> Rows:
    """Z = (√(YYᵀ + μI) + √μ·I)^(−½)·Y, so that the root is ZᵀZ + √μ·I."""
    weight = eqx.Partial(_root_weight, damping)
    return dot(small_function(dot(factor, factor.T), weight), factor)
