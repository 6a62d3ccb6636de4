"""What a sketch and its Gram matrix cost: `python -m benchmarks.sketch`."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp

import curvax as cx
from curvax._operators.kernel import _BLOCK, Rows
from examples import kovasznay
from examples.networks import forward_laplacian, nested_laplacian

from .measuring import seconds_of
from .tables import Table

RANK, SIDE = 1024, 2048
CASES = (
    (50, "forward", forward_laplacian),
    (50, "nested", nested_laplacian),
    (100, "forward", forward_laplacian),
)


def seconds(fn, *args):
    return seconds_of(functools.partial(eqx.filter_jit(fn), *args), 7)[1]


def sketch(jacobian, key):
    return cx.row_sketch(jacobian, RANK, key=key).factor


def gram(rows, scale):
    return Rows(rows, scale).gram()


def with_gram(jacobian, key, scale):
    return gram(sketch(jacobian, key), scale)


def main():
    jax.config.update("jax_enable_x64", True)
    key = jax.random.key(0)
    square = jax.random.normal(key, (SIDE, SIDE))
    header = "width", "Laplacian", "product, ms", "sketch, ms", "YYᵀ, ms", "both, ms"
    rates = "matmul, GFLOP/s", "share: YYᵀ", "share: both"
    table = Table("sketch", *header, *rates)
    for width, name, derivatives in CASES:
        residuals, params, args, _ = kovasznay.problem(key, width, derivatives)
        operator = cx.GaussNewtonLinearOperator(residuals, params, args)
        scale = jnp.ones(operator.in_size())
        times = (
            seconds(lambda operator, v: operator.mv(v), operator, params),
            seconds(sketch, operator.jacobian, key),
            seconds(gram, sketch(operator.jacobian, key), scale),
            seconds(with_gram, operator.jacobian, key, scale),
        )
        rate = 2 * SIDE**3 / seconds(jnp.matmul, square, square)
        # Only the blocks of one triangle count, and none of the sketch's own work.
        ideal = RANK * (RANK + _BLOCK) * len(scale) / rate
        shares = f"{rate / 1e9:.0f}", *(f"{ideal / x:.0%}" for x in times[2:])
        table.add(width, name, *(f"{1e3 * x:.0f}" for x in times), *shares)


if __name__ == "__main__":
    main()
