"""Daily, weekly and yearly cycles, as waves over the steps of a window."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

DAYS_PER_YEAR = 365.2425
# The mean size of a step in a standardised window, for data that is mostly cycles.
TYPICAL_STEP = 0.35
MAX_ROUGHNESS = 3.0
ROUGHNESS_POWER = 0.5
# Adam moves every weight at about one pace, and this one may have to go from 0 to 1.
FLAT_GAIN = 8.0


@dataclass(frozen=True)
class Cycles:
    """A clock that numbers a series' steps, and the frequencies to learn on it.

    Parameters
    ----------
    unit
        "days", "business_days" or "months": what the series counts evenly.
    step
        Units from one row to the next.
    frequencies
        Cycles per step.
    """

    unit: str
    step: float
    frequencies: tuple[float, ...] = ()

    @property
    def whole_periods(self) -> list[int]:
        """The day, week or year in steps, of those that are learnt and take a whole number."""
        lengths = {"days": (1, 7), "business_days": (5,), "months": (12,)}[self.unit]
        periods = (length / self.step for length in lengths)
        return [
            round(period)
            for period in periods
            if math.isclose(period, round(period))
            and any(math.isclose(period * frequency, 1) for frequency in self.frequencies)
        ]

    def position(self, seconds: Tensor) -> Tensor:
        """The step number of time stamps, given as seconds since 1970."""
        days = seconds.double() / seconds.new_tensor(86_400, dtype=torch.float64)
        if self.unit == "months":
            units = (days * 12 / DAYS_PER_YEAR).round()
        elif self.unit == "business_days":
            weekends = ((days + 3) / 7).floor()  # 1970 began on a Thursday.
            units = days - 2 * weekends
        else:
            units = days
        # As a tensor, since an exported graph would round a Python float to float32.
        return units / days.new_tensor(self.step)


class Calendar(nn.Module):
    """Evaluates sums of waves on a window's steps, from the position of its last past step."""

    frequencies: Tensor
    waves: Tensor
    roughness_power: Tensor

    def __init__(self, cycles: Cycles, lookback: int, shift: int, horizon: int) -> None:
        super().__init__()
        frequencies = torch.tensor(cycles.frequencies, dtype=torch.float64)
        steps = torch.cat([torch.arange(1 - lookback, 1), shift + torch.arange(1, horizon + 1)])
        angles = 2 * math.pi * frequencies[:, None] * steps
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("waves", torch.cat([angles.cos(), angles.sin()]).float(), False)
        self.register_buffer("roughness_power", torch.tensor(ROUGHNESS_POWER))
        self.when_flat = nn.Parameter(torch.zeros(()))
        self.lookback = lookback
        self.n_features = len(self.waves)

    def phase(self, position: Tensor) -> Tensor:
        """The cosine and sine of each cycle at ``position``: (batch, 1, features); 0 for NaN."""
        turns = position[:, None, None] * self.frequencies
        angles = 2 * math.pi * (turns - turns.floor()).to(self.waves.dtype)
        waves = torch.cat([angles.cos(), angles.sin()], -1)
        return waves.where(~waves.isnan(), 0)

    def strength(self, window: Tensor, observed: Tensor | None) -> Tensor:
        """A factor on the cycles of each standardised window: (batch, variates, 1).

        A trend or a jump inflates a window's deviation, but not its cycles, nor its typical step.
        A flat window may be a stuck sensor or a night, so its factor is learned.
        """
        steps = (window[..., 1:] - window[..., :-1]).abs()
        count = window.new_full((), self.lookback - 1)
        if observed is not None:
            pairs = observed[..., 1:] & observed[..., :-1]
            steps, count = steps * pairs, pairs.sum(-1, keepdim=True)
        roughness = steps.sum(-1, keepdim=True) / (TYPICAL_STEP * count.clamp(min=1))
        factor = roughness.where(roughness > 0, 1).clamp(max=MAX_ROUGHNESS) ** self.roughness_power
        return factor.where((roughness > 0) | (count == 0), FLAT_GAIN * self.when_flat)

    def forward(self, amplitudes: Tensor, phase: Tensor) -> tuple[Tensor, Tensor]:
        """Map ``amplitudes`` (..., features) to (batch, rows, look-back) and (..., horizon)."""
        # Rotating the amplitudes by the phase lets all windows share one table of waves.
        a, b = amplitudes.chunk(2, -1)
        cos, sin = phase.chunk(2, -1)
        rotated = torch.cat([a * cos + b * sin, b * cos - a * sin], -1)
        return rotated @ self.waves[:, : self.lookback], rotated @ self.waves[:, self.lookback :]

    def features(self, phase: Tensor) -> Tensor:
        """The waves themselves: (batch, look-back + horizon, features)."""
        cos, sin = phase.chunk(2, -1)
        steps = self.waves.T
        swapped = torch.cat(steps.chunk(2, -1)[::-1], -1)
        return torch.addcmul(steps * torch.cat([cos, cos], -1), swapped, torch.cat([-sin, sin], -1))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # In saved formats 1 and 2, the cycles have the same strength in every window.
        state_dict.setdefault(prefix + "roughness_power", torch.zeros(()))
        # Up to format 3, a flat window has them at full strength.
        state_dict.setdefault(prefix + "when_flat", torch.tensor(1 / FLAT_GAIN))
        super()._load_from_state_dict(state_dict, prefix, *rest)
