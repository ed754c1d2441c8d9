"""Static, past and future covariates."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.legacy.normalisation import Drift, Standardiser

WIDTH = 32
GATE_GAIN = 0.3


class StaticCovariates(nn.Module):
    """Maps (batch, 1 or variates, columns) to a context for the tokens and the head."""

    def __init__(self, n_columns: int, context_width: int) -> None:
        super().__init__()
        self.standardise = Standardiser(n_columns)
        self.embed = nn.Linear(n_columns, WIDTH)
        self.context = nn.Linear(WIDTH, context_width, bias=False)

    def forward(self, values: Tensor) -> Tensor:
        scores = self.standardise(values, self.embed.weight.dtype)
        return self.context(F.gelu(self.embed(scores.where(~scores.isnan(), 0))))


class PastCovariates(nn.Module):
    """A low-rank distributed lag: the columns mix into at most four drivers."""

    def __init__(
        self, n_columns: int, n_variates: int, lookback: int, horizon: int, context_width: int
    ) -> None:
        super().__init__()
        n_drivers = min(n_columns, 4)
        self.standardise = Standardiser(n_columns)
        self.drift = Drift(n_columns, lookback)
        self.drivers = nn.Linear(n_columns, n_drivers, bias=False)
        self.summary = nn.Linear(n_drivers * lookback, WIDTH)
        self.context = nn.Linear(WIDTH, context_width, bias=False)
        self.lags = nn.Parameter(torch.zeros(n_drivers, lookback, horizon))
        self.loadings = nn.Parameter(torch.zeros(n_variates, n_drivers))

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The context (batch, 1, width) and the effect (batch, variates, horizon)."""
        scores = self.drift(self.standardise(values, self.lags.dtype), causal=False)
        drivers = self.drivers(scores).mT
        context = self.context(F.gelu(self.summary(drivers.flatten(1)))).unsqueeze(1)
        lagged = (drivers - drivers.mean(-1, keepdim=True)).transpose(0, 1) @ self.lags
        return context, self.loadings @ lagged.transpose(0, 1)


class Analogues(nn.Module):
    """Kernel regression of the first 96 future steps on the last 336 residuals."""

    def __init__(self, lookback: int, head_width: int) -> None:
        super().__init__()
        self.keys = nn.Linear(WIDTH, 16, bias=False)
        self.age = nn.Parameter(torch.zeros(min(lookback, 336)))
        self.gate = nn.Linear(head_width, 1)

    def forward(self, past: Tensor, future: Tensor, residual: Tensor, hidden: Tensor) -> Tensor:
        """What to add to the forecast: (batch, variates, horizon)."""
        keys, queries = self.keys(past[:, -len(self.age) :]), self.keys(future[:, :96])
        # Minus half the squared distance, less the query's own term, which the softmax cancels.
        closeness = queries @ keys.mT - keys.square().sum(-1).unsqueeze(1) / 2
        weights = (closeness / 4 + 3 * self.age).softmax(-1)
        bounded = 2 * (residual[..., -len(self.age) :] / 2).tanh()
        correction = GATE_GAIN * self.gate(hidden) * (bounded @ weights.mT)
        return F.pad(correction, (0, future.shape[1] - queries.shape[1]))


class FutureCovariates(nn.Module):
    """An MLP gives each step features, which act through an effect, gates and analogues."""

    def __init__(
        self,
        n_columns: int,
        n_variates: int,
        lookback: int,
        head_width: int,
        n_outputs: int,
        n_waves: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.lookback = lookback
        self.standardise = Standardiser(n_columns)
        self.drift = Drift(n_columns, lookback)
        self.embed = nn.Linear(3 * n_columns + n_waves, WIDTH)
        self.deepen = nn.Linear(WIDTH, WIDTH)
        self.effect = nn.Linear(WIDTH, n_variates, bias=False)
        self.context = nn.Linear(3 * WIDTH, head_width, bias=False)
        self.gates = nn.Linear(head_width + WIDTH, (n_outputs + 1) * WIDTH, bias=False)
        self.analogues = Analogues(lookback, head_width)
        self.dropout = nn.Dropout1d(dropout)

    def scores(self, values: Tensor) -> Tensor:
        """Standardise (batch, look-back + horizon, columns), and fill the gaps."""
        return self.drift(self.standardise(values, self.embed.weight.dtype), causal=True)

    def forward(self, scores: Tensor, waves: Tensor | None) -> Tensor:
        """Each step's features: (batch, look-back + horizon, width)."""
        previous = torch.cat([scores[:, :1], scores[:, :-1]], 1)
        origin = scores[:, self.lookback - 1 : self.lookback].expand_as(scores)
        inputs = [scores, previous, origin] + ([] if waves is None else [waves])
        steps = F.gelu(self.embed(torch.cat(inputs, -1)))
        # A window loses the same features at every step, so its steps stay comparable.
        return self.dropout((steps + F.gelu(self.deepen(steps))).mT).mT

    def head_context(self, window: Tensor, steps: Tensor) -> Tensor:
        past, response = steps[:, : self.lookback], self._response(window, steps)
        mean, last = (x.expand_as(response) for x in (past.mean(1, keepdim=True), past[:, -1:]))
        return self.context(torch.cat([response, mean, last], -1))

    def adjust(
        self, outputs: Tensor, hidden: Tensor, window: Tensor, residual: Tensor, steps: Tensor
    ) -> Tensor:
        """Apply the gates and the analogues to ``outputs`` (batch, variates, outputs, horizon)."""
        past, future = steps[:, : self.lookback], steps[:, self.lookback :]
        gates = GATE_GAIN * self.gates(torch.cat([hidden, self._response(window, steps)], -1))
        by_step = gates.unflatten(-1, (-1, WIDTH)) @ future.mT.unsqueeze(1)
        correction = self.analogues(past, future, residual, hidden).unsqueeze(2)
        location = outputs[:, :, :1] * (1 + by_step[:, :, -1:]) + correction
        return torch.cat([location, outputs[:, :, 1:]], 2) + by_step[:, :, :-1]

    def _response(self, window: Tensor, steps: Tensor) -> Tensor:
        """Each variate's covariance with each feature: (batch, variates, width)."""
        return window @ steps[:, : self.lookback] / self.lookback
