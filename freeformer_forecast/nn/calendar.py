"""Cycles on the clock, such as the day and the week, as a profile for each column."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from freeformer_forecast.clock import Clock
from freeformer_forecast.config import MAX_LOOKBACK
from freeformer_forecast.tuning import Tuning


@dataclass(frozen=True)
class Cycles:
    """The cycles to learn on a clock.

    Parameters
    ----------
    unit, step
        As in `Clock`.
    frequencies
        Cycles per step.
    """

    unit: str
    step: float
    frequencies: tuple[float, ...] = ()

    def position(self, seconds: Tensor) -> Tensor:
        """The step number of time stamps with no zone, given as seconds since 1970."""
        clock = Clock(self.unit, self.step)
        return clock.positions_from_seconds(seconds, seconds.new_zeros(1))[:, 0]


class Calendar:
    """A cycle's profile has a bin for each step, or 365 if it is very long. They lie end to end."""

    def __init__(
        self, frequencies: tuple[float, ...], harmonics: tuple[int, int] = Tuning.harmonics
    ) -> None:
        self.periods = tuple(1 / frequency for frequency in frequencies)
        self.sizes = [max(1, round(p)) if p <= MAX_LOOKBACK else 365 for p in self.periods]
        counts = (harmonics[bool(rank)] for rank in range(len(self.sizes)))
        self.harmonics = [min(n, size // 2) for n, size in zip(counts, self.sizes, strict=True)]
        self.n_waves = 2 * sum(self.harmonics)

    def _turns(self, position: Tensor) -> list[Tensor]:
        """The share of each cycle that has passed."""
        # Rounding must not push a step that begins a bin into the one before.
        position = position + position.new_tensor(0.25)
        turns = (position / position.new_tensor(period) for period in self.periods)
        return [one - one.floor() for one in turns]

    def bins(self, position: Tensor) -> list[Tensor]:
        """Each step's bin within each cycle. A step with no position gets the first."""
        turns = zip(self._turns(position.nan_to_num()), self.sizes, strict=True)
        return [(one * size).long() for one, size in turns]

    def waves(self, position: Tensor) -> Tensor:
        """The cosine and sine of each cycle's harmonics: (..., waves), and 0 for NaN."""
        turns = [position.unsqueeze(-1)[..., :0].float()]
        for one, count in zip(self._turns(position.unsqueeze(-1)), self.harmonics, strict=True):
            turns.append(one.float() * torch.arange(1, count + 1, device=one.device))
        angles = 2 * math.pi * torch.cat(turns, -1)
        return torch.cat([angles.cos(), angles.sin()], -1).nan_to_num()

    def read(self, profiles: Tensor, position: Tensor) -> list[Tensor]:
        """Each cycle's (batch, variates, time), from profiles (batch, variates, bins)."""
        by_cycle = profiles.split(self.sizes, -1) if self.sizes else ()
        return [
            profile.gather(-1, bins.unsqueeze(1).expand(-1, profiles.shape[1], -1))
            for profile, bins in zip(by_cycle, self.bins(position), strict=True)
        ]
