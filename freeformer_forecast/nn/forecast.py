"""What the network gives: named parts, the distribution around their sum, and bounds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor


class Spread(NamedTuple):
    """The distribution around a median. The leading axes are (batch, variates)."""

    sides: Tensor
    """(..., 2, steps): a scale below the median and one above it."""
    shape: Tensor
    """(..., 2, levels + 1): in those scales, each quantile's offset and then the mean's."""

    def quantiles(self) -> Tensor:
        """Offsets from the median: (..., steps, levels)."""
        below, above = (self.sides.unsqueeze(-1) * self.shape[..., None, :-1]).unbind(-3)
        return below + above

    def mean(self) -> Tensor:
        """The offset from the median: (..., steps). Its gradient leaves the quantiles alone."""
        return (self.sides.detach() * self.shape[..., -1:]).sum(-2)


@dataclass
class Forecast:
    """In the data's units. Values are (batch, variates, steps) unless noted."""

    parts: dict[str, Tensor]
    """They add up to the median, before the bounds."""
    find_spread: Callable[[], Spread]
    """Called only if `spread` is read, which a median does without."""
    levels: tuple[float, ...]
    """Those of the spread's quantiles."""
    low: Tensor
    high: Tensor
    """The bounds, (batch, variates, 1)."""
    dispersion: Tensor
    """(batch or 1, variates, 1). As counts, the variance is mean + dispersion × mean²."""
    is_mean: bool
    """Whether the point forecast is the mean."""

    @cached_property
    def spread(self) -> Spread:
        return self.find_spread()

    def bounded(self, values: Tensor) -> Tensor:
        """``values`` may have one more axis at the end."""
        low, high = (x[..., None] if values.ndim > 3 else x for x in (self.low, self.high))
        return torch.minimum(torch.maximum(values, low), high)

    def median(self) -> Tensor:
        first, *others = self.parts.values()
        total = sum(others, first)
        if not total.requires_grad:
            return self.bounded(total)
        # Straight through the bounds, so that a forecast outside them can still learn.
        return self.bounded(total.detach()) + (total - total.detach()).nan_to_num()

    def mean(self) -> Tensor:
        return self.bounded(self.median() + self.spread.mean())

    def point(self) -> Tensor:
        return self.mean() if self.is_mean else self.median()

    def at_scores(self, scores: Tensor) -> Tensor:
        """The quantiles at normal ``scores`` (..., count), as (batch, variates, steps, count).

        They are linear in the score between the learned levels, and beyond them.
        """
        offsets = self.spread.quantiles()
        known = normal_scores(self.levels).to(offsets)
        scores = scores.to(offsets).expand(*offsets.shape[:-1], -1)
        left = sum(((scores >= edge).long() for edge in known[2:-1]), (scores >= known[1]).long())
        low, high = offsets.gather(-1, left), offsets.gather(-1, left + 1)
        share = (scores - known[left]) / (known[left + 1] - known[left])
        return self.bounded(self.median().unsqueeze(-1) + low + share * (high - low))

    def quantiles(self, levels: tuple[float, ...]) -> Tensor:
        return self.at_scores(normal_scores(levels))


def normal_scores(levels: tuple[float, ...]) -> Tensor:
    # Levels 0 and 1 have no finite score.
    scores = [NormalDist().inv_cdf(min(max(level, 1e-6), 1 - 1e-6)) for level in levels]
    return torch.tensor(scores, dtype=torch.float64)
