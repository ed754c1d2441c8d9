"""Bring targets and covariates to a unit scale, and fill their gaps."""

import torch
from torch import Tensor, nn


def fill_gaps(values: Tensor, observed: Tensor, *, causal: bool = False) -> Tensor:
    """Interpolate along the last axis and hold the ends. A row with no value becomes zero.

    With ``causal``, no step takes from a later one: a gap holds the value before it, or zero.
    """
    values = values.where(observed, 0)
    steps = torch.arange(values.shape[-1], device=values.device).expand_as(values)
    seen = observed.long().cumsum(-1)
    # Slot k holds the step of the k-th observation. The missing steps all land in slot 0.
    slots = torch.cat([seen[..., :1], seen], -1).mul(0).scatter(-1, seen * observed, steps)
    before = slots.gather(-1, seen.clamp(min=1))
    if causal:
        return values.gather(-1, before) * (seen > 0)
    after = slots.gather(-1, torch.minimum(seen + 1, seen[..., -1:]).clamp(min=1))
    share = (steps - before).to(values.dtype) / (after - before).clamp(min=1)
    left = values.gather(-1, before)
    return left + share * (values.gather(-1, after) - left)


class WindowNorm(nn.Module):
    """RevIN with no epsilon. Flat and empty windows use ``history``, or else ``fallback``."""

    fallback: Tensor

    def __init__(self, n_variates: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(n_variates, 1))
        self.shift = nn.Parameter(torch.zeros(n_variates, 1))
        self.register_buffer("fallback", torch.zeros(n_variates, 2, dtype=torch.float64))

    def forward(
        self, values: Tensor, observed: Tensor, history: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Z-scores of (batch, variates, time), zero where missing, and their center and scale."""
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        low = values.where(observed, torch.inf).amin(-1, keepdim=True)
        span = values.where(observed, -torch.inf).amax(-1, keepdim=True) - low
        varies = span > 0
        # Map to [0, 1] before float32, so that a small swing on a huge level survives.
        unit = ((values - low) / span.where(varies, 1)).float()
        count = observed.sum(-1, keepdim=True).clamp(min=1)
        mean = unit.where(observed, 0).sum(-1, keepdim=True) / count
        centred = (unit - mean).where(observed, 0)
        deviation = (centred.square().sum(-1, keepdim=True) / count).where(varies, 1).sqrt()

        spare = self.fallback if history is None else self.fallback.where(history.isnan(), history)
        spare_center, spare_scale = spare.to(values.dtype).split(1, dim=-1)
        center = (low + span * mean).where(span >= 0, spare_center)
        scale = (span * deviation).where(varies, spare_scale)
        return (centred / deviation).to(self.gain.dtype), center, scale


class Standardiser(nn.Module):
    """Z-scores (..., columns) by the training statistics, clipped, keeping NaN."""

    mean: Tensor
    inverse_deviation: Tensor

    def __init__(self, n_columns: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(n_columns, dtype=torch.float64))
        self.register_buffer("inverse_deviation", torch.ones(n_columns, dtype=torch.float64))

    def forward(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        precision = torch.promote_types(values.dtype, torch.float32)
        scores = (values - self.mean.to(precision)) * self.inverse_deviation.to(precision)
        return scores.to(dtype).clamp(-10, 10)


def floored_deviation(scores: Tensor) -> Tensor:
    """The deviation of (batch, time, columns) over time, kept above one half."""
    return (scores.var(1, keepdim=True, correction=0) + 0.25).sqrt()


class Drift(nn.Module):
    """Standardises a covariate by each look-back too, in so far as it drifted in training."""

    share: Tensor

    def __init__(self, n_columns: int, lookback: int) -> None:
        super().__init__()
        self.lookback = lookback
        self.register_buffer("share", torch.zeros(n_columns))

    def forward(self, scores: Tensor, *, causal: bool) -> Tensor:
        """Fill the gaps of (batch, time, columns), which start with the look-back, and rescale."""
        scores = fill_gaps(scores.mT, ~scores.mT.isnan(), causal=causal).mT
        past = scores[:, : self.lookback]
        level, scale = past.mean(1, keepdim=True), floored_deviation(past)
        return (scores - self.share * level) / (1 + self.share * (scale - 1))
