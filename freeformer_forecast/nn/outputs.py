"""Ways to read a forecast: as a point, as quantiles, or as a distribution's parameters.

The choice changes nothing in training, so asking for intervals costs no accuracy.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist

import torch
from scipy import stats
from torch import Tensor

from freeformer_forecast.nn.forecast import Forecast


class Output:
    """The point forecast."""

    n_parameters = 1

    def parameters(self, forecast: Forecast) -> Tensor:
        """(batch, variates, steps, parameters)."""
        return forecast.point().unsqueeze(-1)

    def at_scores(self, forecast: Forecast, scores: Tensor) -> Tensor:
        """Turn normal scores (batch, variates, steps, samples) into values."""
        return forecast.at_scores(scores)


class Quantiles(Output):
    """Quantiles at any levels. They never cross."""

    def __init__(self, levels: Sequence[float]) -> None:
        self.levels = tuple(map(float, levels))
        self.n_parameters = len(self.levels)

    def parameters(self, forecast: Forecast) -> Tensor:
        return forecast.quantiles(self.levels)


class _LocationScale(Output):
    """Its 80% interval is as wide as the forecast's own."""

    n_parameters = 2
    unit_width: float

    def location(self, forecast: Forecast) -> Tensor:
        raise NotImplementedError

    def standard_value(self, scores: Tensor) -> Tensor:
        raise NotImplementedError

    def parameters(self, forecast: Forecast) -> Tensor:
        low, high = forecast.quantiles((0.1, 0.9)).unbind(-1)
        return torch.stack([self.location(forecast), (high - low) / self.unit_width], -1)

    def at_scores(self, forecast: Forecast, scores: Tensor) -> Tensor:
        location, scale = self.parameters(forecast).split(1, -1)
        return forecast.bounded(location + scale * self.standard_value(scores))


class Gaussian(_LocationScale):
    """A mean and a standard deviation."""

    unit_width = 2 * NormalDist().inv_cdf(0.9)

    def location(self, forecast: Forecast) -> Tensor:
        return forecast.mean()

    def standard_value(self, scores: Tensor) -> Tensor:
        return scores


class Laplace(_LocationScale):
    """A median and a mean absolute deviation."""

    unit_width = 2 * math.log(5)

    def location(self, forecast: Forecast) -> Tensor:
        return forecast.median()

    def standard_value(self, scores: Tensor) -> Tensor:
        return -scores.sign() * (math.log(2) + torch.special.log_ndtr(-scores.abs()))


class Counts(Output):
    """A distribution over the whole numbers from 0."""

    def distribution(self, *parameters: Tensor) -> stats.rv_discrete:
        raise NotImplementedError

    def parameters(self, forecast: Forecast) -> Tensor:
        return forecast.mean().clamp(min=1e-9).unsqueeze(-1)

    def at_scores(self, forecast: Forecast, scores: Tensor) -> Tensor:
        parameters = self.parameters(forecast)
        counts = self.distribution(*parameters.detach().cpu().double().split(1, -1))
        values = counts.ppf(torch.special.ndtr(scores.cpu().double()).numpy())
        return forecast.bounded(torch.from_numpy(values).to(parameters))


class Poisson(Counts):
    """A rate."""

    def distribution(self, *parameters: Tensor) -> stats.rv_discrete:
        return stats.poisson(parameters[0].numpy())


class NegativeBinomial(Counts):
    """A mean and a dispersion: the variance is mean + dispersion × mean²."""

    n_parameters = 2

    def parameters(self, forecast: Forecast) -> Tensor:
        mean = super().parameters(forecast)
        dispersion = forecast.dispersion.unsqueeze(-1).clamp(min=1e-6).to(mean)
        return torch.cat([mean, dispersion.expand_as(mean)], -1)

    def distribution(self, *parameters: Tensor) -> stats.rv_discrete:
        mean, dispersion = (one.numpy() for one in parameters)
        return stats.nbinom(1 / dispersion, 1 / (1 + mean * dispersion))
