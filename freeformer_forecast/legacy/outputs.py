"""What the network forecasts: a point, quantiles or a distribution, in the data's own units."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _positive(raw: Tensor) -> Tensor:
    """A softplus that is 1 at 0."""
    return F.softplus(raw.float() + math.log(math.e - 1)).to(raw.dtype)


class Output(nn.Module):
    """One value for each step, trained on the absolute error."""

    n_parameters = 1

    def forward(self, raw: Tensor, center: Tensor, scale: Tensor) -> Tensor:
        """Map the network's (..., parameters), location first, to the data's units."""
        return center + scale * raw

    def point(self, parameters: Tensor) -> Tensor:
        return parameters[..., 0]

    def loss(self, parameters: Tensor, target: Tensor, unit: Tensor) -> Tensor:
        """Each value's loss, with errors measured in ``unit``, its series' deviation."""
        return (parameters.squeeze(-1) - target).abs() / unit

    def join(self, chunks: Sequence[Tensor]) -> Tensor:
        """Join the (batch, steps, variates, parameters) of a forecast that was rolled forward.

        Later chunks are widened for the uncertainty of the medians that were fed back: what a
        chunk's squared width grows by, from its first step to its last, is carried on.
        """
        widened = [chunks[0]]
        carried: Tensor | float = 0.0
        for before, chunk in pairwise(chunks):
            earlier, width = ((x[..., -1:] - x[..., :1]).double().square() for x in (before, chunk))
            carried = carried + (earlier[:, -1:] - earlier[:, :1]).clamp(min=0)
            factor = (1 + carried / width).sqrt().where(width > 0, 1).to(chunk.dtype)
            median = self.point(chunk).unsqueeze(-1)
            widened.append(median + (chunk - median) * factor)
        return torch.cat(widened, 1)


class Quantiles(Output):
    """The median, and positive gaps outward from it. ``levels`` are sorted and include 0.5."""

    widening: Tensor
    levels: Tensor
    gaps: Tensor

    def __init__(self, levels: Sequence[float]) -> None:
        super().__init__()
        self.n_parameters = len(levels)
        self.median = list(levels).index(0.5)
        self.register_buffer("widening", torch.ones(()))
        self.register_buffer("levels", torch.tensor(levels), False)
        scores = 0.7 * torch.special.ndtri(self.levels.clamp(1e-4, 1 - 1e-4))
        self.register_buffer("gaps", scores.diff(), False)

    def forward(self, raw: Tensor, center: Tensor, scale: Tensor) -> Tensor:
        location = raw[..., :1]
        gaps = _positive(raw[..., 1:]) * (self.gaps * self.widening)
        heights = torch.cat([torch.zeros_like(location), gaps], -1).cumsum(-1)
        offsets = heights - heights[..., self.median : self.median + 1]
        return center + scale * (location + offsets)

    def point(self, parameters: Tensor) -> Tensor:
        return parameters[..., self.median]

    def loss(self, parameters: Tensor, target: Tensor, unit: Tensor) -> Tensor:
        errors = target.unsqueeze(-1) - parameters
        return (errors.abs() + (2 * self.levels - 1) * errors).mean(-1) / unit


class Gaussian(Output):
    """A mean and a standard deviation."""

    n_parameters = 2
    widening: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("widening", torch.ones(()))

    def forward(self, raw: Tensor, center: Tensor, scale: Tensor) -> Tensor:
        spread = (0.01 + 0.7 * _positive(raw[..., 1:])) * self.widening
        return torch.cat([center + scale * raw[..., :1], scale * spread], -1)

    def loss(self, parameters: Tensor, target: Tensor, unit: Tensor) -> Tensor:
        spread = (parameters[..., 1] / unit).clamp(min=1e-4)
        return self._penalty((parameters[..., 0] - target) / unit / spread) + spread.log()

    def _penalty(self, score: Tensor) -> Tensor:
        return score.square() / 2


class Laplace(Gaussian):
    """A median and a mean absolute deviation."""

    def _penalty(self, score: Tensor) -> Tensor:
        return score.abs()


class Poisson(Output):
    """A rate. Its loss is half the deviance."""

    def forward(self, raw: Tensor, center: Tensor, scale: Tensor) -> Tensor:
        linear = center + scale * raw[..., :1]
        # A smooth max(linear, 0), in a form that does not cancel below 0.
        knee = 0.05 * scale + 1e-3
        above = ((linear.square() + 4 * knee.square()).sqrt() + linear.abs()) / 2
        return above.where(linear > 0, knee.square() / above)

    def loss(self, parameters: Tensor, target: Tensor, unit: Tensor) -> Tensor:
        rate, target = parameters[..., 0].double(), target.double()
        deviance = torch.xlogy(target, target) - target * rate.log() + rate - target
        return deviance / unit.clamp(min=1)


class NegativeBinomial(Poisson):
    """A mean and a dispersion: the variance is mean + dispersion × mean²."""

    n_parameters = 2

    def forward(self, raw: Tensor, center: Tensor, scale: Tensor) -> Tensor:
        mean = super().forward(raw, center, scale)
        excess = 0.5 * scale * _positive(raw[..., 1:])
        return torch.cat([mean, (excess / (mean + 0.1 * scale + 1e-3)).square() + 1e-6], -1)

    def loss(self, parameters: Tensor, target: Tensor, unit: Tensor) -> Tensor:
        mean, dispersion = parameters.double().unbind(-1)
        counts = torch.distributions.NegativeBinomial(
            1 / dispersion, logits=(mean * dispersion).log(), validate_args=False
        )
        return -counts.log_prob(target.double())
