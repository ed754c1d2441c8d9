"""Covariates: their scaling, and the effect of those that are known in advance."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.nn.gaps import fill_gaps
from freeformer_forecast.tuning import Tuning


class Standardiser(nn.Module):
    """Z-scores covariates with their training statistics, since a window may hold no event."""

    mean: Tensor
    inverse_deviation: Tensor

    def __init__(self, n_columns: int, limit: float) -> None:
        super().__init__()
        self.limit = limit
        self.register_buffer("mean", torch.zeros(n_columns, dtype=torch.float64))
        self.register_buffer("inverse_deviation", torch.ones(n_columns, dtype=torch.float64))

    def forward(self, values: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        """Standardise (..., columns), keeping NaN."""
        scores = (values.double() - self.mean[columns]) * self.inverse_deviation[columns]
        return scores.float().clamp(-self.limit, self.limit)


class Past(NamedTuple):
    """Some of the past covariates."""

    scores: Tensor
    """(batch, columns, recent steps)."""
    numbers: Tensor
    """(columns,): which they are."""


class CovariateModel(nn.Module):
    """Maps each step's future covariates to a basis, whose weights each column holds.

    The basis is the covariates themselves, for exact linear effects, an MLP's hidden layer and
    a constant. A step sees no later covariate. `training.effects` fits it, so it has only buffers.
    """

    used: Tensor
    limits: Tensor
    first: Tensor
    second: Tensor

    def __init__(self, n_columns: int, n_waves: int, lookback: int, tuning: Tuning) -> None:
        super().__init__()
        count, width = min(n_columns, tuning.max_covariates), tuning.covariate_width
        self.spans = [min(span, lookback // 2 + 1) for span in tuning.covariate_spans]
        self.n_linear, self.n_basis = 2 * count, 2 * count + width + 1
        self.standardise = Standardiser(count, tuning.covariate_limit)
        self.register_buffer("used", torch.arange(count))
        self.register_buffer(
            "limits", torch.tensor([[-1.0], [1.0]], dtype=torch.float32).repeat(1, count) * 1e3
        )
        n_inputs = (2 + len(self.spans)) * count + n_waves
        for name, size in (("first", n_inputs), ("second", width)):
            # The last row is the bias.
            weight = torch.randn(size + 1, width, dtype=torch.float32) / (size + 1) ** 0.5
            self.register_buffer(name, weight)

    def features(self, values: Tensor, waves: Tensor) -> tuple[Tensor, Tensor]:
        """The linear terms and the MLP's inputs, from (batch, time, columns) and the waves."""
        scores = self.standardise(values.index_select(-1, self.used)).mT
        observed = ~scores.isnan()
        scores = fill_gaps(scores, observed) * (observed.long().cumsum(-1) > 0)
        # The MLP knows nothing outside the training range. The linear terms extrapolate.
        inside = scores.clamp(self.limits[0].unsqueeze(-1), self.limits[1].unsqueeze(-1))
        means = [_trailing_mean(inside, span) for span in self.spans]
        linear = torch.cat([scores, _before(scores)], 1).mT
        return linear, torch.cat([inside, _before(inside), *means, waves.mT], 1).mT

    def forward(self, values: Tensor, waves: Tensor) -> Tensor:
        """(batch, time, basis)."""
        return self.basis(*self.features(values, waves))

    def basis(self, linear: Tensor, inputs: Tensor) -> Tensor:
        hidden = hidden_layer(inputs, self.first, self.second)
        return F.pad(torch.cat([linear.to(hidden), hidden], -1), (0, 1), value=1)


def hidden_layer(inputs: Tensor, first: Tensor, second: Tensor) -> Tensor:
    hidden = F.silu(F.linear(inputs.to(first.dtype), first[:-1].T, first[-1]))
    return F.silu(F.linear(hidden, second[:-1].T, second[-1])) + hidden


def _before(values: Tensor) -> Tensor:
    return torch.cat([values[..., :1], values[..., :-1]], -1)


def _trailing_mean(values: Tensor, span: int) -> Tensor:
    sums = F.pad(values.double().cumsum(-1), (span, 0))
    counts = torch.arange(1, values.shape[-1] + 1, device=values.device).clamp(max=span)
    return ((sums[..., span:] - sums[..., :-span]) / counts).to(values.dtype)
