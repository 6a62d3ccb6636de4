import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

import curvax as cx

KEY = jax.random.key(0)
N = 200
TENS = np.r_[[10.0] * 4, np.linspace(9, 0, N - 4)]
LOW_RANK = np.r_[3.0, 2, 1, np.zeros(N - 3)]
both = pytest.mark.parametrize("solver", [cx.Lanczos, cx.OrthogonalIteration])


def symmetric(matrix):
    return lx.MatrixLinearOperator(jnp.asarray(matrix), lx.symmetric_tag)


def diagonal(values):
    return lx.DiagonalLinearOperator(jnp.asarray(values))


def check(solution, matrix, tolerance=4e-11):
    """Compare with a dense eigensolve. A vector stands for a diagonal matrix."""
    matrix = np.asarray(matrix, float)
    exact = np.sort(matrix) if matrix.ndim == 1 else np.linalg.eigvalsh(matrix)
    values = np.asarray(solution.eigenvalues, float)
    vectors = np.asarray(solution.eigenvectors, float)
    k, allowed = len(values), tolerance * np.abs(exact).max()
    images = matrix[:, None] * vectors if matrix.ndim == 1 else matrix @ vectors
    residuals = np.linalg.norm(images - vectors * values, axis=0)
    assert solution.result == lx.RESULTS.successful
    np.testing.assert_allclose(values, exact[::-1][:k], rtol=0, atol=allowed)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(k), atol=tolerance)
    assert residuals.max() <= allowed
    np.testing.assert_allclose(solution.residual_norms, residuals, atol=allowed / 2)


def laplacian_spectrum(side, dimensions):
    line = 2 - 2 * np.cos(np.pi * np.arange(1, side + 1) / (side + 1))
    return sum(np.meshgrid(*[line] * dimensions)).ravel()


@both
@pytest.mark.slow(but="^Lanczos$")
def test_every_copy_of_a_repeated_eigenvalue_is_found(solver, optimised):
    for seed in range(50):
        check(solver()(diagonal(TENS), 4, key=jax.random.key(seed)), TENS)


@both
@pytest.mark.parametrize(
    ("spectrum", "k"),
    [(np.ones(N), 3), (np.zeros(N), 3), (LOW_RANK, 2), (LOW_RANK, 5), (TENS, 4)],
)
@pytest.mark.slow(but="Lanczos")
def test_breakdown_in_either_precision_and_at_any_scale(solver, spectrum, k):
    check(solver()(diagonal(spectrum), k, key=KEY), spectrum)
    for scale in (1, 1e30, 1e-30):
        scaled = (scale * spectrum).astype(np.float32)
        solution = solver()(diagonal(scaled), k, key=KEY)
        assert solution.eigenvalues.dtype == solution.eigenvectors.dtype == jnp.float32
        check(solution, scaled, 2.5e-5)


@both
@pytest.mark.parametrize("k", [29, 30])
def test_nearly_all_pairs(solver, k, with_spectrum):
    operator = with_spectrum(np.linspace(-3, 2, 30))
    check(solver()(operator, k, key=KEY), operator.matrix)


@given(
    levels=st.lists(st.integers(-20, 20), min_size=1, max_size=40),
    copies=st.integers(1, 7),
    seed=st.integers(0, 1000),
)
@both
def test_indefinite_spectra_with_copies(solver, levels, copies, seed):
    top = np.repeat(levels, copies)[:N].astype(float)
    rest = top.min() - np.linspace(1, 10, N - len(top))
    spectrum = np.random.default_rng(seed).permutation(np.r_[top, rest])
    solution = solver()(diagonal(spectrum), 5, key=jax.random.key(seed))
    check(solution, spectrum)


@pytest.mark.parametrize(
    "spectrum",
    [
        laplacian_spectrum(4096, 1),
        laplacian_spectrum(64, 2),
        laplacian_spectrum(16, 3),
        -laplacian_spectrum(64, 2),
        np.repeat(np.linspace(1, 0, 256), 16),
        np.r_[[2.0] * 17, np.ones(4079)],
        np.r_[100, 50, np.linspace(1, 0, 4094)],
        np.r_[-1.05, -30, np.linspace(1, -1, 4094)],
        np.r_[1 + 1e-9 * np.arange(8), np.linspace(0.99, 0, 4088)],
    ],
)
@pytest.mark.slow(but="[0-3]")
def test_crowded_spectra(spectrum):
    check(cx.Lanczos()(diagonal(spectrum), 20, key=KEY), spectrum)


@pytest.mark.parametrize(
    "options", [{"block_size": 1}, {"basis_size": 16, "vectorise": True}]
)
def test_other_blocks_and_bases(options):
    check(cx.Lanczos(**options)(diagonal(TENS), 4, key=KEY), TENS)


def test_a_decaying_spectrum_takes_few_more_products_than_pairs():
    solution = cx.Lanczos()(diagonal(0.5 ** np.arange(4096)), 20, key=KEY)
    assert solution.num_products <= 40


@both
@pytest.mark.parametrize("name", ["bcsstk03", "gr_30_30"])
@pytest.mark.slow(but="Lanczos")
def test_reference_matrices(solver, name, reference_data):
    sparse = scipy.io.mmread(
        reference_data / "matrices" / f"{name}.mtx", spmatrix=False
    ).astype(float)

    def mv(v):
        return jnp.zeros_like(v).at[sparse.row].add(sparse.data * v[sparse.col])

    structure = jax.ShapeDtypeStruct(sparse.shape[:1], jnp.float64)
    operator = lx.FunctionLinearOperator(mv, structure, lx.symmetric_tag)
    check(solver()(operator, 10, key=KEY), sparse.toarray())


@both
def test_a_warm_start_saves_products_and_cannot_mislead(solver):
    spectrum = np.linspace(1, 0, N)
    solve = lambda start: solver()(diagonal(spectrum), 4, key=KEY, start=start)  # noqa: E731
    cold = solve(None)
    warm = solve(cold.eigenvectors)
    check(warm, spectrum)
    assert warm.num_products < cold.num_products
    for columns in ([1, 2, 3, 4], [0, 1, 2, 4], [50, 60, 70, 80], [0, 0, 0, 0]):
        check(solve(np.eye(N)[:, columns]), spectrum)
    for useless in (0.0, np.nan):
        check(solve(np.full((N, 4), useless)), spectrum)


@both
@pytest.mark.slow(but="Lanczos")
def test_an_unconverged_answer_says_so(solver):
    spectrum = np.linspace(1, 0, N)
    for steps in (1, 12, 20):
        solution = solver(max_steps=steps)(diagonal(spectrum), 4, key=KEY)
        assert solution.result == lx.RESULTS.max_steps_reached
        residuals = (
            spectrum[:, None] - solution.eigenvalues[None]
        ) * solution.eigenvectors
        np.testing.assert_allclose(
            solution.residual_norms, np.linalg.norm(residuals, axis=0), rtol=1e-6
        )
    solution = solver(rtol=1e-20)(diagonal(TENS), 4, key=KEY)
    assert solution.result == lx.RESULTS.stagnation
    np.testing.assert_allclose(solution.eigenvalues, 10, rtol=1e-13)


@both
@pytest.mark.parametrize("n", [10, N])
def test_faulty_operators_are_reported(solver, n):
    matrix = np.random.default_rng(0).normal(size=(n, n))
    assert solver()(symmetric(matrix), 4, key=KEY).result == lx.RESULTS.breakdown
    for bad in (np.nan, np.inf):
        solution = solver()(symmetric(np.diag(np.r_[bad, 1:n])), 4, key=KEY)
        assert solution.result == lx.RESULTS.nonfinite_input


@both
def test_products_are_counted_truly(solver):
    calls = []

    def mv(v):
        jax.debug.callback(calls.append, v[0], ordered=True)
        return TENS * v

    structure = jax.ShapeDtypeStruct((N,), jnp.float64)
    operator = lx.FunctionLinearOperator(mv, structure, lx.symmetric_tag)
    solution = solver(rtol=1e-4)(operator, 5, key=KEY)
    jax.effects_barrier()
    assert solution.num_products == len(calls)


@both
def test_a_gauss_newton_operator_on_a_mixed_pytree(solver):
    def residuals(y, x):
        return jnp.tanh(x @ y["weights"]) * y["gain"].astype(float)

    rng = np.random.default_rng(0)
    y = {"weights": 0.3 * rng.normal(size=(20, 4)), "gain": np.float32(2)}
    operator = cx.GaussNewtonLinearOperator(residuals, y, rng.normal(size=(30, 20)))
    solution = solver()(operator, 3, key=KEY)
    vectors = solution.eigenvectors
    assert (vectors["gain"].shape, vectors["gain"].dtype) == ((3,), jnp.float32)
    flat = np.vstack([vectors["gain"], vectors["weights"].reshape(80, 3)])
    flattened = eqx.tree_at(lambda s: s.eigenvectors, solution, flat)
    check(flattened, operator.as_matrix(), 2.5e-5)
    low_rank = cx.TruncatedEigenLinearOperator(solution.eigenvalues, vectors)
    assert low_rank.in_structure() == operator.in_structure()


@both
def test_bad_input_is_refused(solver):
    operator = diagonal(TENS)
    huge = lx.IdentityLinearOperator(jax.ShapeDtypeStruct((10**8,), jnp.float64))
    for arguments, message in [
        ((operator, 0), "`k` is 0"),
        ((operator, 2.0), "Python integer"),
        ((operator, N + 1), "only 200 eigenvalues"),
        ((lx.MatrixLinearOperator(jnp.ones((3, 4))), 1), "not square"),
        ((lx.MatrixLinearOperator(jnp.eye(3)), 1), "not tagged symmetric"),
        ((jnp.eye(3), 1), "not a lineax operator"),
        ((diagonal(np.ones(3, complex)), 1), "complex"),
        ((huge, 100), "GiB"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            solver()(*arguments, key=KEY)
    with pytest.raises(ValueError, match="`start`"):
        solver()(operator, 2, key=KEY, start=np.ones((2, N)))
    with pytest.raises(ValueError, match="rtol"):
        solver(rtol=-1.0)
    with pytest.raises(ValueError, match="no room to restart"):
        cx.Lanczos(basis_size=5)(operator, 4, key=KEY)
