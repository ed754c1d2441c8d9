"""What is known ahead: the calendar's cycles and the future covariates' effect.

Both are measured in the series' own units, and leave the window before it is scaled. So an event
has its whole effect, whatever the look-back held.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from freeformer_forecast.nn.calendar import Calendar
from freeformer_forecast.nn.columns import Columns, ColumnTable
from freeformer_forecast.nn.covariates import CovariateModel
from freeformer_forecast.nn.gaps import masked_mean
from freeformer_forecast.nn.inputs import Inputs
from freeformer_forecast.nn.scaling import highest
from freeformer_forecast.tuning import Tuning


class Known(NamedTuple):
    """target - floor = (rest - floor + cycles + shift) × exp(log_factor).

    Each is (batch, variates, time).
    """

    cycles: list[Tensor]
    shift: Tensor
    log_factor: Tensor
    floor: Tensor
    """What a factor of 0 leaves: 0, or the lowest value of a column that has been negative."""

    def split(self, lookback: int) -> list[Known]:
        """Over the look-back, and over the horizon. One step stands for all, without covariates."""
        return [
            Known(
                [cycle[..., steps] for cycle in self.cycles],
                *(part[..., steps] if part.shape[-1] > 1 else part for part in self[1:]),
            )
            for steps in (slice(lookback), slice(lookback, None))
        ]

    def calendar(self, steps: int) -> Tensor:
        """The sum of the cycles on the last steps."""
        zeros = self.shift.new_zeros(1, 1, steps)
        return sum((cycle[..., -steps:] for cycle in self.cycles), zeros)


def roughness(values: Tensor, span: int) -> Tensor:
    """The mean size of the last steps of (..., time), without the few that a spike makes."""
    tail = values[..., -span:]
    steps = (tail[..., 1:] - tail[..., :-1]).abs()
    observed, steps = (~steps.isnan()).to(values.dtype), steps.nan_to_num()
    if steps.shape[-1] > 6:
        steps = torch.minimum(steps, highest(steps, steps.shape[-1] // 24 + 3)[..., -1:])
    return masked_mean(steps, observed)


class Exogenous(nn.Module):
    def __init__(
        self,
        table: ColumnTable,
        calendar: Calendar,
        n_covariates: int,
        lookback: int,
        tuning: Tuning,
    ) -> None:
        super().__init__()
        self.calendar, self.span = calendar, tuning.spans[-1]
        self.covariates = CovariateModel(n_covariates, calendar.n_waves, lookback, tuning)
        self.n_covariates, self.least_factor = n_covariates, tuning.least_factor
        table.add("profiles", torch.zeros(sum(calendar.sizes), dtype=torch.float64))
        table.add("effects", torch.zeros(self.covariates.n_basis * bool(n_covariates)))
        table.add("floor", torch.zeros(1, dtype=torch.float64))
        table.add("is_proportional", torch.zeros(1, dtype=torch.bool))
        # The roughness and the values between which a window is of the trained series.
        table.add("usual_roughness", torch.tensor([0, torch.inf], dtype=torch.float64))
        table.add("usual_values", torch.tensor([torch.inf, -torch.inf], dtype=torch.float64))

    def effects(self, inputs: Inputs, columns: Columns) -> Tensor:
        """(batch, variates, time): in the column's units, or as the log of a factor."""
        if inputs.effects is not None:
            return inputs.effects.mT.nan_to_num()
        assert inputs.future_covariates is not None and inputs.position is not None
        basis = self.covariates(inputs.future_covariates, self.calendar.waves(inputs.position))
        return columns["effects"] @ basis.mT

    def forward(self, inputs: Inputs, columns: Columns) -> Known:
        values = inputs.past_target.mT
        shift = log_factor = floor = values.new_zeros(1, 1, 1)
        if not (self.calendar.periods or self.n_covariates):
            return Known([], shift, log_factor, floor)
        # Effects are as fitted while the window is about as rough as in training. Beyond that,
        # the series is a larger or smaller one, or has stuck, and they follow its size.
        rough = roughness(values, self.span)
        least, most = columns["usual_roughness"].to(rough).split(1, -1)
        usual = torch.minimum(torch.maximum(rough, least), most)
        size = (rough / usual).where(usual > 0, 1)
        assert inputs.position is not None
        is_dated = ~inputs.position[:, None, values.shape[-1] - 1, None].isnan()
        profiles = columns["profiles"] if inputs.profiles is None else inputs.profiles
        profiles = profiles.to(size) * (size * is_dated)
        cycles = self.calendar.read(profiles, inputs.position)
        if self.n_covariates:
            effects = self.effects(inputs, columns)
            lowest, highest = columns["usual_values"].split(1, -1)
            is_usual = ((lowest <= values) & (values <= highest)).any(-1, keepdim=True)
            unit = size.where(~is_usual, 1) * ~columns["is_proportional"]
            shift, log_factor = effects * unit, effects.to(unit) * columns["is_proportional"]
            floor = columns["floor"].to(unit)
        return Known(cycles, shift, log_factor, floor)

    def removed(self, past: Known, values: Tensor) -> Tensor:
        """What is left of the look-back (batch, variates, time)."""
        if self.n_covariates:
            # A closed day says nothing about the level.
            factor = past.log_factor.exp()
            factor = factor.where(factor > self.least_factor, torch.nan)
            values = (values - past.floor) / factor + past.floor - past.shift
        for cycle in past.cycles:
            values = values - cycle
        return values

    def restored(self, future: Known, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """The forecast's parts, with one for each cycle and one for the covariates."""
        names = (f"cycle {period:.6g}" for period in self.calendar.periods)
        parts = parts | dict(zip(names, future.cycles, strict=True))
        if self.n_covariates:
            total = sum(parts.values(), future.shift - future.floor)
            parts["covariates"] = future.shift + total * future.log_factor.expm1()
        return parts
