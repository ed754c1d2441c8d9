"""Covariates. Each is projected step by step, so none costs a token of attention."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.nn.analogues import Analogues
from freeformer_forecast.nn.dropout import Dropout
from freeformer_forecast.nn.gates import Gate
from freeformer_forecast.nn.normalisation import Drift, Standardiser, fill_gaps, observed_mask
from freeformer_forecast.nn.products import Linear

STEP_WIDTH = 32
MAX_DRIVERS = 4


def zero_linear(n_inputs: int, n_outputs: int) -> Linear:
    """A linear map that starts with no effect."""
    layer = Linear(n_inputs, n_outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def _without_gaps(values: Tensor, *, causal: bool) -> Tensor:
    observed = observed_mask(values)
    return values if observed is None else fill_gaps(values.mT, observed.mT, causal=causal).mT


class StaticCovariates(nn.Module):
    """Maps (batch, 1 or variates, columns) to a context for the tokens and the head."""

    def __init__(self, n_columns: int, context_width: int) -> None:
        super().__init__()
        self.standardise = Standardiser(n_columns)
        self.embed = nn.Linear(n_columns, STEP_WIDTH)
        self.context = zero_linear(STEP_WIDTH, context_width)

    def forward(self, values: Tensor) -> Tensor:
        scores = self.standardise(values, self.embed.weight.dtype)
        return self.context(F.gelu(self.embed(scores.where(~scores.isnan(), 0))))


class PastCovariates(nn.Module):
    """Mixes the columns into a few drivers, whose past gives a context and a lagged effect."""

    def __init__(
        self, n_columns: int, n_variates: int, lookback: int, horizon: int, context_width: int
    ) -> None:
        super().__init__()
        n_drivers = min(n_columns, MAX_DRIVERS)
        self.standardise = Standardiser(n_columns)
        self.drift = Drift(n_columns, lookback)
        self.drivers = nn.Linear(n_columns, n_drivers, bias=False)
        nn.init.orthogonal_(self.drivers.weight)
        self.summary = nn.Linear(n_drivers * lookback, STEP_WIDTH)
        self.context = zero_linear(STEP_WIDTH, context_width)
        self.lags = nn.Parameter(torch.zeros(n_drivers, lookback, horizon))
        self.loadings = nn.Parameter(torch.full((n_variates, n_drivers), 1 / n_drivers))

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The context (batch, 1, width) and the effect (batch, variates, horizon)."""
        scores = _without_gaps(self.standardise(values, self.lags.dtype), causal=False)
        drivers = self.drivers(self.drift(scores)).mT
        context = self.context(F.gelu(self.summary(drivers.flatten(1)))).unsqueeze(1)
        # The forecast is relative to the window's mean, so the drivers are too.
        lagged = (drivers - drivers.mean(-1, keepdim=True)).transpose(0, 1) @ self.lags
        return context, self.loadings @ lagged.transpose(0, 1)


class StepFeatures(NamedTuple):
    """What the known covariates say: features (batch, time, width), and their usual effect."""

    past: Tensor
    future: Tensor
    effects: tuple[Tensor, Tensor]
    """On the look-back and on the horizon: (batch, variates, time)."""


class FutureCovariates(nn.Module):
    """A small network for each step, over that step's covariates and its place in the calendar.

    A step sees no covariate from a later step, so asking for more steps never changes the earlier
    ones. The features act in three ways: through a fixed effect for each variate, through gates
    that each window sets, which add to the forecast and scale it, and by finding analogues.
    """

    probes: Tensor

    def __init__(
        self,
        n_columns: int,
        n_variates: int,
        lookback: int,
        head_width: int,
        n_outputs: int,
        n_calendar_features: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.lookback = lookback
        mean_and_last = torch.zeros(2, lookback)
        mean_and_last[0], mean_and_last[1, -1] = 1 / lookback, 1
        self.register_buffer("probes", mean_and_last, False)
        self.standardise = Standardiser(n_columns)
        self.drift = Drift(n_columns, lookback)
        # A step sees its own covariates, those of the step before, and those at the origin.
        self.embed = nn.Linear(3 * n_columns + n_calendar_features, STEP_WIDTH)
        columns, waves = self.embed.weight.tensor_split([3 * n_columns], 1)
        nn.init.uniform_(columns, -(n_columns**-0.5), n_columns**-0.5)
        if n_calendar_features:
            nn.init.normal_(waves, std=n_calendar_features**-0.5)
        self.deepen = nn.Linear(STEP_WIDTH, STEP_WIDTH)
        self.effect = zero_linear(STEP_WIDTH, n_variates)
        self.context = zero_linear(3 * STEP_WIDTH, head_width)
        self.gates = Gate(head_width + STEP_WIDTH, (n_outputs + 1) * STEP_WIDTH, bias=False)
        self.analogues = Analogues(STEP_WIDTH, lookback, head_width)
        self.dropout = Dropout(dropout)

    def scores(self, values: Tensor) -> Tensor:
        """Standardise (batch, look-back + horizon, columns), and bridge the gaps."""
        scores = self.standardise(values, self.embed.weight.dtype)
        return self.drift(_without_gaps(scores, causal=True))

    def forward(self, scores: Tensor, waves: Tensor | None) -> StepFeatures:
        """Encode the scores, with the calendar's waves if it has any."""
        previous = torch.cat([scores[:, :1], scores[:, :-1]], 1)
        origin = scores[:, self.lookback - 1 : self.lookback].expand_as(scores)
        inputs = [scores, previous, origin] + ([] if waves is None else [waves])
        past, future = (
            self._encode(torch.cat([x[:, steps] for x in inputs], -1))
            for steps in (slice(self.lookback), slice(self.lookback, None))
        )
        if self.training:
            # A window loses the same features at every step, so its steps stay comparable.
            kept = self.dropout(torch.ones_like(past[:, :1]))
            past, future = past * kept, future * kept
        effect = self.effect.weight
        return StepFeatures(past, future, ((past @ effect.mT).mT, (future @ effect.mT).mT))

    def _encode(self, inputs: Tensor) -> Tensor:
        steps = F.gelu(self.embed(inputs.flatten(0, 1)))
        return (steps + F.gelu(self.deepen(steps))).view(*inputs.shape[:2], STEP_WIDTH)

    def summarise(self, window: Tensor, features: StepFeatures) -> tuple[Tensor, Tensor]:
        """How the window moved with each feature, and a context for the head."""
        # One product also gives the features' mean and last values.
        probes = self.probes.expand(window.shape[0], -1, -1)
        products = torch.cat([window / self.lookback, probes], 1) @ features.past
        response, mean, last = products.split([window.shape[1], 1, 1], 1)
        summary = torch.cat([response, mean.expand_as(response), last.expand_as(response)], -1)
        return response, self.context(summary)

    def adjust(
        self,
        outputs: Tensor,
        hidden: Tensor,
        response: Tensor,
        residual: Tensor,
        features: StepFeatures,
    ) -> Tensor:
        """Apply the gates and the analogues to ``outputs`` (batch, variates, outputs, horizon)."""
        gates = self.gates(torch.cat([hidden, response], -1))
        by_step = gates.reshape(gates.shape[0], -1, STEP_WIDTH) @ features.future.mT
        by_step = by_step.unflatten(1, (outputs.shape[1], -1))
        borrowed = self.analogues(features.past, features.future, residual, hidden)
        center = outputs[:, :, :1] * (1 + by_step[:, :, -1:]) + borrowed.unsqueeze(2)
        return torch.cat([center, outputs[:, :, 1:]], 2) + by_step[:, :, :-1]
