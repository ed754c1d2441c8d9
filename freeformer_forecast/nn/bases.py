"""Bases for the look-back window, each as real matrices split into two branches."""

from typing import Any

import numpy as np
import pywt
from numpy.polynomial import chebyshev, laguerre, legendre
from numpy.typing import ArrayLike, NDArray

Matrix = NDArray[np.floating[Any]]

_COMPANIONS = {
    "legendre": legendre.legcompanion,
    "chebyshev": chebyshev.chebcompanion,
    "laguerre": laguerre.lagcompanion,
}


def branch_names(basis: str | ArrayLike, branches: str) -> tuple[str, ...]:
    if branches == "joint":
        return ("joint",)
    is_fourier = isinstance(basis, str) and basis == "fourier"
    return ("real", "imaginary") if is_fourier else ("coarse", "fine")


def basis_matrices(basis: str | ArrayLike, length: int) -> tuple[Matrix, Matrix]:
    """The analysis and synthesis matrices, both (2 branches, coefficients, length).

    A window ``x`` has the coefficients ``analysis[b] @ x``, and is the sum over both branches of
    ``coefficients[b] @ synthesis[b]``. Fourier's branches are the real and the imaginary part. A
    real basis is ordered from coarse to fine, and its branches are the two halves.
    """
    if not isinstance(basis, str):
        matrix: Matrix = np.asarray(basis, dtype=np.float64)
    elif basis == "fourier":
        return _fourier(length)
    else:
        matrix = _polynomial(basis, length) if basis in _COMPANIONS else _wavelet(basis, length)
    return _halves(matrix), _halves(np.linalg.inv(matrix).T)


def _halves(matrix: Matrix) -> Matrix:
    length = len(matrix)
    return np.pad(matrix, ((0, length % 2), (0, 0))).reshape(2, -1, length)


def _fourier(length: int) -> tuple[Matrix, Matrix]:
    spectrum = np.fft.rfft(np.eye(length), axis=0, norm="ortho")
    units = np.eye(len(spectrum))
    waves = [np.fft.irfft(units * part, n=length, norm="ortho") for part in (1, 1j)]
    return np.stack([spectrum.real, spectrum.imag]), np.stack(waves)


def _wavelet(name: str, length: int) -> Matrix:
    """The full periodic wavelet transform, coarsest level first."""
    coarse = np.eye(length)
    details: list[Matrix] = []
    while len(coarse) > 1:
        # An odd row out passes to the next level unchanged, which keeps the matrix square.
        odd = len(coarse) % 2
        smooth, detail = pywt.dwt(coarse[odd:], name, mode="periodization", axis=0)
        coarse = np.concatenate([coarse[:odd], smooth])
        details.insert(0, detail)
    return np.concatenate([coarse, *details])


def _polynomial(name: str, length: int) -> Matrix:
    """The family's polynomials at its Gauss nodes, one node for each step, lowest degree first.

    On evenly spaced nodes a polynomial basis is singular in floating point by length 60. With
    Gauss weights it is orthogonal: the eigenvectors of the symmetric companion matrix.
    """
    _, matrix = np.linalg.eigh(_COMPANIONS[name](np.eye(length + 1)[-1]))
    # An eigenvector's sign is arbitrary. The highest polynomial alternates from node to node.
    matrix *= np.sign(matrix[-1]) * (-1.0) ** np.arange(length)
    # Laguerre's low degrees live at the first nodes, which should be the newest steps.
    return matrix[:, ::-1] if name == "laguerre" else matrix
