"""Turn a window's hidden vector into weights for its simple forecasts, and into quantiles.

The weights are given at a few steps (knots) and interpolated between them, so neither the look-back
nor the horizon changes a shape. That is what lets one set of starting weights serve all data.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.nn.features import N_PROFILES, Description
from freeformer_forecast.nn.forecast import Spread
from freeformer_forecast.nn.products import Linear
from freeformer_forecast.nn.scaling import Window
from freeformer_forecast.tuning import Tuning

# A knot's weights for the two sides, each period's scatter and season, and the calendar's phase.
_SPREAD_RUNS = [2, 2, 2, 1]


def interpolation(steps: Tensor, knots: tuple[int, ...]) -> Tensor:
    """(knots, steps): each knot's share of each step. Knots that no step needs are left out."""
    count = min(int(np.searchsorted(knots, int(steps.max()))) + 1, len(knots))
    shares = [np.interp(steps.numpy(), knots[:count], one) for one in np.eye(count)]
    return torch.tensor(np.array(shares), dtype=torch.float32)


class Block(nn.Module):
    """A pre-norm residual MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = Linear(width, width), Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.down(F.gelu(self.up(self.norm(hidden))))


class Trunk(nn.Module):
    """Maps a window's features, and any context, to its hidden vector."""

    def __init__(self, n_features: int, width: int) -> None:
        super().__init__()
        self.embed = Linear(n_features, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.norm = nn.LayerNorm(width)

    def forward(self, found: Description, context: Tensor | float = 0.0) -> Tensor:
        return self.norm(
            self.blocks(self.embed(found.features.to(self.norm.weight.dtype)) + context)
        )


class Decoded(NamedTuple):
    trend: Tensor
    """(..., steps)."""
    seasons: list[Tensor]
    """(..., steps) for each period that the window has."""
    calendar: Tensor
    """(..., steps): a correction to the calendar's size."""
    find_spread: Callable[[], Spread]

    def parts(self, window: Window, periods: tuple[int, ...]) -> dict[str, Tensor]:
        """In the data's units. The calendar's correction counts toward the shortest period."""
        parts = {"level": window.center + self.trend * window.scale}
        for period, season in zip(periods, self.seasons, strict=False):
            parts[f"repeats {period}"] = season * window.scale
        first = f"repeats {periods[0]}" if len(parts) > 1 else "level"
        return parts | {first: parts[first] + self.calendar * window.scale}


class Head(Linear):
    """Its outputs are the distribution's shape, and then one run of weights for each knot."""

    scores: Tensor

    def __init__(self, example: Description, n_knots: int, tuning: Tuning) -> None:
        self.runs = [example.levels.shape[-1], example.slopes.shape[-1], N_PROFILES, N_PROFILES]
        self.runs += [example.calendar.shape[-2], sum(_SPREAD_RUNS)]
        self.n_shape, self.damping = len(tuning.levels) + 1, tuning.recent_steps
        super().__init__(tuning.width, self.n_shape + n_knots * sum(self.runs))
        scores = torch.special.ndtri(torch.tensor(tuning.levels, dtype=torch.float32))
        self.register_buffer("scores", scores, False)
        # Untrained, it averages the last few values.
        with torch.no_grad():
            self.weight.mul_(0.01)
            self.bias.zero_()[self.n_shape + 1 :: sum(self.runs)] = 1

    def decode(self, hidden: Tensor, found: Description, shares: Tensor, steps: Tensor) -> Decoded:
        """``shares`` is the ``interpolation`` of ``steps``. Both may have leading axes."""
        shape, by_knot = self(hidden).float().tensor_split([self.n_shape], -1)
        by_knot = by_knot.unflatten(-1, (shares.shape[-2], -1))
        levels, slopes, *seasonal, dated, widths = by_knot.split(self.runs, -1)

        def by_step(at_knots: Tensor) -> Tensor:
            # Packed, this is one product for all tokens.
            return at_knots.mT.contiguous() @ shares

        level, slope = (
            by_step((weights * moves.unsqueeze(-2)).sum(-1, keepdim=True)).squeeze(-2)
            for weights, moves in ((levels, found.levels), (slopes, found.slopes))
        )
        trend = level + slope * (steps / (1 + steps / self.damping) / 4)
        seasons = [
            (by_step(weights) * profiles).sum(-2)
            for weights, profiles in zip(seasonal, found.seasons, strict=False)
        ]
        calendar = (by_step(dated) * found.calendar).sum(-2) / 4

        def spread() -> Spread:
            sides, by_scatter, by_season, by_phase = widths.split(_SPREAD_RUNS, -1)
            signs = [*found.scatter, *(season.detach().tanh() for season in seasons)]
            signs.append((found.calendar[..., 0, :] * found.per_size / 2).tanh())
            by_period = (run[..., : len(seasons)] for run in (by_scatter, by_season))
            gains = by_step(torch.cat([*by_period, by_phase], -1))
            change = (gains * torch.stack(signs, -2)).sum(-2, keepdim=True)
            # Softplus is exponential for small spreads, and cannot overflow for large ones.
            return Spread(F.softplus(by_step(sides) + change), self._shape(shape))

        return Decoded(trend, seasons, calendar, spread)

    def _shape(self, raw: Tensor) -> Tensor:
        """Positive gaps outward from the median, so that quantiles never cross."""
        gaps, means = raw.tensor_split([len(self.scores) - 1], -1)
        heights = F.pad((F.softplus(gaps + 0.5) * self.scores.diff()).cumsum(-1), (1, 0))
        middle = len(self.scores) // 2
        offsets = heights - heights[..., middle : middle + 1]
        sides = torch.stack([offsets * (self.scores < 0), offsets * (self.scores > 0)], -2)
        return torch.cat([sides, means.unsqueeze(-1)], -1)
