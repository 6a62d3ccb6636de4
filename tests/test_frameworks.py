"""The examples for jinns and DeepXDE, which need `pip install ".[frameworks]"`."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import curvax as cx


@pytest.fixture(autouse=True)
def _as_a_user_runs_them():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def jinns():
    # jinns silences this warning of equinox's on import, which pytest undoes.
    warnings.filterwarnings("ignore", r"Using `field\(init=False\)`")
    return pytest.importorskip("jinns")


@pytest.fixture
def dde(monkeypatch):
    monkeypatch.setenv("DDE_BACKEND", "jax")
    return pytest.importorskip("deepxde")


def test_the_residuals_add_up_to_the_weighted_loss_of_jinns(jinns):
    from examples.jinns_burgers import get_residual_fn, problem

    posed = problem(jax.random.key(0), hidden=(4,), points=50, batches=2)
    params, (_, batch) = posed["init_params"], posed["data"].get_batch()
    loss = jinns.loss.LossPDENonStatio(
        u=posed["loss"].u,
        dynamic_loss=tuple(jinns.loss.BurgersEquation(Tmax=x) for x in (1, 9)),
        boundary_condition=jinns.loss.Dirichlet(),
        initial_condition_fun=jnp.sin,
        norm_samples=jinns.loss.NormalizationSamples(
            samples=jnp.linspace(-1, 1, 7)[:, None],
            weights=2.0,
            min_pts=(-1,),
            max_pts=(1,),
            time_slices=3,
        ),
        loss_weights=jinns.loss.LossWeightsPDENonStatio(
            dyn_loss=(2.0, 3.0), boundary_loss=5.0, initial_condition=7.0, norm_loss=0.5
        ),
        params=params,
    )

    @eqx.filter_jit
    def both(params):
        residuals = jax.tree.leaves(get_residual_fn(loss, batch)(params))
        return sum(jnp.sum(r**2) for r in residuals), loss(params, batch)[0]

    assert_allclose(*both(params), rtol=1e-12)


@pytest.mark.usefixtures("optimised")
def test_jinns_solves_burgers_equation(jinns):
    from examples.jinns_burgers import error, problem, with_curvax

    posed = problem(jax.random.key(0), points=4000)
    trained, *_ = jinns.solve(n_iter=100, **posed, **with_curvax(cx.HFNGD()))
    assert error(posed["loss"].u, trained) < 1e-3
    assert trained.eq_params.nu == posed["init_params"].eq_params.nu


def test_deepxde_solves_a_poisson_equation(dde):
    from examples.deepxde_poisson import main

    assert main() < 1e-7


def test_deepxde_minimises_its_own_weighted_loss(dde):
    from examples.deepxde_poisson import compile_with_curvax

    dde.config.set_default_float("float64")
    interval = dde.geometry.Interval(-1, 1)
    ends = dde.icbc.DirichletBC(interval, lambda x: 0, lambda _, on_edge: on_edge)
    data = dde.data.PDE(interval, lambda x, u: u[0] - 1, ends, 20, 2)
    model = dde.Model(data, dde.nn.FNN([1, 1], "tanh", "Glorot normal"))
    compile_with_curvax(model, cx.HFNGD(), loss_weights=[1, 3])
    model.train(3)
    # A line is asked to be 1 inside and 0 at the ends.
    inside, edges = (np.c_[x, np.ones_like(x)] for x in (data.train_x_all, [-1, 1]))
    rows = np.r_[inside / len(inside) ** 0.5, edges * 1.5**0.5]
    wanted = np.r_[np.full(len(inside), len(inside) ** -0.5), 0, 0]
    expected = edges @ np.linalg.lstsq(rows, wanted)[0]
    assert_allclose(model.predict(edges[:, :1]).ravel(), expected, rtol=1e-9)
