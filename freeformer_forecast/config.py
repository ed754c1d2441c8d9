"""Every hyper-parameter's default and check."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pywt
from numpy.typing import ArrayLike

# Each attention layer holds a variates × variates matrix, and a basis a look-back × look-back one.
MAX_VARIATES = 5_000
MAX_LOOKBACK = 4_096
MAX_HORIZON = 20_000
MAX_FORECAST_STEPS = 1_000_000
# With neither length given.
DEFAULT_HORIZON = 24

POLYNOMIAL_BASES = ("legendre", "chebyshev", "laguerre")
WAVELET_FAMILIES = ("haar", "db", "sym", "coif", "dmey")
ATTENTIONS = ("enhanced", "softmax")
BRANCHES = ("separate", "shared", "joint")
RECIPES = ("auto", "paper")
EFFORTS = ("quick", "standard", "thorough")
POINTS = ("median", "mean")

Bounds = str | tuple[float | None, float | None] | None

PAPER: dict[str, Any] = {
    "d_model": 512,
    "n_heads": 8,
    "n_layers": 2,
    "d_ff": 512,
    "embed_size": 16,
    "dropout": 0.2,
    "additions": False,
    "pretrained": False,
    "bounds": None,
    "calendar": False,
    "recipe": "paper",
    "n_epochs": 30,
    "batch_size": 32,
}
"""The published network and its ETT recipe, as keyword arguments for either estimator."""


def check_count(name: str, value: Any, *, least: int = 1, most: int | None = None) -> int:
    """Return ``value`` as an int, or say why it is no count in the allowed range."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"`{name}` must be an integer, got {value!r}.")
    count = int(value)
    if count < least:
        raise ValueError(f"`{name}` must be at least {least}, got {count}.")
    if most is not None and count > most:
        raise ValueError(f"`{name}` is {count:,}, above the limit of {most:,}. Lower it.")
    return count


def check_choice(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in allowed:
        raise ValueError(f"`{name}` must be one of {list(allowed)}, got {value!r}.")


def check_variates(count: int) -> int:
    if check_count("n_variates", count) > MAX_VARIATES:
        raise ValueError(
            f"The data has {count:,} variates, above the limit of {MAX_VARIATES:,}: attention "
            "learns a weight for every pair. Split the columns into groups, or pass them as a "
            "panel of univariate series."
        )
    return int(count)


def check_heads(d_model: int, n_heads: int) -> None:
    if d_model % n_heads:
        divisors = [heads for heads in range(1, d_model + 1) if d_model % heads == 0]
        raise ValueError(
            f"`d_model` ({d_model}) must be divisible by `n_heads` ({n_heads}). "
            f"With this `d_model`, `n_heads` can be {divisors}."
        )


def _checked_bounds(bounds: Any) -> Bounds:
    if bounds is None or (isinstance(bounds, str) and bounds == "auto"):
        return bounds
    is_pair = isinstance(bounds, tuple | list | np.ndarray) and len(bounds) == 2
    if is_pair and all(limit is None or isinstance(limit, Real) for limit in bounds):
        low, high = (None if limit is None else float(limit) for limit in bounds)
        if (-np.inf if low is None else low) < (np.inf if high is None else high):
            return low, high
    raise ValueError(
        "`bounds` must be 'auto', None, or a lower and a higher limit such as (0, 100) or "
        f"(0, None). Got {bounds!r}."
    )


def _check_basis(basis: str | ArrayLike, lookback: int | None) -> None:
    if isinstance(basis, str):
        wavelets = [name for family in WAVELET_FAMILIES for name in pywt.wavelist(family)]
        if basis not in ("fourier", *POLYNOMIAL_BASES, *wavelets):
            raise ValueError(
                f"Unknown `basis` {basis!r}. Use 'fourier', one of {list(POLYNOMIAL_BASES)}, an "
                "orthogonal PyWavelets name ('haar', 'db4', 'sym5', 'coif2', 'dmey', ...) or an "
                "invertible matrix."
            )
        return
    if lookback is None:
        raise ValueError("A `basis` matrix needs an `input_chunk_length` of its own size.")
    matrix = np.asarray(basis)
    if matrix.shape != (lookback, lookback) or matrix.dtype.kind not in "fiub":
        raise ValueError(
            f"A `basis` matrix must be real and of shape ({lookback}, {lookback}), a row for each "
            f"basis function; got {matrix.dtype} of shape {matrix.shape}."
        )
    # Past this condition number, float32 no longer reconstructs the window.
    if not np.isfinite(matrix).all() or np.linalg.cond(matrix.astype(float)) > 1e5:
        raise ValueError(
            "The `basis` matrix must be finite and invertible, with a condition number below 1e5. "
            "Orthonormalise its rows, with `numpy.linalg.qr` for example."
        )


@dataclass(frozen=True)
class _Config:
    @classmethod
    def pick(cls, arguments: Mapping[str, Any]) -> Self:
        """Build from those of ``arguments`` that are fields."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def _check_counts(self, *names: str, most: int | None = None) -> None:
        # Plain ints, as numpy's would not pass the restricted loaders.
        for name in names:
            object.__setattr__(self, name, check_count(name, getattr(self, name), most=most))


@dataclass(frozen=True)
class NetworkConfig(_Config):
    """The network's size and form. docs/reference.md describes each field."""

    input_chunk_length: int | None = None
    output_chunk_length: int | None = None
    d_model: int = 32
    n_heads: int = 2
    n_layers: int = 1
    d_ff: int | None = None
    embed_size: int = 1
    dropout: float = 0.1
    basis: str | ArrayLike = "fourier"
    attention: str = "enhanced"
    branches: str = "separate"
    additions: bool = True
    pretrained: bool = True
    point: str = "median"
    bounds: Bounds = "auto"

    def __post_init__(self) -> None:
        if self.input_chunk_length is not None:
            self._check_counts("input_chunk_length", most=MAX_LOOKBACK)
        self._check_counts("d_model", "n_heads", "n_layers", "embed_size")
        if self.output_chunk_length is not None:
            self._check_counts("output_chunk_length", most=MAX_HORIZON)
        if self.d_ff is not None:
            self._check_counts("d_ff")
        check_heads(self.d_model, self.n_heads)
        if not isinstance(self.dropout, Real) or not 0 <= self.dropout < 1:
            raise ValueError(f"`dropout` must be at least 0 and below 1, got {self.dropout!r}.")
        object.__setattr__(self, "dropout", float(self.dropout))
        _check_basis(self.basis, self.input_chunk_length)
        check_choice("attention", self.attention, ATTENTIONS)
        check_choice("branches", self.branches, BRANCHES)
        check_choice("additions", self.additions, (True, False))
        check_choice("pretrained", self.pretrained, (True, False))
        check_choice("point", self.point, POINTS)
        object.__setattr__(self, "bounds", _checked_bounds(self.bounds))

    @property
    def horizon(self) -> int:
        if self.output_chunk_length is None and self.input_chunk_length is not None:
            return max(1, self.input_chunk_length // 4)
        return self.output_chunk_length or DEFAULT_HORIZON


@dataclass(frozen=True)
class TrainingConfig(_Config):
    """How the estimators train. docs/reference.md describes each field."""

    n_epochs: int | None = None
    batch_size: int | None = None
    effort: str = "standard"
    recipe: str = "auto"
    calendar: bool = True
    torch_compile: bool = False

    def __post_init__(self) -> None:
        given = [name for name in ("n_epochs", "batch_size") if getattr(self, name) is not None]
        self._check_counts(*given)
        check_choice("effort", self.effort, EFFORTS)
        check_choice("recipe", self.recipe, RECIPES)
        check_choice("calendar", self.calendar, (True, False))
        check_choice("torch_compile", self.torch_compile, (True, False))
