import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import lineax as lx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import curvax as cx
from curvax._linalg.pcg import conjugate_gradients

SIZES = [96, 1024, 4096] if jax.default_backend() == "gpu" else [96]
RANK = 6


@st.composite
def problems(draw):
    """log₁₀ of λ₁, λ_k, λ_{k+1} and λₙ, the damping, and a seed."""
    drops = draw(st.lists(st.floats(0, 1.5), min_size=3, max_size=3))
    corners = draw(st.floats(-3, 3)) - np.cumsum([0, *drops])
    damping = 10 ** (corners[0] - draw(st.floats(-1, 5)))
    return corners, damping, draw(st.integers(0, 2**20))


@jax.jit
def rotated(spectrum, key):
    q, _ = jnp.linalg.qr(jax.random.normal(key, (len(spectrum),) * 2))
    matrix = q * spectrum[None] @ q.T
    return (matrix + matrix.T) / 2, q[:, :RANK]


def build(n, corners, seed, source):
    """The spectrum, G, and its top pairs: exact, or from Lanczos."""
    spectrum = np.r_[
        np.logspace(*corners[:2], RANK), np.logspace(*corners[2:], n - RANK)
    ]
    matrix, vectors = rotated(spectrum, jax.random.key(seed))
    if source == "exact":
        return spectrum, matrix, spectrum[:RANK], vectors
    operator = lx.MatrixLinearOperator(matrix, lx.symmetric_tag)
    pairs = cx.Lanczos(rtol=1e-13)(operator, RANK, key=jax.random.key(seed))
    assert pairs.result == lx.RESULTS.successful
    return spectrum, matrix, pairs.eigenvalues, pairs.eigenvectors


@jax.jit
def condition_number(system, values, vectors, damping, complement):
    """κ(M⁻¹·system), by a dense generalised eigensolve."""
    preconditioner = vectors * (values + damping - complement)[None] @ vectors.T
    factor = jnp.linalg.cholesky(preconditioner + complement * jnp.eye(len(system)))
    half = jsl.solve_triangular(factor, system, lower=True)
    quotients = jnp.linalg.eigvalsh(jsl.solve_triangular(factor, half.T, lower=True))
    return quotients[-1] / quotients[0]


def printed_lemma(spectrum, k, damping):
    return spectrum[k] * (spectrum[k - 1] + damping) / (spectrum[k - 1] * damping)


@pytest.mark.dense
@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("source", ["exact", "lanczos"])
class TestAgainstDenseEigensolves:
    @given(problem=problems())
    def test_the_three_condition_numbers(self, n, source, problem):
        corners, mu, seed = problem
        spectrum, matrix, values, vectors = build(n, corners, seed, source)
        first, kth, after, last = spectrum[[0, RANK - 1, RANK, -1]]
        undamped = max(first / (first + mu), after / mu) / min(
            kth / (kth + mu), last / mu
        )
        damped = matrix + mu * jnp.eye(n)
        for system, complement, formula, options in [
            (matrix, mu, undamped, {"damped": False}),
            (damped, mu, 1 + after / mu, {}),
            (damped, kth + mu, (kth + mu) / (last + mu), {"nystrom": True}),
        ]:
            truth = condition_number(system, values, vectors, mu, complement)
            predicted = cx.predict_pcg(spectrum, RANK, mu, smallest=last, **options)
            np.testing.assert_allclose(formula, truth, rtol=1e-6)
            np.testing.assert_allclose(predicted.condition_number, truth, rtol=1e-6)

    @given(problem=problems())
    def test_the_printed_lemma_holds_just_under_its_two_hypotheses(
        self, n, source, problem
    ):
        corners, mu, seed = problem
        spectrum, matrix, values, vectors = build(n, corners, seed, source)
        first, kth, after, last = spectrum[[0, RANK - 1, RANK, -1]]
        # Small dampings meet both hypotheses, and large ones may fail either.
        for damping in (mu, last / 2, 4 * first):
            slack = np.array(
                [
                    after / damping / (first / (first + damping)),
                    last / damping / (kth / (kth + damping)),
                ]
            )
            truth = condition_number(matrix, values, vectors, damping, damping)
            # A hypothesis that fails leaves the formula short by just its own slack.
            np.testing.assert_allclose(
                printed_lemma(spectrum, RANK, damping) / truth,
                np.prod(np.minimum(slack, 1)),
                rtol=1e-6,
            )

    @given(problem=problems(), nystrom=st.booleans(), digits=st.integers(1, 8))
    def test_pcg_keeps_to_the_bound(self, n, source, problem, nystrom, digits):
        corners, mu, seed = problem
        spectrum, matrix, values, vectors = build(n, corners, seed, source)
        rtol, system = 10.0**-digits, matrix + mu * jnp.eye(n)
        predicted = cx.predict_pcg(
            spectrum, RANK, mu, rtol=rtol, smallest=spectrum[-1], nystrom=nystrom
        )
        x = jax.random.normal(jax.random.key(seed + 1), (n,))
        pieces = system, system @ x, values, vectors, mu
        complement = values[-1] + mu if nystrom else mu
        solution = pcg(*pieces, complement, rtol)
        assert solution.stats["converged"]
        assert int(solution.stats["num_steps"]) <= predicted.residual_steps
        error = iterate(*pieces, complement, predicted.steps.astype(jnp.int32)) - x
        assert error @ system @ error <= rtol**2 * (x @ system @ x)


def inverse(values, vectors, damping, complement):
    low_rank = cx.TruncatedEigenLinearOperator(values, vectors)
    return cx.WoodburyLinearOperator(low_rank, damping, complement=complement).inverse()


@jax.jit
def pcg(system, b, values, vectors, damping, complement, rtol):
    operator = lx.MatrixLinearOperator(system, lx.positive_semidefinite_tag)
    options = {"preconditioner": inverse(values, vectors, damping, complement)}
    return lx.linear_solve(operator, b, cx.PCG(rtol, 0.0, 10**5), options=options)


@jax.jit
def iterate(system, b, values, vectors, damping, complement, steps):
    """PCG's iterate after a traced number of steps."""
    precondition = inverse(values, vectors, damping, complement).mv

    def exact(run):
        return jnp.linalg.norm(run.residual) <= 1e-16 * jnp.linalg.norm(b)

    return conjugate_gradients(lambda v: system @ v, precondition, b, steps, exact).x


@pytest.mark.dense
def test_the_counterexample_to_the_printed_lemma():
    spectrum, damping = jnp.array([100, 10, 1, 0.01]), 0.1
    vectors = jnp.eye(4)[:, :2]
    truth = condition_number(
        jnp.diag(spectrum), spectrum[:2], vectors, damping, damping
    )
    predicted = cx.predict_pcg(spectrum, 2, damping, smallest=0.01, damped=False)
    np.testing.assert_allclose(printed_lemma(spectrum, 2, damping), 10.1)
    np.testing.assert_allclose([truth, predicted.condition_number], 100)


def test_a_singular_system_is_infinitely_ill_conditioned_until_it_is_damped():
    spectrum = np.float32([0, 9.9, 50, 20])
    undamped = cx.predict_pcg(spectrum, 2, 0.1, damped=False)
    assert jax.tree.leaves(undamped) == [np.inf] * 3
    damped = jax.jit(lambda mu: cx.predict_pcg(spectrum, 2, mu))(0.1)
    np.testing.assert_allclose(damped.condition_number, 100, rtol=1e-6)
    assert damped.condition_number.dtype == jnp.float32
    assert float(damped.steps) == np.ceil(5 * np.log(2e6))
    assert float(damped.residual_steps) == np.ceil(5 * np.log(2e6 * 501**0.5))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([3.0, 2.0], 2, 0.1), {}, "top 3"),
        (([3.0, 2.0], 0, 0.1), {}, "`rank`"),
        (([3.0, -2.0], 1, 0.1), {}, "negative"),
        (([3.0, np.nan], 1, 0.1), {}, "not finite"),
        (([3.0, 2.0], 1, 0.0), {}, "no inverse"),
        (([3.0, 2.0], 1, 0.1), {"smallest": 2.5}, "`smallest`"),
    ],
)
def test_bad_input_is_refused(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        cx.predict_pcg(*arguments, **options)
