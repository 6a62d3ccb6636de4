from decimal import Decimal, localcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import least_squares

import curvax as cx

# SciPy's name, and ρ and ρ′ for decimals, which neither cancel nor overflow.
LOSSES = {
    cx.HuberLoss: (
        "huber",
        lambda z: z if z <= 1 else 2 * z.sqrt() - 1,
        lambda z: 1 if z <= 1 else 1 / z.sqrt(),
    ),
    cx.SoftL1Loss: (
        "soft_l1",
        lambda z: 2 * ((1 + z).sqrt() - 1),
        lambda z: 1 / (1 + z).sqrt(),
    ),
    cx.CauchyLoss: ("cauchy", lambda z: (1 + z).ln(), lambda z: 1 / (1 + z)),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_the_loss_of_a_pytree_is_scipys(kind):
    r = np.random.default_rng(0).standard_cauchy(12)
    name = LOSSES[kind][0]
    fit = least_squares(lambda y: r + 0 * y, 0.0, loss=name, f_scale=0.7, max_nfev=1)
    tree = {"a": r[:6].reshape(2, 3), "b": r[6:]}
    assert jax.jit(lambda s: kind(s)(tree))(0.7) == pytest.approx(fit.cost, rel=1e-13)


@pytest.mark.parametrize("dtype, largest", [(np.float64, 1e150), (np.float32, 1e18)])
@pytest.mark.parametrize("kind", LOSSES)
def test_derivatives_are_accurate_from_zero_to_huge(kind, dtype, largest):
    _, rho, slope = LOSSES[kind]
    r = np.array([0, 1e-15, -1e-5, 0.3, -2, 2.5, 1e5, -largest], dtype)
    with localcontext(prec=80):
        z = [(Decimal(float(x)) / 2) ** 2 for x in r]
        values = [float(2 * rho(x)) for x in z]
        slopes = [float(slope(x)) * float(y) for x, y in zip(z, r, strict=True)]
    loss = kind(2)
    both = jax.vmap(lambda x: (*jax.value_and_grad(loss)(x), jax.hessian(loss)(x)))
    value, first, second = jax.jit(both)(r)
    assert value.dtype == dtype
    np.testing.assert_allclose(value, values, rtol=8 * np.finfo(dtype).eps)
    np.testing.assert_allclose(first, slopes, rtol=8 * np.finfo(dtype).eps)
    assert second[0] == 1 and np.all(np.abs(second) <= 1 + 1e-6)


def test_a_loss_of_ones_own_defines_only_rho():
    class Arctan(cx.AbstractRobustLoss):
        def rho(self, z):
            return jnp.arctan(z)

    assert Arctan(2.0)([2, 0]) == pytest.approx(np.pi / 2)


@pytest.mark.parametrize("scale", [0, -1.0, np.nan, np.inf, np.ones(2), "1", None, 1j])
def test_a_bad_scale_is_refused(scale):
    with pytest.raises(ValueError, match="`scale` is"):
        cx.HuberLoss(scale)
