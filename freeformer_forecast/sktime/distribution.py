"""What `predict_proba` returns."""

from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri
from skpro.distributions.base import BaseDistribution

from freeformer_forecast.training.windows import Array

SCORES = np.linspace(-4.5, 4.5, 91)
LEVELS = ndtr(SCORES)
WEIGHTS = np.exp(-(SCORES**2) / 2) / np.exp(-(SCORES**2) / 2).sum()


class QuantileDistribution(BaseDistribution):
    """Each cell's marginal distribution, with the forecast's own skew, tails and bounds.

    It has skpro's methods: ``mean``, ``var``, ``ppf``, ``quantile``, ``cdf``, ``pdf``,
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
        "distr:measuretype": "continuous",
        "broadcast_init": "off",
    }

    def __init__(self, values: Array, index: Any = None, columns: Any = None) -> None:
        self.values = values
        super().__init__(index=index, columns=columns)

    def _subset_param(
        self, val: Array, rowidx: Any, colidx: Any, coerce_scalar: bool = False
    ) -> Array:
        values = val if rowidx is None else val[np.atleast_1d(rowidx)]
        values = values if colidx is None else values[:, np.atleast_1d(colidx)]
        return values[0, 0] if coerce_scalar else values

    def _mean(self) -> Array:
        return self.values @ WEIGHTS

    def _var(self) -> Array:
        return (self.values - self._mean()[..., None]) ** 2 @ WEIGHTS

    def _ppf(self, p: Array) -> Array:
        places = np.interp(ndtri(np.asarray(p, np.float64)), SCORES, np.arange(len(SCORES)))
        left, low, high = _segments(self.values, np.nan_to_num(places).astype(int))
        return low + (places - left) * (high - low)

    def _scores(self, x: Array) -> tuple[Array, Array]:
        """The normal scores of ``x``, and how fast they rise with it."""
        points = np.asarray(x, np.float64)
        left, low, high = _segments(self.values, (self.values <= points[..., None]).sum(-1) - 1)
        # A flat end is a bound, beyond which there is nothing.
        is_open, step = high > low, SCORES[1] - SCORES[0]
        slopes = np.divide(step, high - low, out=np.zeros_like(points), where=is_open)
        scores = SCORES[left] + (points - low) * slopes
        return np.where(is_open, scores, np.copysign(np.inf, points - low)), slopes

    def _cdf(self, x: Array) -> Array:
        return ndtr(self._scores(x)[0])

    def _log_pdf(self, x: Array) -> Array:
        scores, slopes = self._scores(x)
        with np.errstate(divide="ignore"):
            return np.log(slopes / np.sqrt(2 * np.pi)) - scores**2 / 2

    def _pdf(self, x: Array) -> Array:
        return np.exp(self._log_pdf(x))

    def _energy_self(self) -> Array:
        """The mean distance between two draws, summed over the columns."""
        return _by_row(2 * self.values @ (WEIGHTS * (2 * WEIGHTS.cumsum() - WEIGHTS - 1)))

    def _energy_x(self, x: Array) -> Array:
        return _by_row(np.abs(self.values - np.asarray(x)[..., None]) @ WEIGHTS)


def _by_row(distances: Array) -> Array:
    return distances.sum(1) if np.ndim(distances) else distances


def _segments(values: Array, left: Array) -> tuple[Array, Array, Array]:
    """The nearest segments that exist, and the values at their ends."""
    left = left.clip(0, len(SCORES) - 2)
    ends = np.take_along_axis(values, left[..., None] + np.arange(2), -1)
    return left, ends[..., 0], ends[..., 1]
