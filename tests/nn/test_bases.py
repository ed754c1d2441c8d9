import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.bases import basis_matrices

NAMES = ["fourier", "haar", "db4", "sym5", "coif2", "dmey", "legendre", "chebyshev", "laguerre"]


@pytest.mark.parametrize("basis", NAMES)
@given(length=st.integers(1, 100))
@example(length=719)
@example(length=720)
def test_each_basis_reconstructs_a_window_in_float32(basis, length):
    analysis, synthesis = (matrix.astype(np.float32) for matrix in basis_matrices(basis, length))
    window = np.random.default_rng(0).normal(size=length).astype(np.float32)
    restored = np.einsum("bc,bct->t", analysis @ window, synthesis)
    np.testing.assert_allclose(restored, window, atol=1e-4)


def test_haar_starts_with_the_mean_and_ends_with_neighbours_differences():
    (coarse, fine), _ = basis_matrices("haar", 4)
    np.testing.assert_allclose(coarse, [[0.5] * 4, [0.5, 0.5, -0.5, -0.5]])
    np.testing.assert_allclose(fine * 2**0.5, [[1, -1, 0, 0], [0, 0, 1, -1]])


def test_chebyshev_is_the_cosine_transform():
    from scipy.fft import dct

    analysis, _ = basis_matrices("chebyshev", 10)
    cosines = dct(np.eye(10), axis=0, norm="ortho")
    np.testing.assert_allclose(np.abs(analysis.reshape(10, 10)), np.abs(cosines), atol=1e-12)


def test_a_matrix_that_is_not_orthogonal_is_inverted():
    analysis, synthesis = basis_matrices(np.tril(np.ones((5, 5))), 5)
    np.testing.assert_allclose(np.einsum("bcs,bct->st", analysis, synthesis), np.eye(5), atol=1e-12)


@pytest.mark.parametrize(
    ("basis", "message"),
    [
        ("bior2.2", "Unknown `basis`.*legendre"),
        (np.ones((8, 8)), "invertible"),
        (np.eye(7), r"\(8, 8\)"),
    ],
)
def test_an_unusable_basis_is_refused(basis, message):
    with pytest.raises(ValueError, match=message):
        FreEformer(2, 8, basis=basis)
