"""The Gauss-Newton operator's sketch, diagonal and variants against dense algebra."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.linalg
from jax.experimental.ode import odeint
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import curvax as cx

KEY = jax.random.key(0)
POSITIVE = lx.positive_semidefinite_tag


def flat(tree):
    return ravel_pytree(tree)[0]


def classifier(points, classes, width=4):
    """A network's logits, its weights and its dense Jacobian."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(points, 2))
    y = rng.normal(size=(2, width)), rng.normal(size=(width, classes))

    def logits(y, _=None):
        return jnp.tanh(x @ y[0]) @ y[1]

    start, unravel = ravel_pytree(y)
    dense = jax.jit(jax.jacfwd(lambda v: logits(unravel(v)).ravel()))(start)
    return logits, y, np.asarray(dense)


def function(fn, like):
    return lx.FunctionLinearOperator(fn, jax.eval_shape(lambda: like), POSITIVE)


def weights(values):
    return lx.TaggedLinearOperator(lx.DiagonalLinearOperator(values), POSITIVE)


def softmax_hessian(z):
    p = jax.nn.softmax(z)
    return function(lambda v: p * v - p * jnp.sum(p * v, axis=1, keepdims=True), z)


def derived_hessian(z):
    gradient = jax.grad(lambda z: jnp.sum(jax.nn.logsumexp(z, axis=1)))
    return function(jax.linearize(gradient, z)[1], z)


def dense_hessian(z):
    matrix = softmax_hessian(z).as_matrix().reshape(z.shape * 2)
    return lx.PyTreeLinearOperator(matrix, jax.eval_shape(lambda: z), POSITIVE)


def uneven(z):
    """One block of five points, blocks of one point, and single residuals."""

    def mv(v):
        centred = v[5:9] - v[5:9].mean(axis=1, keepdims=True)
        return jnp.concatenate([v[:5] + v[:5].sum(), centred, 2 * v[9:]])

    return function(mv, z)


# Each makes a metric of the logits, and says whether the sketch stays batched.
METRICS = {
    "weights": (lambda z: weights(jax.nn.relu(z) ** 8), True),
    "softmax": (softmax_hessian, True),
    "saturated softmax": (lambda z: softmax_hessian(30 * z), True),
    "derived": (derived_hessian, True),
    "uneven": (uneven, True),
    "dense": (dense_hessian, False),
    "circulant": (
        lambda z: function(lambda v: 2 * v - jnp.roll(v, 1, 0) - jnp.roll(v, -1, 0), z),
        False,
    ),
}


@pytest.mark.parametrize("name", METRICS)
@pytest.mark.slow(but="^(weights|softmax)")
def test_the_sketch_and_the_diagonal_include_the_metric(name):
    (make, batched), (fn, y, jacobian) = METRICS[name], classifier(24, 3)

    @eqx.filter_jit
    def run(y):
        metric = make(fn(y))
        operator = cx.GaussNewtonLinearOperator(fn, y, damping=50.0, metric=metric)
        draws = jax.vmap(lambda key: operator.sketch(6, key=key))
        sketches = draws(jax.random.split(KEY, 2000))
        return metric.as_matrix(), lx.diagonal(operator), sketches

    metric, diagonal, sketches = run(y)
    expected = jacobian.T @ np.asarray(metric) @ jacobian
    assert_allclose(diagonal, np.diag(expected) + 50, rtol=1e-12)
    assert (sketches.kind == "batched") == batched
    factors = np.asarray(sketches.factor)
    grams = factors.mT @ factors
    errors = 5 * grams.std(axis=0) / len(grams) ** 0.5 + 1e-12 * expected.max()
    assert np.all(np.abs(grams.mean(axis=0) - expected) <= errors)
    first = jax.tree.map(lambda x: x[0], sketches)
    applied = jax.vmap(first.apply, 1, 1)(jacobian)
    assert_allclose(factors[0], applied, atol=1e-12 * np.abs(applied).max())


def test_the_square_root_is_exact_for_singular_and_graded_blocks():
    """The signs span everything, so Y = SLᵀ shows L, given the sketch S of I."""
    rng, identity = np.random.default_rng(0), np.eye(4)
    halves = rng.normal(size=(200, 4, 4)) * (rng.random((200, 1, 4)) < 0.6)
    halves *= 10.0 ** rng.integers(-12, 12, (200, 4, 1))

    def sketch(block):
        metric = lx.MatrixLinearOperator(block, POSITIVE)
        operator = cx.GaussNewtonLinearOperator(
            lambda y, _: y, jnp.ones(4), metric=metric
        )
        return operator.sketch(32, key=KEY).factor

    blocks = halves @ halves.mT
    signs, *factors = jax.jit(jax.vmap(sketch))(np.concatenate([[identity], blocks]))
    roots = np.linalg.pinv(signs) @ np.array(factors)
    sizes = np.linalg.norm(halves, axis=2, keepdims=True)
    assert np.all(np.abs(roots.mT @ roots - blocks) <= 1e-11 * sizes * sizes.mT)


def test_blocks_are_found_among_more_classes_than_points():
    fn, y, _ = classifier(8, 40)
    operator = cx.GaussNewtonLinearOperator(fn, y, metric=softmax_hessian(fn(y)))
    assert eqx.filter_eval_shape(operator.sketch, 8, key=KEY).kind == "batched"


@pytest.mark.slow
def test_the_sketch_preconditions_a_classifier():
    fn, y, jacobian = classifier(200, 4, width=24)
    p = np.asarray(jax.nn.softmax(fn(y)))
    metric = scipy.linalg.block_diag(*(np.diag(q) - np.outer(q, q) for q in p))
    dense = jacobian.T @ metric @ jacobian + 1e-3 * np.eye(jacobian.shape[1])

    @eqx.filter_jit
    def solve(y):
        metric = softmax_hessian(fn(y))
        operator = cx.GaussNewtonLinearOperator(fn, y, None, 1e-3, metric=metric)
        inverse = cx.WoodburyLinearOperator(operator.sketch(192, key=KEY), 1e-3)
        return [
            lx.linear_solve(operator, y, cx.PCG(rtol=1e-8), options=options)
            for options in ({"preconditioner": inverse.inverse()}, {})
        ]

    fast, slow = solve(y)
    assert_allclose(flat(fast.value), np.linalg.solve(dense, flat(y)), atol=1e-3)
    assert 4 * fast.stats["num_steps"] < slow.stats["num_steps"]


TIMES = np.linspace(0, 1, 5)


def with_diffrax(adjoint):
    def fn(y, _):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, u, _: -y[1] * u),
            diffrax.Heun(),
            0.0,
            1.0,
            2.0**-11,
            y[0],
            saveat=diffrax.SaveAt(ts=TIMES),
            adjoint=adjoint,
        ).ys

    return fn


def with_while_loop(y, _):
    def square(carry):
        return carry[0] + 1, carry[1] ** 2

    start = 0, jnp.exp(-y[1] * TIMES / 8)
    return y[0] * jax.lax.while_loop(lambda carry: carry[0] < 3, square, start)[1]


@jax.custom_vjp
def packed_exp(x):
    return jnp.exp(x)


packed_exp.defvjp(
    lambda x: (jnp.exp(x), jnp.exp(x)),
    lambda saved, g: (jnp.multiply(*jnp.split(jnp.concatenate([saved, g]), 2)),),
)

# Each is y₀·exp(−y₁t).
ONE_MODE = {
    "diffrax": with_diffrax(diffrax.RecursiveCheckpointAdjoint()),
    "forward diffrax": with_diffrax(diffrax.ForwardMode()),
    "odeint": lambda y, _: odeint(lambda u, t, b: -b * u, y[0], TIMES, y[1]),
    "while_loop": with_while_loop,
    "custom_vjp": lambda y, _: y[0] * packed_exp(-y[1] * TIMES),
}


@pytest.mark.parametrize("name", ONE_MODE)
@pytest.mark.slow(but="^(?!.*diffrax)")
def test_one_mode_of_differentiation_is_enough(name):
    y, decay = jnp.array([2.0, 0.7]), np.exp(-0.7 * TIMES)
    jacobian = np.stack([decay, -2 * TIMES * decay], axis=1)
    dense = jacobian.T @ jacobian + 0.5 * np.eye(2)

    @jax.jit
    def run(y):
        operator = cx.GaussNewtonLinearOperator(ONE_MODE[name], y, damping=0.5)
        sketch = operator.sketch(3, key=KEY)
        return [
            (operator.mv(y), dense @ y),
            (operator.as_matrix(), dense),
            (lx.diagonal(operator), np.diag(dense)),
            (operator.jacobian.as_matrix(), jacobian),
            (operator.jacobian.T.mv(TIMES), TIMES @ jacobian),
            (sketch.factor, jax.vmap(sketch.apply, 1, 1)(jacobian)),
            (lx.linear_solve(operator, y).value, np.linalg.inv(dense) @ y),
        ]

    for ours, expected in run(y):
        assert_allclose(ours, expected, atol=1e-6)


def test_a_dense_jacobian_that_cannot_fit_names_its_cause():
    def fn(y, _):
        return jax.lax.while_loop(lambda y: y[0] < 2, jnp.exp, y)

    with pytest.raises(ValueError, match="one mode only"):
        cx.GaussNewtonLinearOperator(fn, jnp.ones(10**6))


def test_variants_share_the_linearisation_and_add_no_checks():
    fn, y, jacobian = classifier(24, 3)
    linear = cx.GaussNewtonLinearOperator(fn, y).jacobian
    scaled = jacobian * np.asarray(flat(y))
    dense = scaled.T @ scaled + 0.25 * np.eye(len(scaled.T))

    def run(linear, damping):
        operator = cx.GaussNewtonLinearOperator.from_jacobian(linear, 3 * damping)
        operator = operator.scaled(y).with_damping(damping)
        sketch = operator.sketch(8, key=KEY)
        assert sketch.kind == "batched"
        return [
            (operator.as_matrix(), dense),
            (lx.diagonal(operator), np.diag(dense)),
            (operator.jacobian.as_matrix(), scaled),
            (sketch.factor, jax.vmap(sketch.apply, 1, 1)(scaled)),
        ]

    lowered = eqx.filter_jit(run).lower(linear, jnp.asarray(0.25))
    assert "callback" not in lowered.as_text() and "tanh" not in lowered.as_text()
    for ours, expected in lowered.compile()(linear, jnp.asarray(0.25)):
        assert_allclose(ours, expected, atol=1e-12)


def test_the_diagonal_and_the_sketch_have_derivatives_in_the_metric():
    fn, y, jacobian = classifier(24, 3, width=8)

    def traces(w):
        operator = cx.GaussNewtonLinearOperator(fn, y, metric=weights(w))
        squares = jnp.sum(operator.sketch(4, key=KEY).factor ** 2)
        return jnp.stack([jnp.sum(lx.diagonal(operator)), squares])

    w = np.random.default_rng(0).integers(0, 3, (24, 3)).astype(float)
    values, slopes = jax.jit(lambda w: (traces(w), jax.jacrev(traces)(w)))(w)
    assert_allclose(slopes[0].ravel(), np.sum(jacobian**2, axis=1))
    assert_allclose(np.sum(slopes[1] * w), values[1])  # By Euler: it has degree one.


def test_bad_input_names_the_cause():
    def make(size=3, **settings):
        return cx.GaussNewtonLinearOperator(lambda y, _: y, jnp.ones(size), **settings)

    operator, centring = make(), function(lambda v: v - v.mean(), jnp.ones(10**6))
    wrap = cx.GaussNewtonLinearOperator.from_jacobian
    for message, bad in {
        "lineax operator": lambda: wrap(jnp.eye(2)),
        "shape of `residual`": lambda: wrap(operator.jacobian, residual=jnp.ones(2)),
        "damping.*negative": lambda: operator.with_damping(-1.0),
        "one number": lambda: eqx.filter_jit(operator.with_damping)(jnp.ones(3)),
        "shape of `scale`": lambda: operator.scaled(jnp.ones(2)),
        "rank": lambda: operator.sketch(0, key=KEY),
        "links 1,000,000": lambda: make(10**6, metric=centring).sketch(2, key=KEY),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            bad()
    with pytest.raises(eqx.EquinoxRuntimeError, match="negative eigenvalue"):
        make(metric=weights(jnp.array([1.0, -0.01, 1.0]))).sketch(2, key=KEY)


@pytest.mark.parametrize("preconditioned", [False, True])
def test_least_squares_gives_the_damped_solution(preconditioned):
    rng = np.random.default_rng(0)
    matrix, b = rng.normal(size=(60, 12)) * np.logspace(0, 2, 12), rng.normal(size=60)
    operator = cx.GaussNewtonLinearOperator(
        lambda y, _: {"r": matrix @ jnp.append(*y)}, (np.ones(5), np.ones(7)), None, 0.3
    )
    sketch = operator.sketch(48, key=jax.random.key(0))
    inverse = cx.WoodburyLinearOperator(sketch, 0.3).inverse()
    found = operator.least_squares(
        {"r": b}, inverse if preconditioned else None, rtol=1e-12, max_steps=100
    )
    x = np.linalg.solve(matrix.T @ matrix + 0.3 * np.eye(12), b @ matrix)
    assert found.converged and (found.num_steps <= 14) == preconditioned
    assert_allclose(np.append(*found.value), x, atol=1e-10)
    assert_allclose(found.gain, 1 - np.sum((matrix @ x - b) ** 2) / (b @ b))
    assert_allclose(np.append(*found.gradient), b @ matrix / np.linalg.norm(b))
