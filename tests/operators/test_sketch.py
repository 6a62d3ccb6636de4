"""The sketch against S times the dense Jacobian."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.ode import odeint
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import curvax as cx
from examples import klein_gordon, kovasznay, networks, reaction, vorticity, wave

KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("ignore::curvax.SketchWarning")


def dense_signs(sketch):
    matrix = np.zeros((len(sketch.factor), sketch.signs.shape[1]))
    for signs, buckets in zip(
        *jax.device_get((sketch.signs, sketch.buckets)), strict=True
    ):
        matrix[buckets, np.arange(len(signs))] += signs
    return matrix


def check(fn, y, rank, diagonal=False, jac=None):
    """Compare with the dense answer, and return the sketch's kind."""

    @eqx.filter_jit
    def both(y):
        flat, unravel = ravel_pytree(y)
        dense = jax.jacrev(lambda v: ravel_pytree(fn(unravel(v)))[0])(flat)
        jacobian = lx.JacobianLinearOperator(lambda y, _: fn(y), y, jac=jac)
        jacobian = jacobian if jac == "bwd" else lx.linearise(jacobian)
        squares = ravel_pytree(cx.gram_diagonal(jacobian))[0] if diagonal else None
        return dense, cx.row_sketch(jacobian, rank, key=KEY), squares

    dense, sketch, squares = both(y)
    assert sketch.factor.shape == (rank, dense.shape[1])
    tolerance = 1e-12 * np.abs(dense).max()
    assert_allclose(sketch.factor, dense_signs(sketch) @ dense, atol=tolerance)
    assert_allclose(np.sum(sketch.signs**2, axis=0), 1)
    if diagonal:
        assert_allclose(squares, np.sum(dense**2, axis=0), rtol=1e-10, atol=tolerance)
    return sketch.kind


def constrained(h):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "points")
    return jax.lax.with_sharding_constraint(h, jax.NamedSharding(mesh, jax.P("points")))


def convolved(h, w, b):
    images = jax.lax.conv(h[:, None], w[:, None], (1,), "SAME")
    images = jax.lax.reduce_window(
        images, 0.0, jax.lax.add, (1, 1, 2), (1,) * 3, "SAME"
    )
    return jnp.sin(images).sum(1)


def mapped(size):
    return lambda h, w, b: jax.lax.map(lambda x: jnp.sin(x @ w + b), h, batch_size=size)


def accumulated(h, w, b):
    def add(total, x):
        return total + jnp.sin(x @ w), x * b

    total, h = jax.lax.scan(jax.checkpoint(add), b, h)
    return h + total[None] / len(h)


# Each maps points × features to the same shape, given a weight matrix and a bias.
ROW_WISE = {
    "layer": lambda h, w, b: jnp.tanh(h @ w + b[None]),
    "transposed": lambda h, w, b: jnp.sin(w @ h.T).T,
    "tied": lambda h, w, b: h @ w @ w.T + h @ w.T,
    "gate": lambda h, w, b: h * b[None] / (2 + h**2),
    "softmax": lambda h, w, b: jax.nn.softmax(h, axis=1),
    "flattened": lambda h, w, b: jnp.sin(h.ravel()).reshape(h.shape),
    "flattened across": lambda h, w, b: jnp.sin(h.T.ravel()).reshape(h.T.shape).T,
    "restacked": lambda h, w, b: jnp.stack(jnp.unstack(h, axis=1)[::-1], axis=1),
    "shifted": lambda h, w, b: jnp.pad(h[:, 1:], ((0, 0), (0, 1))) + h,
    "indexed": lambda h, w, b: h[:, np.arange(len(b)) // 2] + h.at[:, 0].set(b[0]),
    "running": lambda h, w, b: jnp.cumsum(h, axis=1),
    "selected": lambda h, w, b: jnp.where(h > 0, h, b[None] * h**2),
    "outer": lambda h, w, b: jnp.einsum("pi,pj,ij->pj", h, h, w),
    "checkpointed": lambda h, w, b: jax.checkpoint(lambda h, w: jnp.sin(h @ w))(h, w),
    "derivative": lambda h, w, b: jax.vmap(jax.grad(lambda x: jnp.sin(x @ w) @ b))(h),
    "halves": lambda h, w, b: jnp.concatenate([h[2:] @ w, jnp.sin(h[:2])]),
    "recurrent": lambda h, w, b: jnp.sum(
        jax.lax.scan(lambda c, x: (jnp.sin(c @ w + x[None]), c), h, w[:2])[1], axis=0
    ),
    "reversed": lambda h, w, b: h[::-1] @ w,
}
# These keep the batch too, through a rule or a loop of their own.
COVERED = {
    "constrained": lambda h, w, b: constrained(h),
    "convolved": convolved,
    "spectral": lambda h, w, b: jnp.fft.fft(h.astype(complex), axis=1).imag + h,
    "mapped": mapped(None),
    "chunked": mapped(4),
}
MIXING = {
    "accumulated": accumulated,
    "filtered": lambda h, w, b: (
        h * jnp.convolve(h[:, 0], np.arange(3.0), "same")[:, None]
    ),
    "centred": lambda h, w, b: h - jnp.mean(h, axis=0, keepdims=True),
    "rolled": lambda h, w, b: h + jnp.roll(h, 1, axis=0),
    "mirrored": lambda h, w, b: h * h[::-1],
    "first point": lambda h, w, b: h * h[:1],
    "attention": lambda h, w, b: jnp.tanh(h @ h.T) @ h,
    "summed": lambda h, w, b: jnp.cumsum(h, axis=0),
    "gathered": lambda h, w, b: h[np.arange(len(h)) // 2],
    "scrambled": lambda h, w, b: h.T.reshape(h.shape) + h,
    "scanned": lambda h, w, b: jax.lax.scan(lambda c, x: (c @ w + x, c), b, h)[1],
    "branched": lambda h, w, b: jax.lax.cond(b[0] > 0, jnp.sin, lambda h: h @ w, h),
    "transformed": lambda h, w, b: jnp.fft.irfft(jnp.fft.rfft(h, axis=0), len(h), 0),
}


def packed(pack, unpack):
    """A sine whose reverse rule packs its saved slope with the cotangent."""
    sine = jax.custom_vjp(lambda h: jnp.sin(h))
    sine.defvjp(
        lambda h: (jnp.sin(h), jnp.cos(h)), lambda s, g: (unpack(pack(s, g), s),)
    )
    return lambda h, w, b: sine(h)


def halves(both, _):
    return both[:, : both.shape[1] // 2] * both[:, both.shape[1] // 2 :]


def beyond(g):
    return jnp.take(g, np.arange(2 * g.shape[1]), axis=1, fill_value=1)


def twice(x):
    return jnp.tile(x, (1, 2))


# Each passes a constant that is not zero through an operation that has a rule.
PACKED = {
    "concatenate": packed(lambda s, g: jnp.concatenate([s, g], axis=1), halves),
    "stack": packed(lambda s, g: jnp.stack([s, g]), lambda x, _: x[0] * x[1]),
    "pad": packed(
        lambda s, g: jnp.pad(g, ((0, 0), (0, 1)), constant_values=1.0),
        lambda x, s: s * x[:, :-1] * x[:, -1:],
    ),
    "add": packed(lambda s, g: g + s, lambda x, s: x * s - s * s),
    "sub": packed(lambda s, g: s - g, lambda x, s: s * s - x * s),
    "select": packed(
        lambda s, g: jnp.where(
            np.arange(2 * g.shape[1])[None] < g.shape[1], twice(s), twice(g)
        ),
        halves,
    ),
    "update": packed(
        lambda s, g: jax.lax.dynamic_update_slice(twice(s), g, (0, 0)), halves
    ),
    "scatter": packed(lambda s, g: twice(g).at[:, np.arange(len(g.T))].set(s), halves),
    "scatter-add": packed(
        lambda s, g: jnp.hstack([0 * s, s]).at[:, np.arange(len(g.T))].add(g), halves
    ),
    "fill": packed(lambda s, g: beyond(g), lambda x, s: s * halves(x, s)),
}
LAYERS = ROW_WISE | COVERED | MIXING | PACKED
ENDINGS = {
    "whole": lambda h, g, b: h,
    "columns": lambda h, g, b: {"a": h[:, 0], "b": h[:, 1:], "c": g},
    "joined": lambda h, g, b: jnp.concatenate([h.ravel(), g.T.ravel(), b]) / 3,
    "twice": lambda h, g, b: (h, h**2, h[:2] - h[-2:]),
    "scalars": lambda h, g, b: (h[0, 0], jnp.sum(g), h),
    "product": lambda h, g, b: h @ g.T,
    "strided": lambda h, g, b: (h[::2], g[1::3], h[:0]),
    "mean": lambda h, g, b: jnp.append(h, h.mean()) / 3,
    "integrals": lambda h, g, b: (h, jnp.trapezoid(h, axis=0), g * jnp.sum(h**2)),
    "indexed": lambda h, g, b: (h, h[np.arange(len(h)) // 3] - h[::-1, :1]),
    "running": lambda h, g, b: (h, jnp.cumsum(h[:20, 0])),
}


def composed(layers, ending, points, features):
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, points, features))
    y = rng.normal(size=(features, features)) / 2, rng.normal(size=features)

    def fn(y):
        h = ROW_WISE["layer"](x, *y)
        for name in layers:
            h = LAYERS[name](h, *y)
        return ENDINGS[ending](h, ROW_WISE["layer"](z, *y), y[1])

    return fn, y


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(sorted(LAYERS)), min_size=1, max_size=4),
    st.sampled_from(sorted(ENDINGS)),
    st.sampled_from([(4, 4), (3, 6), (6, 3), (70, 2)]),
    st.sampled_from([1, 4, 7, 30]),
)
def test_sketch_is_signs_times_jacobian(layers, ending, shape, rank):
    jac = None if PACKED.keys().isdisjoint(layers) else "bwd"
    check(*composed(layers, ending, *shape), rank, jac=jac)


@settings(max_examples=8)
@given(
    st.lists(
        st.sampled_from([*COVERED, "accumulated", "centred"]), min_size=1, max_size=2
    ),
    st.sampled_from(["mean", "integrals", "indexed", "running"]),
    st.sampled_from([1, 7, 100]),
)
@pytest.mark.slow
def test_cuts_and_loops_are_exact_together(layers, ending, rank):
    check(*composed(layers, ending, 70, 2), rank)


@pytest.mark.parametrize("ending", ["columns", "joined", "twice"])
@pytest.mark.slow(but="^columns$")
def test_row_wise_operations_keep_the_batch(ending):
    assert check(*composed(ROW_WISE, ending, 24, 3), 8, ending == "joined") == "batched"


def test_every_mixing_operation_is_exact_and_falls_back():
    assert check(*composed(MIXING, "whole", 9, 3), 4, diagonal=True) != "batched"


@pytest.mark.parametrize("name", PACKED)
def test_no_constant_is_taken_for_zero(name):
    check(*composed([name], "whole", 9, 2), 4, diagonal=True, jac="bwd")


def test_odeint_under_vmap():
    starts, times = np.arange(1.0, 5.0), np.linspace(0, 1, 3)

    def fn(y, _):
        def solve(start):
            return odeint(lambda u, t, rate: -rate * u, y[0] * start, times, y[1])

        return jax.vmap(solve)(starts)

    @jax.jit
    def both(y):
        jacobian = lx.JacobianLinearOperator(fn, y, jac="bwd")
        return cx.gram_diagonal(jacobian), cx.row_sketch(jacobian, 5, key=KEY)

    squares, sketch = both(jnp.array([2.0, 0.7]))
    decay = np.outer(starts, np.exp(-0.7 * times))
    dense = np.stack([decay, -2 * times * decay], axis=-1).reshape(-1, 2)
    assert_allclose(squares, np.sum(dense**2, axis=0), rtol=1e-6)
    assert_allclose(sketch.factor, dense_signs(sketch) @ dense, atol=1e-5)


@pytest.mark.parametrize("mixing", ["summed", "scanned"])
def test_only_the_mixing_term_falls_back(mixing):
    small, y = composed([mixing], "whole", 80, 3)
    large, _ = composed(["layer", "layer"], "whole", 400, 3)
    assert check(lambda y: (small(y), large(y)), y, 8) == "partial"


POINTS = np.random.default_rng(0).normal(size=(601, 2))
# Repeated, negative and out of range.
INDEX = np.append(np.random.default_rng(1).integers(-50, 50, 60), 1000)
PARAMS = jax.device_get(networks.init_mlp(KEY, [2, 8, 8, 2]))


def network(y, x=POINTS):
    return jax.vmap(networks.mlp, (None, 0))(y, x)


def in_chunks(y, size=32):
    return jax.lax.map(lambda x: networks.mlp(y, x), POINTS, batch_size=size)


def scanned_integral(y):
    def add(total, x):
        return total + jnp.mean(network(y, x) ** 2), network(y, x)

    return jax.lax.scan(add, 0.0, POINTS[:600].reshape(25, 24, 2))


def with_term(term, evaluate=network):
    def fn(y):
        u = evaluate(y)
        return u - np.sin(POINTS), term(u)

    return fn


WRITTEN = {
    "mean": with_term(lambda u: u[:, 1].mean()),
    "normalised": with_term(lambda u: (u - u.mean(0)[None]) / jnp.linalg.norm(u)),
    "gather": with_term(lambda u: u[INDEX[:-1]]),
    "two gathers": with_term(
        lambda u: jnp.take(u, INDEX, 0, fill_value=0)[:, 0] - u[INDEX[::-1] % 600, 1]
    ),
    "window": with_term(lambda u: jax.lax.dynamic_slice_in_dim(u, jnp.int32(590), 30)),
    "stencil": with_term(lambda u: jnp.convolve(u[:, 0], np.arange(1.0, 4), "valid")),
    "constraint": lambda y: constrained(network(y, constrained(POINTS))),
    "map": in_chunks,
    "map and gather": with_term(lambda u: u[INDEX[:-1]], in_chunks),
    "scan": scanned_integral,
}


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.slow(but="^(?!.*gather)|^gather")
def test_what_users_write_is_batched(name):
    assert check(WRITTEN[name], PARAMS, 16, name == "two gathers") == "batched"


@pytest.mark.parametrize("size", [None, 20])
@pytest.mark.slow(but="^None$")
def test_a_long_loop_runs_in_groups(size, monkeypatch):
    monkeypatch.setattr("curvax._rows.plan.LOOP_ENTRIES", 2**13)
    monkeypatch.setattr("curvax._operators.row_blocks.USUAL_RANK", 256)

    def fn(y):
        u = in_chunks(y, size)
        return jax.lax.map(lambda x: networks.mlp(y, x), u, batch_size=25), u.mean()

    assert check(fn, PARAMS, 24, diagonal=size is None) == "batched"


@pytest.mark.parametrize(
    "fn", [jax.jit(in_chunks), scanned_integral], ids=["map", "scan"]
)
def test_a_large_linearisation_recomputes_its_loops(fn, monkeypatch):
    monkeypatch.setattr("curvax._operators.jacobian._MOST_STORED", 100)

    @jax.jit
    def both(y):
        flat, unravel = ravel_pytree(y)
        dense = jax.jacfwd(lambda v: ravel_pytree(fn(unravel(v)))[0])(flat)
        operator = cx.GaussNewtonLinearOperator(lambda y, _: fn(y), y)
        stored = jax.tree.leaves(eqx.filter(operator.jacobian, eqx.is_array))
        assert sum(x.size for x in stored) < 4 * POINTS.size
        return dense, flat, ravel_pytree(operator.mv(y))[0], operator.sketch(9, key=KEY)

    dense, flat, product, sketch = jax.device_get(both(PARAMS))
    assert sketch.kind == "batched"
    assert_allclose(product, dense.T @ dense @ flat, rtol=1e-10)
    assert_allclose(sketch.factor, dense_signs(sketch) @ dense, atol=1e-11)


def test_a_convolutional_network_is_batched_by_images():
    rng = np.random.default_rng(0)
    images = rng.normal(size=(6, 2, 8, 7))

    def fn(y):
        h = jnp.tanh(jax.lax.conv(images, y[0], (1, 1), "SAME"))
        h = jax.lax.reduce_window(
            h, -np.inf, jax.lax.max, (1, 1, 2, 2), (1,) * 4, "SAME"
        )
        h = jax.lax.conv_general_dilated(h, y[1], (1, 2), "SAME", feature_group_count=2)
        return h[:, :1] * h[:, 2:3] + y[2]

    y = *rng.normal(size=(2, 4, 2, 3, 3)) / 4, 1.0
    assert check(fn, y, 6) == "batched"


def test_a_term_that_falls_back_costs_its_own_rows():
    def flops(fn):
        return jax.jit(fn).lower(PARAMS).cost_analysis()["flops"]

    def sketch(term):
        def factor(y):
            operator = cx.GaussNewtonLinearOperator(lambda y, _: with_term(term)(y), y)
            return operator.sketch(200, key=KEY).factor

        return flops(factor)

    gradient = flops(jax.grad(lambda y: jnp.sum(network(y) ** 2)))
    plain = sketch(lambda u: u[:0])
    assert plain < sketch(jnp.mean) < plain + 2 * gradient
    assert plain + 4 * gradient < sketch(lambda u: jnp.cumsum(u[:24, 0]))
    assert sketch(lambda u: jnp.cumsum(u[:24, 0])) < plain + 25 * gradient


@pytest.mark.parametrize(
    "make",
    [
        lambda: kovasznay.problem(KEY, 4),
        lambda: kovasznay.problem(KEY, 4, networks.nested_laplacian),
        lambda: reaction.problem(KEY),
        lambda: wave.problem(KEY),
    ],
    ids=["forward", "nested", "equinox", "grad"],
)
@pytest.mark.slow(but="nested")
def test_physics_informed_residuals_are_batched(make):
    residuals, params, args, _ = make()
    args = jax.tree.map(lambda x: x[:20], args)
    assert check(lambda y: residuals(y, args), params, 16) == "batched"


@pytest.mark.parametrize(
    "make",
    [
        lambda: klein_gordon.problem(KEY, (3, 2), (20, 20, 20)),
        lambda: klein_gordon.problem(KEY, (3, 2), (4, 24, 18)),
        lambda: vorticity.problem(KEY, (3, 2), (3, 2), flows=30, side=6),
    ],
    ids=["cube", "slab", "deeponet"],
)
@pytest.mark.slow
def test_a_grid_is_sketched_by_slices_that_fill_the_rows(make):
    residuals, params, args, _ = make()

    @jax.jit
    def both(params):
        jacobian = cx.GaussNewtonLinearOperator(residuals, params, args).jacobian
        return jacobian.as_matrix(), cx.row_sketch(jacobian, 128, key=KEY)

    dense, sketch = both(params)
    assert sketch.kind != "plain" and len(sketch.signs) <= 8
    assert_allclose(sketch.factor, dense_signs(sketch) @ dense, atol=1e-12)
    interior = jax.eval_shape(residuals, params, args)[0].size
    assert len(np.unique(sketch.buckets[:, :interior])) > 0.8 * 128 * interior / len(
        dense
    )


def test_buckets_are_even_and_the_sketch_is_unbiased():
    matrix = np.random.default_rng(0).normal(size=(12, 3))
    operator = lx.MatrixLinearOperator(jnp.asarray(matrix))
    keys = jax.random.split(KEY, 4000)
    sketches = jax.vmap(lambda key: cx.row_sketch(operator, 4, key=key))(keys)
    assert np.all(np.sort(sketches.buckets[:, 0]) == np.repeat(np.arange(4), 3))
    mean = np.mean(sketches.factor.mT @ sketches.factor, axis=0)
    assert_allclose(mean, matrix.T @ matrix, atol=0.4)


def test_no_two_points_collide_for_many_keys_even_when_rows_are_added():
    small, y = composed([], "whole", 50, 1)
    large, _ = composed([], "whole", 150, 1)
    jacobian = lx.JacobianLinearOperator(lambda y, _: (small(y), large(y)), y)
    keys = jax.vmap(jax.random.key)(jnp.arange(2000))
    draws = jax.jit(jax.vmap(lambda key: cx.row_sketch(jacobian, 64, key=key).buckets))
    buckets = np.asarray(draws(keys)[:, 0], np.int8)
    assert {*np.unique([np.bincount(x) for x in buckets])} == {3, 4}
    first, second = np.triu_indices(200, 1)
    for rank, most in (64, 2), (32, 3), (16, 3):
        chance = np.mean(buckets[:, first] % rank == buckets[:, second] % rank, axis=0)
        assert chance.mean() < 1 / rank and chance.max() < most / rank


def products_on_a_gpu(fn, *args):
    """The precisions and the result's type of each product in the lowered program."""
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    pattern = r"dot_general.*precision = \[(\w+), (\w+)\].*-> tensor<.*?(b?f\d+)>"
    found = re.findall(pattern, text)
    assert len(found) == text.count("stablehlo.dot_general")
    return set(found)


def test_the_users_products_keep_their_precision_and_ours_are_full(monkeypatch):
    # The callback of a run-time check cannot be lowered without the device.
    monkeypatch.setattr(eqx, "error_if", lambda value, *_: value)
    x = jnp.ones((40, 3), "float32")

    def sketch(w, *options, weighted=False):
        def fn(w, _):
            products = (jnp.dot(x.astype(w.dtype), w, **each) for each in options)
            return sum(jnp.sin(product) for product in products)

        metric = lx.FunctionLinearOperator(
            lambda v: v - v.mean(1, keepdims=True),
            jax.eval_shape(fn, w, None),
            lx.positive_semidefinite_tag,
        )
        operator = cx.GaussNewtonLinearOperator(
            fn, w, metric=metric if weighted else None
        )
        return operator.sketch(4, key=KEY).factor, lx.diagonal(operator)

    high, highest = {"precision": "high"}, {"precision": "highest"}
    for options, expected in [
        ([{}], ["DEFAULT"]),
        ([high, highest], ["HIGH", "HIGHEST"]),
    ]:
        found = products_on_a_gpu(lambda w, s=options: sketch(w, *s), x[:3])
        assert found == {(name, name, "f32") for name in expected}
    found = products_on_a_gpu(lambda w: sketch(w, highest, weighted=True), x[:3])
    assert found == {("HIGHEST", "HIGHEST", "f32")}

    wide, w = {"preferred_element_type": jnp.float32}, x[:3].astype("bfloat16")
    found = products_on_a_gpu(lambda w: sketch(w, wide), w)
    assert found == {("DEFAULT", "DEFAULT", "f32")}
    squares = jax.jit(lambda w: sketch(w, wide))(w)[1]
    assert_allclose(squares.astype(float), 40 * np.cos(3) ** 2, rtol=0.05)


def test_the_signs_are_fair_and_independent_across_keys_passes_and_places():
    operator = lx.IdentityLinearOperator(jax.ShapeDtypeStruct((300,), "float64"))
    keys = jax.vmap(jax.random.key)(jnp.arange(64))
    sketches = jax.vmap(lambda key: cx.row_sketch(operator, 1024, key=key))(keys)
    signs = np.sign(sketches.signs)
    neighbours = [signs * np.roll(signs, 1, axis) for axis in range(3)]
    for products in signs, *neighbours:
        assert abs(products.mean()) < 4 / products.size**0.5
    # Each pass pairs the points in its own way, so no two stay together.
    assert np.linalg.matrix_rank(sketches.factor[0]) == 300


def test_any_operator_in_float32_and_under_grad():
    weights = jnp.arange(1, 7, dtype="float32")

    def sketch(weights):
        return cx.row_sketch(2 * lx.DiagonalLinearOperator(weights), 3, key=KEY)

    drawn = sketch(weights)
    assert drawn.factor.dtype == jnp.float32
    assert_allclose(drawn.apply(weights), dense_signs(drawn) @ np.asarray(weights))
    assert_allclose(
        jax.grad(lambda w: jnp.sum(sketch(w).factor ** 2))(weights), 8 * weights
    )


def test_bad_input_names_the_cause():
    operator = lx.IdentityLinearOperator(jax.ShapeDtypeStruct((10**6,), "float64"))
    with pytest.raises(ValueError, match=r"74\.5 GiB"):
        cx.row_sketch(operator, 10**4, key=KEY)
    with pytest.raises(ValueError, match="rank"):
        cx.row_sketch(operator, 0, key=KEY)
    with pytest.raises(TypeError, match="lineax operator"):
        cx.row_sketch(jnp.eye(2), 1, key=KEY)
