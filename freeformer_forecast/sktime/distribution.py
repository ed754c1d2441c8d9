"""What `predict_proba` returns."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri
from sktime.base._proba._base import BaseDistribution

from freeformer_forecast.training.windows import Array

SCORES = np.linspace(-4.5, 4.5, 91)
LEVELS = ndtr(SCORES)
WEIGHTS = np.exp(-(SCORES**2) / 2) / np.exp(-(SCORES**2) / 2).sum()


class QuantileDistribution(BaseDistribution):
    """Each cell's marginal distribution, with the forecast's own skew, tails and bounds.

    It has sktime's methods: ``mean``, ``var``, ``ppf``, ``quantile``, ``cdf``, ``pdf``,
    ``log_pdf``, ``energy`` and ``sample``. Cells are sampled independently, so use the
    forecaster's ``predict_samples`` for totals.

    Parameters
    ----------
    values : array of shape (rows, columns, levels)
        The quantiles at ``LEVELS``. Between those, they are linear in the normal score.
    index, columns : pandas.Index
    """

    _tags = {  # noqa: RUF012
        "capabilities:approx": ["mean", "var", "energy", "pdfnorm"],
        "capabilities:exact": ["pdf", "log_pdf", "cdf", "ppf"],
    }

    def __init__(self, values: Array, index: Any = None, columns: Any = None) -> None:
        self.values = values
        super().__init__(index=index, columns=columns)

    def _at(self, cells: pd.DataFrame) -> Array:
        return np.asarray(self.loc[cells.index, cells.columns].values, np.float64)

    def mean(self) -> pd.DataFrame:
        return pd.DataFrame(self.values @ WEIGHTS, self.index, self.columns)

    def var(self) -> pd.DataFrame:
        moves = self.values - (self.values @ WEIGHTS)[..., None]
        return pd.DataFrame(moves**2 @ WEIGHTS, self.index, self.columns)

    def ppf(self, p: pd.DataFrame) -> pd.DataFrame:
        places = np.interp(ndtri(p.to_numpy(np.float64)), SCORES, np.arange(len(SCORES)))
        left, low, high = _segments(self._at(p), np.nan_to_num(places).astype(int))
        return pd.DataFrame(low + (places - left) * (high - low), p.index, p.columns)

    def _scores(self, x: pd.DataFrame) -> tuple[Array, Array]:
        """The normal scores of ``x``, and how fast they rise with it."""
        values, points = self._at(x), x.to_numpy(np.float64)
        left, low, high = _segments(values, (values <= points[..., None]).sum(-1) - 1)
        # A flat end is a bound, beyond which there is nothing.
        is_open, step = high > low, SCORES[1] - SCORES[0]
        slopes = np.divide(step, high - low, out=np.zeros_like(low), where=is_open)
        scores = SCORES[left] + (points - low) * slopes
        return np.where(is_open, scores, np.copysign(np.inf, points - low)), slopes

    def cdf(self, x: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame(ndtr(self._scores(x)[0]), x.index, x.columns)

    def log_pdf(self, x: pd.DataFrame) -> pd.DataFrame:
        scores, slopes = self._scores(x)
        with np.errstate(divide="ignore"):
            logs = np.log(slopes / np.sqrt(2 * np.pi)) - scores**2 / 2
        return pd.DataFrame(logs, x.index, x.columns)

    def pdf(self, x: pd.DataFrame) -> pd.DataFrame:
        return self.log_pdf(x).transform(np.exp)

    def energy(self, x: pd.DataFrame | None = None) -> pd.DataFrame:
        """The mean distance to ``x``, or to an independent draw, summed over the columns."""
        if x is None:
            distances = 2 * self.values @ (WEIGHTS * (2 * WEIGHTS.cumsum() - WEIGHTS - 1))
        else:
            distances = np.abs(self.values - np.asarray(x).reshape(*self.shape, 1)) @ WEIGHTS
        return pd.DataFrame({"energy": distances.sum(1)}, self.index)


def _segments(values: Array, left: Array) -> tuple[Array, Array, Array]:
    """The nearest segments that exist, and the values at their ends."""
    left = left.clip(0, len(SCORES) - 2)
    ends = np.take_along_axis(values, left[..., None] + np.arange(2), -1)
    return left, ends[..., 0], ends[..., 1]
