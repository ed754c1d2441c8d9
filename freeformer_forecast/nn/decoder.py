"""Turn a window's hidden vector into weights for its simple forecasts, and into quantiles.

The weights are given at a few steps (knots) and interpolated between them, so neither the look-back
nor the horizon changes a shape. That is what lets one set of starting weights serve all data.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.nn.features import Description
from freeformer_forecast.nn.forecast import Spread
from freeformer_forecast.nn.products import Linear
from freeformer_forecast.nn.scaling import Window
from freeformer_forecast.tuning import Tuning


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
    seasons: Tensor
    """(..., periods, steps)."""
    calendar: Tensor
    """(..., steps): a correction to the calendar's size."""
    spread: Spread

    def parts(self, window: Window, periods: tuple[int, ...]) -> dict[str, Tensor]:
        """In the data's units. The calendar's correction counts toward the shortest period."""
        parts = {"level": window.center + self.trend * window.scale}
        named = zip(periods, self.seasons.unbind(-2), strict=False)
        parts |= {
            f"repeats {period}": season * window.scale for period, season in named if period > 1
        }
        first = f"repeats {periods[0]}" if len(parts) > 1 else "level"
        return parts | {first: parts[first] + self.calendar * window.scale}


class Head(Linear):
    """Its outputs are the distribution's shape, and then one run of weights for each knot."""

    scores: Tensor

    def __init__(self, example: Description, n_knots: int, tuning: Tuning) -> None:
        n_constant = example.levels.shape[-1] + example.slopes.shape[-1]
        self.runs = [n_constant, example.seasons.shape[-2], 3, 2, 2 * example.scatter.shape[-2] + 1]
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
        constant, varying = by_knot.unflatten(-1, (shares.shape[-2], -1)).tensor_split(
            self.runs[:1], -1
        )
        levels, slopes = constant.tensor_split([found.levels.shape[-1]], -1)
        moves = [(levels * found.levels.unsqueeze(-2)), (slopes * found.slopes.unsqueeze(-2))]
        at_knots = torch.cat([*(move.sum(-1, keepdim=True) for move in moves), varying], -1)
        level, slope, seasonal, dated, sides, gains = (at_knots.mT @ shares).split(
            [1, 1, *self.runs[1:]], -2
        )
        ramp = steps / (1 + steps / self.damping)
        seasons = (seasonal * found.seasons).unflatten(-2, (found.scatter.shape[-2], -1)).sum(-2)
        moves, phase = found.calendar.split([3, 1], -2)
        signs = torch.cat([found.scatter, seasons.detach().tanh(), phase], -2)
        by_step = (gains * signs).sum(-2, True)
        # Softplus is exponential for small spreads, and cannot overflow for large ones.
        spread = Spread(F.softplus(sides + by_step), self._shape(shape))
        trend = level.squeeze(-2) + slope.squeeze(-2) * ramp / 4
        return Decoded(trend, seasons, (dated * moves).sum(-2) / 4, spread)

    def _shape(self, raw: Tensor) -> Tensor:
        """Positive gaps outward from the median, so that quantiles never cross."""
        gaps, means = raw.tensor_split([len(self.scores) - 1], -1)
        heights = F.pad((F.softplus(gaps + 0.5) * self.scores.diff()).cumsum(-1), (1, 0))
        middle = len(self.scores) // 2
        offsets = heights - heights[..., middle : middle + 1]
        sides = torch.stack([offsets * (self.scores < 0), offsets * (self.scores > 0)], -2)
        return torch.cat([sides, means.unsqueeze(-1)], -1)
