"""What 1,024 sketch rows cost, in products: `python -m benchmarks.sketch`."""

import functools
import statistics
import timeit

import equinox as eqx
import jax

import curvax as cx
from examples import kovasznay
from examples.networks import forward_laplacian, nested_laplacian


def seconds(fn, *args, **kwargs):
    """The median time of a call, once compiled."""
    call = functools.partial(fn, *args, **kwargs)
    times = timeit.repeat(lambda: jax.block_until_ready(call()), number=1, repeat=8)
    return statistics.median(times[1:])


def main():
    jax.config.update("jax_enable_x64", True)
    key = jax.random.key(0)
    multiply = eqx.filter_jit(lambda operator, v: operator.mv(v))
    print("| width | Laplacian | product, ms | sketch, ms | sketch, in products |")
    print("| --- " * 5 + "|")
    for width in 50, 100:
        for name, derivatives in (
            ("forward", forward_laplacian),
            ("nested", nested_laplacian),
        ):
            residuals, params, args, _ = kovasznay.problem(key, width, derivatives)
            operator = cx.GaussNewtonLinearOperator(residuals, params, args)
            product = seconds(multiply, operator, params)
            sketch = seconds(cx.row_sketch, operator.jacobian, 1024, key=key)
            print(
                f"| {width} | {name} | {1e3 * product:.0f} | {1e3 * sketch:.0f} "
                f"| {sketch / product:.1f} |"
            )


if __name__ == "__main__":
    main()
