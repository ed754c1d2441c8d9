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
from freeformer_forecast.tuning import Tuning


class Known(NamedTuple):
    """target = (rest + cycles + shift) × factor. Each is (batch, variates, time)."""

    cycles: list[Tensor]
    shift: Tensor
    factor: Tensor

    def steps(self, steps: slice) -> "Known":
        cycles = [cycle[..., steps] for cycle in self.cycles]
        shift, factor = (x[..., steps] if x.shape[-1] > 1 else x for x in self[1:])
        return Known(cycles, shift, factor)

    def removed_from(self, values: Tensor, least_factor: float) -> Tensor:
        if self.shift.shape[-1] > 1:
            # A closed day says nothing about the level.
            factor = self.factor.where(self.factor > least_factor, torch.nan)
            values = values / factor - self.shift
        return values - sum(self.cycles[1:], self.cycles[0]) if self.cycles else values


def roughness(values: Tensor, span: int) -> Tensor:
    """The mean size of the last steps of (..., time), without the few that a spike makes."""
    tail = values[..., -span:]
    steps = (tail[..., 1:] - tail[..., :-1]).abs()
    observed, steps = (~steps.isnan()).to(values.dtype), steps.nan_to_num()
    if steps.shape[-1] > 6:
        steps = torch.minimum(steps, steps.topk(steps.shape[-1] // 24 + 3).values[..., -1:])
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
        self.n_covariates = n_covariates
        table.add("profiles", torch.zeros(sum(calendar.sizes), dtype=torch.float64))
        table.add("effects", torch.zeros(self.covariates.n_basis * bool(n_covariates)))
        table.add("effect_unit", torch.zeros(1, dtype=torch.float64))
        table.add("is_proportional", torch.zeros(1, dtype=torch.bool))
        # The roughness and the values between which a window is of the trained series.
        table.add("usual_roughness", torch.tensor([0, torch.inf], dtype=torch.float64))
        table.add("usual_values", torch.tensor([torch.inf, -torch.inf], dtype=torch.float64))

    def effects(self, inputs: Inputs, columns: Columns) -> Tensor:
        """(batch, variates, time): in the column's effect unit, or as the log of a factor."""
        if inputs.effects is not None:
            return inputs.effects.mT
        assert inputs.future_covariates is not None and inputs.position is not None
        basis = self.covariates(inputs.future_covariates, self.calendar.waves(inputs.position))
        return columns["effects"] @ basis.mT.to(columns["effects"].dtype)

    def forward(self, inputs: Inputs, columns: Columns) -> Known:
        values = inputs.past_target.mT
        shift, factor = values.new_zeros(1, 1, 1), values.new_ones(1, 1, 1)
        if not (self.calendar.periods or self.n_covariates):
            return Known([], shift, factor)
        # Effects are as fitted while the window is about as rough as in training. Beyond that,
        # the series is a larger or smaller one, or has stuck, and they follow its size.
        rough = roughness(values, self.span)
        least, most = columns["usual_roughness"].to(rough).split(1, -1)
        usual = torch.minimum(torch.maximum(rough, least), most)
        size = (rough / usual).where(usual > 0, 1)
        assert inputs.position is not None
        cycles = self.calendar.read(columns["profiles"].to(size) * size, inputs.position)
        if self.n_covariates:
            effects = self.effects(inputs, columns).to(values.dtype)
            lowest, highest = columns["usual_values"].split(1, -1)
            is_usual = ((lowest <= values) & (values <= highest)).any(-1, keepdim=True)
            unit = columns["effect_unit"].to(size) * size.where(~is_usual, 1)
            shift, factor = effects * unit, (effects * columns["is_proportional"]).exp()
        return Known(cycles, shift, factor)
