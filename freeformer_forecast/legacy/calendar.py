"""Daily, weekly and yearly cycles, as Fourier terms over the steps of a window."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

FLAT_GAIN = 8.0


@dataclass(frozen=True)
class Cycles:
    """Rows lie ``step`` "days", "business_days" or "months" apart. Frequencies are per row."""

    unit: str
    step: float
    frequencies: tuple[float, ...] = ()

    @property
    def whole_periods(self) -> list[int]:
        """The day, week or year in steps, of those that are learnt and take a whole number."""
        lengths = {"days": (1, 7), "business_days": (5,), "months": (12,)}[self.unit]
        return [
            round(period)
            for period in (length / self.step for length in lengths)
            if math.isclose(period, round(period))
            and any(math.isclose(period * frequency, 1) for frequency in self.frequencies)
        ]

    def position(self, seconds: Tensor) -> Tensor:
        """The step number of time stamps, given as seconds since 1970."""
        # The divisors are tensors, since an exported graph would round a float to float32.
        units = days = seconds.double() / seconds.new_tensor(86_400, dtype=torch.float64)
        if self.unit == "months":
            units = (days * 12 / 365.2425).round()
        elif self.unit == "business_days":
            units = days - 2 * ((days + 3) / 7).floor()  # 1970 began on a Thursday.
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
        self.register_buffer("roughness_power", torch.tensor(0.5))
        self.when_flat = nn.Parameter(torch.zeros(()))

    def phase(self, position: Tensor) -> Tensor:
        """The cosine and sine of each cycle at ``position``: (batch, 1, waves); 0 for NaN."""
        turns = position[:, None, None] * self.frequencies
        angles = 2 * math.pi * (turns - turns.floor()).to(self.waves.dtype)
        waves = torch.cat([angles.cos(), angles.sin()], -1)
        return waves.where(~waves.isnan(), 0)

    def forward(self, phase: Tensor) -> Tensor:
        """The waves, rotated by each window's phase: (batch, look-back + horizon, waves)."""
        cos, sin = phase.chunk(2, -1)
        a, b = self.waves.T.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def strength(self, window: Tensor, observed: Tensor) -> Tensor:
        """A factor on each window's cycles, from its mean absolute step: (batch, variates, 1)."""
        pairs = observed[..., 1:] & observed[..., :-1]
        steps = (window[..., 1:] - window[..., :-1]).abs() * pairs
        count = pairs.sum(-1, keepdim=True)
        roughness = steps.sum(-1, keepdim=True) / (0.35 * count.clamp(min=1))
        factor = roughness.where(roughness > 0, 1).clamp(max=3) ** self.roughness_power
        return factor.where((roughness > 0) | (count == 0), FLAT_GAIN * self.when_flat)
