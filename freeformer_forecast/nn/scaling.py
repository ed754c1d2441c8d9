"""RevIN (Kim et al., 2022): each window loses its level, its scale and by default its spikes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.nn.columns import Columns, ColumnTable
from freeformer_forecast.nn.gaps import fill_gaps, masked_mean, may_hold
from freeformer_forecast.tuning import Tuning

# A prime, so that a cycle's peaks fall into different groups.
_GROUPS = 17


class Window(NamedTuple):
    """A standardised look-back. Every field is (batch, variates, time or 1)."""

    values: Tensor
    observed: Tensor
    """1 or 0."""
    center: Tensor
    scale: Tensor
    """These two are in the data's own units and precision. A flat window's scale is 0."""

    def scaled(self, moves: Tensor) -> Tensor:
        """From the data's units to the window's."""
        return (moves * (1 / self.scale).where(self.scale > 0, 0)).float()

    def or_else(self, usual: Tensor, history: Tensor | None) -> Window:
        """A flat window has no scale, and an empty one no level. Their series' history has."""
        spare = usual if history is None else usual.where(history.isnan(), history)
        level, deviation = spare.to(self.scale).split(1, -1)
        center = self.center.where(~self.center.isnan(), level)
        return self._replace(center=center, scale=self.scale.where(self.scale != 0, deviation))


def highest(values: Tensor, rank: int) -> Tensor:
    """About the ``rank`` highest values, from the peaks of interleaved groups, which is quicker."""
    least = torch.finfo(values.dtype).min
    groups = F.pad(values.nan_to_num(least), (-values.shape[-1] % _GROUPS, 0), value=least)
    return groups.unflatten(-1, (-1, _GROUPS)).amax(-2).topk(rank).values


def without_spikes(values: Tensor, periods: tuple[int, ...], tuning: Tuning) -> Tensor:
    """NaN for values far outside the others along the last axis, unless a period repeats them."""
    lows, highs = -highest(-values, tuning.spike_rank), highest(values, tuning.spike_rank)
    low, high, (passed, newest) = lows[..., -1:], highs[..., -1:], tuning.spike_fences
    # It is NaN for a bulk of one value, as a slow mover's zeros are.
    width = (high - low).where(high > low, torch.nan)
    if not may_hold(torch.maximum(highs - high, low - lows) > passed * width):
        return values
    excess = (values - (low + high) / 2).abs() / width - 0.5
    far = excess > passed
    spikes = far & ((~values.isnan()).sum(-1, keepdim=True) >= tuning.spike_min_rows)
    # A run that reaches the window's end may be the start of something.
    has_passed = (excess <= passed).flip(-1).long().cumsum(-1).flip(-1) > 0
    spikes = spikes & (has_passed | (excess > newest))
    for period in (period for period in periods if 1 < period < values.shape[-1]):
        pairs = (far[..., period:] & far[..., :-period]).long()
        spikes = spikes & (F.pad(pairs, (period, 0)) + F.pad(pairs, (0, period)) == 0)
    return values.masked_fill(spikes, torch.nan)


def _unit_moves(values: Tensor) -> Window:
    """Moves from the last value, within [-1, 1], so that a small swing on a huge level survives.

    The center of a window with no value is NaN.
    """
    present, center = ~values.isnan(), values[..., -1:]
    if may_hold(center.isnan()):
        steps = torch.arange(values.shape[-1], device=values.device)
        center = values.gather(-1, (steps * present).amax(-1, keepdim=True))
    moves = (values - center).nan_to_num()
    reach = moves.abs().amax(-1, keepdim=True)
    return Window((moves / reach.where(reach > 0, 1)).float(), present.float(), center, reach)


class RobustNorm(nn.Module):
    """Centres on the last value and scales by the mean deviation, mostly of the recent steps.

    There is no epsilon, so any scale gives the same result.
    """

    def __init__(self, periods: tuple[int, ...], tuning: Tuning) -> None:
        super().__init__()
        self.periods, self.tuning = periods, tuning

    def forward(self, values: Tensor, columns: Columns | None = None) -> Window:
        """From raw (batch, variates, time)."""
        values = without_spikes(values, self.periods, self.tuning)
        moves, observed, center, reach = _unit_moves(values)

        def deviation(steps: int) -> Tensor:
            part, mask = moves[..., -steps:], observed[..., -steps:]
            return masked_mean((part - masked_mean(part, mask)).abs(), mask)

        recent = deviation(max(self.tuning.recent_steps, self.periods[0]))
        spread = recent.lerp(deviation(values.shape[-1]), self.tuning.old_scale_share)
        return Window(moves / spread.where(spread > 0, 1), observed, center, reach * spread)


class PublishedNorm(nn.Module):
    """The mean and the standard deviation, and then each column's learned gain and shift."""

    def __init__(self, table: ColumnTable) -> None:
        super().__init__()
        table.add("gain", torch.ones(1), trained=True)
        table.add("shift", torch.zeros(1), trained=True)

    def forward(self, values: Tensor, columns: Columns) -> Window:
        moves, observed, center, reach = _unit_moves(values)
        mean = masked_mean(moves, observed)
        variance = masked_mean((moves - mean).square(), observed)
        deviation = variance.where(variance > 0, 1).sqrt()
        gain, shift = columns["gain"], columns["shift"]
        scores = fill_gaps((moves - mean) / deviation, observed > 0) * gain + shift
        scale = reach * deviation / gain
        return Window(scores, observed, center + reach * mean - shift * scale, scale)
