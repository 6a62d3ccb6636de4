"""`as_optax`, in the loops that optax's users write."""

import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import least_squares

import curvax as cx

OPTIMISER = cx.as_optax(cx.HFNGD())
START, TRUTH = {"a": 1.0, "b": np.ones(2)}, {"a": 3.0, "b": np.array([1.5, 0.5])}


def decay(params, t):
    return params["a"] * jnp.exp(-params["b"][0] * t) + params["b"][1]


def batch_of(seed, size=20, truth=TRUTH, noise=0.0):
    g = np.random.default_rng(seed)
    t = g.uniform(0, 4, size)
    return t, np.asarray(decay(truth, t)) + noise * g.normal(size=size)


def start():
    return jax.tree.map(lambda x: jnp.asarray(x, float), START)


def flat(params):
    return np.hstack(jax.tree.leaves(params))


@jax.jit
def step(params, state, batch):
    t, values = batch
    updates, state = OPTIMISER.update(
        None, state, params, residual_fn=lambda params: decay(params, t) - values
    )
    return optax.apply_updates(params, updates), state


def trained(batches, params=None, state=None):
    params = params or start()
    state = state or OPTIMISER.init(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return params, state


def test_new_batches_lead_to_the_truth_with_one_compilation():
    step.clear_cache()
    params, state = trained(map(batch_of, range(20)))
    assert_allclose(flat(params), flat(TRUTH), rtol=1e-12)
    assert state.skipped == 0 and step._cache_size() == 1


def test_one_batch_leads_to_its_minimum_and_stays_until_the_data_change():
    t, values = batch = batch_of(0, noise=0.1)

    def mismatch(y):
        return y[0] * np.exp(-y[1] * t) + y[2] - values

    peer = least_squares(mismatch, flat(START), ftol=None, xtol=1e-15, gtol=None)
    params, state = trained([batch] * 30)
    for _ in range(300):  # Past every restart that a solve would make.
        params, state = step(params, state, batch)
        assert_allclose(flat(params), peer.x, rtol=1e-6)
    assert_allclose(state.stats["loss"], peer.cost)

    other = {"a": 2.0, "b": np.array([0.7, 1.0])}
    params, _ = trained([batch_of(1, truth=other)] * 30, params, state)
    assert_allclose(flat(params), flat(other), rtol=1e-9)


def test_no_update_raises_the_loss_on_its_batch():
    params = {"a": jnp.float64(-20), "b": jnp.array([9.0, 4.0])}
    state = OPTIMISER.init(params)
    for t, values in (batch_of(seed, noise=0.3) for seed in range(100)):
        before = np.sum((decay(params, t) - values) ** 2) / 2
        params, state = step(params, state, (t, values))
        after = np.sum((decay(params, t) - values) ** 2) / 2
        assert after <= before * (1 + 1e-9)
        assert_allclose(state.stats["loss"], after)
    assert after < 2


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_batch_that_is_not_finite_is_skipped_with_one_warning(bad):
    batches, spoilt = [*map(batch_of, range(4))], batch_of(9)
    spoilt[1][3] = bad
    with pytest.warns(RuntimeWarning, match="skipped a batch.*not finite") as caught:
        params, state = trained([spoilt, *batches[:2], spoilt, *batches[2:], spoilt])
        jax.effects_barrier()
    assert state.skipped == 3 and len(caught) == 1
    clean, clean_state = trained(batches)
    assert eqx.tree_equal((params, state.solver), (clean, clean_state.solver))


def test_a_batch_may_change_its_size():
    params, _ = trained(batch_of(seed, 20 + seed % 2) for seed in range(20))
    assert_allclose(flat(params), flat(TRUTH), rtol=1e-12)


def test_a_loop_without_jit_sees_each_batch_and_compiles_once(caplog):
    def rebound(params):
        return decay(params, t) - values

    params = start()
    state = OPTIMISER.init(params)
    with jax.log_compiles():
        for seed in range(4):
            t, values = batch_of(seed, noise=0.1)
            fn = rebound if seed < 2 else lambda params: rebound(params)
            updates, state = OPTIMISER.update(None, state, params, residual_fn=fn)
            params = optax.apply_updates(params, updates)
    assert caplog.text.count("Compiling jit(_update)") == 1
    expected, _ = trained(batch_of(seed, noise=0.1) for seed in range(4))
    assert_allclose(flat(params), flat(expected), rtol=1e-9)


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_a_chain_trains_a_network_inside_scan_and_leaves_frozen_weights_alone():
    model = eqx.nn.MLP("scalar", "scalar", 12, 2, jnp.tanh, key=jax.random.key(0))
    weights, static = eqx.partition(model, eqx.is_inexact_array)
    solver = cx.HFNGD(policy=cx.SketchPolicy(max_rank=256))
    optimiser = optax.chain(cx.as_optax(solver), optax.clip_by_global_norm(1.0))

    def residuals(params, x):
        wanted = jnp.sin(jax.lax.stop_gradient(params["frequency"]) * x)
        return jax.vmap(eqx.combine(params["weights"], static))(x) - wanted

    def advance(carry, x):
        params, state = carry
        updates, state = optimiser.update(
            params, state, params, residual_fn=lambda y: residuals(y, x), value=0.0
        )
        return (optax.apply_updates(params, updates), state), None

    params = {"weights": weights, "frequency": jnp.float64(3)}
    batches = np.random.default_rng(0).uniform(-1, 1, (60, 300))
    (params, _), _ = jax.lax.scan(advance, (params, optimiser.init(params)), batches)
    assert np.max(np.abs(residuals(params, np.linspace(-0.95, 0.95, 99)))) < 1e-6
    assert_array_equal(params["frequency"], 3)


def _update(params, **extras):
    return OPTIMISER.update(None, OPTIMISER.init(start()), params, **extras)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: cx.as_optax(optx.BFGS(1, 1)), TypeError, "is a BFGS. Pass `HFNGD"),
        (lambda: OPTIMISER.init({"n": np.arange(3)}), TypeError, r"\['n'\]` has.*int"),
        (lambda: OPTIMISER.init([1.0, jnp.tanh]), TypeError, "equinox.partition"),
        (lambda: _update(start()), TypeError, "residual_fn=f"),
        (lambda: _update(None, residual_fn=abs), TypeError, "needs the parameters"),
        (lambda: _update(np.ones(5), residual_fn=abs), ValueError, "5 numbers.*for 3"),
        (lambda: trained([batch_of(0, 0)]), ValueError, "batch empty"),
    ],
)
def test_bad_input_names_its_cause(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_curvax_imports_without_optax():
    code = "import sys; sys.modules['optax'] = None; import curvax; curvax.HFNGD()"
    subprocess.run([sys.executable, "-c", code], check=True)
