"""What held-out errors taught: how wide intervals are, and how errors move together."""

import numpy as np
import torch
from torch import Tensor, nn

from freeformer_forecast.nn.columns import ColumnTable
from freeformer_forecast.nn.forecast import Spread
from freeformer_forecast.tuning import Tuning


class Calibration(nn.Module):
    """`training.calibration` fills it in."""

    widening: Tensor
    """For each step, a factor on the spread."""
    reshaping: Tensor
    """A linear map on the spread's shape, which scales the gaps between quantiles, and the mean."""
    growth: Tensor
    """The log of the error at 1, 2, 4... times the horizon, over that at the horizon."""
    step_loadings: Tensor
    """(steps, factors) of a Gaussian copula. The table has the columns' loadings."""
    evidence: Tensor
    """About how many independent forecasts all this rests on."""

    def __init__(self, table: ColumnTable, horizon: int, tuning: Tuning) -> None:
        super().__init__()
        self.register_buffer("widening", torch.ones(horizon))
        self.register_buffer("reshaping", torch.eye(len(tuning.levels) + 1))
        self.register_buffer("growth", torch.arange(21) * np.log(2) * tuning.prior_growth)
        loadings = torch.zeros(horizon, tuning.copula_rank)
        loadings[:, 0] = tuning.prior_correlation**0.5
        self.register_buffer("step_loadings", loadings)
        self.register_buffer("evidence", torch.zeros(()))
        table.add("loadings", torch.zeros(tuning.copula_rank))
        table.add("dispersion", torch.zeros(1))

    def forward(self, spread: Spread, scale: Tensor) -> Spread:
        """In the data's units, given the ``scale`` (batch, variates, steps or 1)."""
        sides = spread.sides * self.widening * scale.unsqueeze(-2)
        return Spread(sides, spread.shape.float() @ self.reshaping.float())

    def growth_at(self, multiples: Tensor) -> Tensor:
        """The factor on the last step's spread, at multiples of the horizon."""
        octaves = np.arange(len(self.growth))
        logs = np.interp(multiples.log2().cpu().numpy(), octaves, self.growth.cpu().numpy())
        return torch.from_numpy(logs).exp().to(multiples.device)
