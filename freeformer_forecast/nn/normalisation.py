"""Bring targets and covariates to a unit scale, and bridge their gaps."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# In a covariate's deviations. A calm look-back must not blow up the change that follows it.
LEAST_SWING = 0.5


def observed_mask(values: Tensor) -> Tensor | None:
    """Where ``values`` is not NaN, or None if that is known to be everywhere."""
    # An exported or a CUDA graph cannot branch on its input. A sum is the cheapest test for NaN.
    if torch.compiler.is_exporting() or values.is_cuda or values.sum().isnan():
        return ~values.isnan()
    return None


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


class Frame(NamedTuple):
    """Each window's level and spread: (batch, variates, 1), in the data's own precision."""

    center: Tensor
    scale: Tensor
    observed: Tensor | None


class WindowNorm(nn.Module):
    """RevIN: each variate of each window loses its mean and standard deviation.

    There is no epsilon, so the result is the same at any scale. A flat window has no spread, and
    an empty one no level either. They take them from ``history`` or else from ``fallback``.
    """

    fallback: Tensor

    def __init__(self, n_variates: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(n_variates, 1))
        self.shift = nn.Parameter(torch.zeros(n_variates, 1))
        self.register_buffer("fallback", torch.zeros(n_variates, 2, dtype=torch.float64))

    def forward(self, window: Tensor, history: Tensor | None = None) -> tuple[Tensor, Frame]:
        """Standardise (batch, time, variates) to (batch, variates, time), zero where missing.

        ``history`` is (batch, variates, 2): each series' recent mean and deviation, or NaN.
        """
        wide_enough = window.dtype in (torch.float32, torch.float64)
        values = (window if wide_enough else window.float()).mT.contiguous()
        observed = observed_mask(values)
        if observed is None:
            low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
        else:
            low = values.where(observed, torch.inf).amin(-1, keepdim=True)
            high = values.where(observed, -torch.inf).amax(-1, keepdim=True)
        # Map to [0, 1] before float32: a small swing on a huge level survives, and squares fit.
        span = high - low
        varies = span > 0
        unit = ((values - low) / span.where(varies, 1)).float()
        if observed is None:
            mean = unit.mean(-1, keepdim=True)
            centred = unit - mean
            variance = centred.square().mean(-1, keepdim=True)
        else:
            count = observed.sum(-1, keepdim=True).clamp(min=1)
            mean = unit.where(observed, 0).sum(-1, keepdim=True) / count
            centred = (unit - mean).where(observed, 0)
            variance = centred.square().sum(-1, keepdim=True) / count
        deviation = variance.where(varies, 1).sqrt()

        spare = self.fallback if history is None else self.fallback.where(history.isnan(), history)
        spare_center, spare_scale = spare.to(values.dtype).split(1, dim=-1)
        center = (low + span * mean).where(span >= 0, spare_center)
        scale = (span * deviation).where(varies, spare_scale)
        return (centred / deviation).to(self.gain.dtype), Frame(center, scale, observed)

    def apply_affine(self, window: Tensor) -> Tensor:
        return torch.addcmul(self.shift, window, self.gain)

    def undo_affine(self, forecast: Tensor) -> Tensor:
        # The gradient of a division would take four more passes over the forecast.
        return torch.addcmul(-self.shift / self.gain, forecast, self.gain.reciprocal())


class Standardiser(nn.Module):
    """Z-scores covariates with their training statistics.

    Scaling each window would wreck a flag that is zero throughout the look-back.
    """

    # Keeps a value far outside the training range from dragging the forecast with it.
    LIMIT = 10.0
    mean: Tensor
    inverse_deviation: Tensor

    def __init__(self, n_columns: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(n_columns, dtype=torch.float64))
        self.register_buffer("inverse_deviation", torch.ones(n_columns, dtype=torch.float64))

    def calibrate(self, mean: Tensor, deviation: Tensor, *, first: bool) -> None:
        """Take the statistics. A constant column is ignored until a later fit sees it vary."""
        unset = (self.inverse_deviation == 0) | first
        self.mean[unset] = mean[unset]
        self.inverse_deviation[unset] = (1 / deviation).where(deviation > 0, 0)[unset]

    def forward(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Standardise (..., columns), keeping NaN."""
        precision = torch.promote_types(values.dtype, torch.float32)
        scores = (values - self.mean.to(precision)) * self.inverse_deviation.to(precision)
        return scores.to(dtype).clamp(-self.LIMIT, self.LIMIT)


def swing(scores: Tensor) -> Tensor:
    """The deviation of covariates (batch, time, columns) over time, kept away from zero."""
    return (scores.var(1, keepdim=True, correction=0) + LEAST_SWING**2).sqrt()


class Drift(nn.Module):
    """Standardises a covariate by each look-back too, in so far as it drifted in training.

    A trend's level tells the date, which would be learnt by heart and then extrapolated.
    """

    share: Tensor

    def __init__(self, n_columns: int, lookback: int) -> None:
        super().__init__()
        self.lookback = lookback
        self.register_buffer("share", torch.zeros(n_columns))

    def forward(self, scores: Tensor) -> Tensor:
        """Map (batch, time, columns), which start with the look-back and have no gaps."""
        past = scores[:, : self.lookback]
        level, scale = past.mean(1, keepdim=True), swing(past)
        return (scores - self.share * level) / (1 + self.share * (scale - 1))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Up to saved format 6, every covariate keeps its level.
        state_dict.setdefault(prefix + "share", torch.zeros_like(self.share))
        super()._load_from_state_dict(state_dict, prefix, *rest)
