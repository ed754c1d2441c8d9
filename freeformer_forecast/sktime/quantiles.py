"""The quantile levels to train, and any other level from those."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from freeformer_forecast.training.windows import Array


def trained_levels(quantiles: Sequence[float]) -> list[float]:
    """With the median and each level's mirror image, which Darts requires."""
    given = np.ravel(quantiles).astype(float)
    if not ((given > 0) & (given < 1)).all() or (given == 0.5).all():
        raise ValueError(
            "`quantiles` must lie between 0 and 1, with at least one besides 0.5, as in "
            f"[0.1, 0.5, 0.9]. Got {quantiles!r}."
        )
    return np.unique(np.concatenate([given, 1 - given, [0.5]]).round(10)).tolist()


def at_levels(values: Array, levels: Sequence[float], wanted: Sequence[float]) -> Array:
    """Interpolate (..., levels) in normal scores, and continue the outer segments."""
    scores, asked = ndtri(levels), ndtri(np.round(wanted, 10).clip(1e-9, 1 - 1e-9))
    left = (np.searchsorted(scores, asked, side="right") - 1).clip(0, len(scores) - 2)
    share = (asked - scores[left]) / (scores[left + 1] - scores[left])
    low, high = values[..., left], values[..., left + 1]
    return (low + share * (high - low)).astype(values.dtype)
