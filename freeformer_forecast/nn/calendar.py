"""Cycles on the clock, such as the day and the week, as a profile for each column."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from freeformer_forecast.clock import Clock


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
    """A cycle's profile has a bin for each step. All cycles' bins lie end to end."""

    def __init__(self, frequencies: tuple[float, ...]) -> None:
        self.periods = tuple(1 / frequency for frequency in frequencies)
        self.sizes = [max(1, round(period)) for period in self.periods]
        self.n_waves = 4 * len(self.periods)

    def turns(self, position: Tensor) -> Tensor:
        """The share of each cycle that has passed: (..., cycles). NaN stays NaN."""
        periods = position.new_tensor(self.periods)
        # Rounding must not push a step that begins a bin into the one before.
        turns = (position.unsqueeze(-1) + position.new_tensor(0.25)) / periods
        return turns - turns.floor()

    def bins(self, position: Tensor) -> Tensor:
        """Each step's bin in each cycle: (..., cycles)."""
        sizes = position.new_tensor(self.sizes)
        return (self.turns(position.nan_to_num()) * sizes + sizes.cumsum(0) - sizes).long()

    def waves(self, position: Tensor) -> Tensor:
        """Two harmonics of each cycle: (..., waves), and 0 for NaN."""
        angles = 2 * math.pi * self.turns(position).float()
        angles = torch.cat([angles, 2 * angles], -1)
        return torch.cat([angles.cos(), angles.sin()], -1).nan_to_num()

    def read(self, profiles: Tensor, position: Tensor) -> list[Tensor]:
        """Each cycle's (batch, variates, time), from profiles (batch or 1, variates, bins)."""
        profiles = profiles.expand(position.shape[0], -1, -1)
        is_known = ~position.isnan().unsqueeze(1)
        return [
            profiles.gather(-1, bins.unsqueeze(1).expand(-1, profiles.shape[1], -1)) * is_known
            for bins in self.bins(position).unbind(-1)
        ]
