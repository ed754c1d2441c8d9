"""Describe a window of any length by a fixed set of numbers, and list simple forecasts of it.

Nothing here is learned. The decoder reads the features and weighs the forecasts, much as FFORMA
does (Montero-Manso et al., 2020).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.nn.gaps import masked_mean
from freeformer_forecast.nn.indexing import take_steps
from freeformer_forecast.nn.scaling import Window
from freeformer_forecast.tuning import Tuning

N_PROFILES = 7


class Description(NamedTuple):
    """The leading axes are (batch, variates), and all values are in the window's scale."""

    features: Tensor
    levels: Tensor
    """(..., levels): moves away from the last value."""
    slopes: Tensor
    """(..., slopes): moves per step."""
    calendar: Tensor
    """(..., 3, steps): its moves from its mean, last and lowest values."""
    per_size: Tensor
    """(..., 1): one over the calendar's mean deviation."""
    seasons: list[Tensor]
    """For each period in the window, its profiles over the horizon: (..., profiles, steps)."""
    scatter: list[Tensor]
    """For each of those, how much the repeats disagree, as a log ratio: (..., steps)."""


class _Summary(NamedTuple):
    features: Tensor
    levels: Tensor
    slopes: Tensor


class Describer(nn.Module):
    """``periods`` are a short and a long one in steps, with 1 for one that is absent."""

    blocks: Tensor
    steps: Tensor

    def __init__(
        self, lookback: int, steps: Tensor, periods: tuple[int, ...], tuning: Tuning
    ) -> None:
        super().__init__()
        self.tuning = tuning
        self.periods = tuple(period if period <= lookback else 1 for period in periods)
        self.span = min(lookback, max(tuning.spans[-1], self.periods[0]))
        """The steps of the calendar's past that it takes."""
        ages = torch.arange(lookback, 0, -1)
        spans = torch.tensor([*tuning.spans, lookback])
        self.register_buffer("blocks", (ages[:, None] <= spans).float(), False)
        self.register_buffer("steps", steps, False)
        example, _, _ = self._season(Window(*torch.ones(4, 1, 2, dtype=torch.float32)), 2)
        self.season_widths = [part.shape[-1] for part in example]

    def forward(self, window: Window, before: Tensor, ahead: Tensor) -> Description:
        """``before`` and ``ahead`` are the calendar that has left the window, in its scale."""
        seasons = [self._season(window, period) for period in self.periods if period > 1]
        zero, rows = window.values.new_zeros(()), window.values.shape[:-1]
        absent = _Summary(*(zero.expand(*rows, width) for width in self.season_widths))
        summaries = [self._trend(*window[:2]), *(one[0] for one in seasons), absent, absent][:3]
        features, levels, slopes = (torch.cat(parts, -1) for parts in zip(*summaries, strict=True))
        fit, calendar, per_size = self._calendar(window, before, ahead)
        moves = compress(levels), compress(slopes * self.tuning.spans[2])
        return Description(
            torch.cat([features, *moves, fit], -1),
            levels,
            slopes,
            calendar,
            per_size,
            [profiles for _, profiles, _ in seasons],
            [scatter for _, _, scatter in seasons],
        )

    def _calendar(self, window: Window, before: Tensor, ahead: Tensor) -> tuple[Tensor, ...]:
        """How much of the calendar is left in the window, its moves, and one over its size."""
        mean, low = before.mean(-1, keepdim=True), before.amin(-1, keepdim=True)
        size = (before - mean).abs().mean(-1, keepdim=True)
        per_size = 1 / (size + self.tuning.log_floor)
        features = [size.log1p(), (before[..., -1:] - mean) * per_size, (low - mean) * per_size]
        longest = before.shape[-1]
        for span in (*self.tuning.spans[2:4], self.periods[0] + 1, longest):
            values, mask, known = (x[..., -min(span, longest) :] for x in (*window[:2], before))
            values, known = ((x - masked_mean(x, mask)) * mask for x in (values, known))
            slope = (values * known).sum(-1, True) / (known.square().sum(-1, True) + 1)
            features += [slope.clamp(-2, 2), cosine(values, known)]
        moves = ahead.unsqueeze(-2) - torch.stack([mean, before[..., -1:], low], -2)
        return compress(torch.cat(features, -1)), moves, per_size

    def _log(self, sizes: Tensor) -> Tensor:
        return (sizes + self.tuning.log_floor).log() / 2

    def _closeness(self, gaps: Tensor) -> Tensor:
        # The limit keeps out subnormal numbers, which take a processor many times as long.
        return (gaps / -self.tuning.log_floor).clamp(min=-30).exp()

    def _trend(self, values: Tensor, observed: Tensor) -> _Summary:
        """Features, levels and slopes that need no period."""
        recent, spans = self.tuning.recent_steps, self.tuning.spans
        counts = observed @ self.blocks
        means = values @ self.blocks / counts.clamp(min=1)
        # A line through the last value and a block's mean.
        slopes = -2 * means / (counts - 1).clamp(min=1)
        low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)

        tail, mask = (last_steps(part, spans[-1]) for part in (values, observed))
        changes = []
        for lag in (1, *spans[:-2]):
            sizes, pairs = (tail[..., lag:] - tail[..., :-lag]).abs(), mask[..., lag:]
            pairs = pairs * mask[..., :-lag]
            changes += [
                masked_mean(sizes[..., -n:], pairs[..., -n:]) for n in (spans[2], spans[-1])
            ]
        noise = changes[1]
        steps, pairs = tail[..., 1:] - tail[..., :-1], mask[..., 1:] * mask[..., :-1]
        steps = steps * pairs / (noise + self.tuning.log_floor)
        bounded = steps.tanh()
        features = [
            compress(tail[..., -recent:]),
            mask[..., -recent // 2 :],
            compress(steps[..., -recent // 2 :]),
            self._log(torch.cat(changes, -1)),
            counts[..., -3:].log1p() / 3,
            masked_mean(steps.sign(), pairs),
            masked_mean(steps.square(), pairs).log1p(),
            masked_mean(bounded[..., 1:] * bounded[..., :-1], pairs[..., 1:]),
            masked_mean(self._closeness(tail - low), mask),
            masked_mean(self._closeness(high - tail), mask),
            compress(high),
            self._log(masked_mean((values - means[..., -1:]).abs(), observed)),
        ]
        varies = (high > low).to(values.dtype)
        return _Summary(torch.cat(features, -1), torch.cat([means, low, noise, varies], -1), slopes)

    def _season(self, window: Window, period: int) -> tuple[_Summary, Tensor, Tensor]:
        """What the last repeats of a period say, and its profiles and scatter over the horizon."""
        count = min(self.tuning.repeats, window.values.shape[-1] // period)
        # Repeats first, since torch reduces that axis fastest. Three are needed for a median.
        values, mask = (
            last_steps(part, max(count, 3) * period).unflatten(-1, (-1, period)).movedim(-2, 0)
            for part in (window.values, window.observed)
        )
        means = masked_mean(values, mask)
        swings = (values - means) * mask
        usual = masked_mean(swings, mask, 0)
        misses = (swings - usual).abs() * mask
        swings = torch.addcmul(swings, usual, 1 - mask)
        robust, median = _trimmed_mean(swings), _trimmed_mean(swings[-3:])
        smooth = [_circular_mean(robust, reach) for reach in (1, period // 16 + 2)]
        profiles = torch.stack([swings[-1], swings[-2], median, robust, *smooth], -2)

        held = mask.mean(-1, keepdim=True)
        pairs = mask[-1] * mask[-2]
        # The mean move over one period, which no season disturbs.
        drift = masked_mean(values[-1] - values[-2], pairs)
        near = self.periods[0] if period > self.periods[0] > 1 else self.tuning.spans[1]
        levels = [
            means[-1],
            masked_mean(means, held, 0)[0],
            swings[-2][..., -1:],
            robust[..., -1:],
            robust[..., -near:].mean(-1, keepdim=True),
            masked_mean(values[-1][..., -near:], mask[-1][..., -near:]),
        ]
        scatter = _circular_mean(masked_mean(misses, mask, 0)[0], 1)
        typical = scatter.mean(-1, keepdim=True)
        sizes = [
            masked_mean((values[-1] - values[-2] - drift).abs(), pairs),
            masked_mean(misses[-1], mask[-1]),
            masked_mean(misses[-2], mask[-2]),
            masked_mean(misses[-1][..., -near:], mask[-1][..., -near:]),
            typical,
            scatter[..., -1:],
            profiles.abs().mean(-1),
            (robust - smooth[0]).abs().mean(-1, keepdim=True),
        ]
        ahead = (torch.tensor(self.tuning.spans[:-1], device=robust.device) // 2 - 1) % period
        features = [
            self._log(torch.cat(sizes, -1)),
            compress(last_steps(values[-1] - robust - means[-1], 4) * last_steps(mask[-1], 4)),
            compress(last_steps((means * held.sign()).squeeze(-1).movedim(0, -1), 4)),
            compress(take_steps(robust, ahead)),
            cosine(swings[-1] * pairs, swings[-2] * pairs),
            cosine(swings[-1] * mask[-1], usual[0] * mask.sum(0) - swings[-1] * mask[-1]),
            held.sum(0).log1p(),
            held[-1].sign() * math.log(period) / 3,
        ]
        described = torch.cat(features, -1) * held.sum(0).sign()
        profiles = torch.cat([profiles, (scatter - typical).unsqueeze(-2)], -2)
        ratios = self._log(scatter + typical / 4) - self._log(typical)
        phases = (self.steps - 1) % period
        return (
            _Summary(described, torch.cat(levels, -1), drift / period),
            take_steps(profiles, phases),
            take_steps(ratios, phases),
        )


def compress(values: Tensor) -> Tensor:
    """Linear near zero and logarithmic far from it."""
    return values.sign() * values.abs().log1p()


def last_steps(values: Tensor, count: int) -> Tensor:
    """The last ``count`` steps, after zeros if there are fewer."""
    lacking = count - values.shape[-1]
    return F.pad(values, (lacking, 0)) if lacking > 0 else values[..., -count:]


def _trimmed_mean(repeats: Tensor) -> Tensor:
    return (repeats.sum(0) - repeats.amax(0) - repeats.amin(0)) / (len(repeats) - 2)


def _circular_mean(profile: Tensor, reach: int) -> Tensor:
    """The moving average over ``reach`` steps to each side."""
    reach = min(reach, (profile.shape[-1] - 1) // 2)
    sums = torch.cat([last_steps(profile, reach + 1), profile, profile[..., :reach]], -1).cumsum(-1)
    return (sums[..., 2 * reach + 1 :] - sums[..., : profile.shape[-1]]) / (2 * reach + 1)


def cosine(first: Tensor, second: Tensor) -> Tensor:
    # The floor keeps rounding noise from passing for a pattern.
    norms = first.square().sum(-1, keepdim=True) * second.square().sum(-1, keepdim=True)
    return (first * second).sum(-1, keepdim=True) / (norms + 1e-4).sqrt()
