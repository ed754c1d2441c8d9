"""What the network forecasts: a point, quantiles or a distribution, in the data's own units."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Spreads below this share of a series' deviation count as this share, which bounds a likelihood.
MIN_SPREAD = 1e-2
SOFTPLUS_OF_ONE = math.log(math.e - 1)
# The intervals by which a distribution's spread is judged.
COVERAGES = (0.8, 0.95)


def _positive(raw: Tensor) -> Tensor:
    """Positive, and 1 where the untrained network gives 0."""
    return F.softplus(raw.float() + SOFTPLUS_OF_ONE).to(raw.dtype)


def inverse_softplus(positive: Tensor) -> Tensor:
    return positive + (-(-positive).expm1()).log()


class Output(nn.Module):
    """One value for each step, trained on the absolute error."""

    n_parameters = 1
    may_hedge = True

    def forward(self, raw: Tensor, center: Tensor, scale: Tensor) -> Tensor:
        """Map the network's (..., parameters), location first, to the data's units."""
        return torch.addcmul(center, raw, scale)

    def point(self, parameters: Tensor) -> Tensor:
        return parameters[..., 0]

    def moved(self, parameters: Tensor, point: Tensor) -> Tensor:
        """The same spread around another point."""
        return torch.cat([point.unsqueeze(-1), parameters[..., 1:]], -1)

    def loss(self, parameters: Tensor, target: Tensor, unit: Tensor) -> Tensor:
        """Each value's loss, with errors measured in ``unit``."""
        return (parameters.squeeze(-1) - target).abs() / unit


class Spread(Output):
    """An output whose intervals can be scaled about their centre after training."""

    widening: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("widening", torch.ones(()))

    def intervals(self, parameters: Tensor) -> dict[float, tuple[Tensor, Tensor]]:
        """For some central intervals by their coverage, how far each reaches down and up."""
        raise NotImplementedError

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # In saved formats 1 to 3, only quantiles are widened.
        state_dict.setdefault(prefix + "widening", torch.ones(()))
        super()._load_from_state_dict(state_dict, prefix, *rest)


class Quantiles(Spread):
    """The median, and positive gaps outward from it, so that quantiles never cross."""

    levels: Tensor
    gaps: Tensor

    def __init__(self, levels: Sequence[float]) -> None:
        super().__init__()
        self.n_parameters = len(levels)
        self.median = list(levels).index(0.5)
        self.register_buffer("levels", torch.tensor(levels), False)
        # Start as a normal error of 0.7 window deviations. Levels 0 and 1 have no finite score.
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

    def moved(self, parameters: Tensor, point: Tensor) -> Tensor:
        return parameters + (point - self.point(parameters)).unsqueeze(-1)

    def loss(self, parameters: Tensor, target: Tensor, unit: Tensor) -> Tensor:
        errors = target.unsqueeze(-1) - parameters
        return (errors.abs() + (2 * self.levels - 1) * errors).mean(-1) / unit

    def intervals(self, parameters: Tensor) -> dict[float, tuple[Tensor, Tensor]]:
        reach = (parameters - self.point(parameters).unsqueeze(-1)).abs()
        lower = enumerate(self.levels[: self.median].tolist())
        return {1 - 2 * level: (reach[..., rank], reach[..., -1 - rank]) for rank, level in lower}


class Gaussian(Spread):
    """A mean and a standard deviation."""

    n_parameters = 2

    def forward(self, raw: Tensor, center: Tensor, scale: Tensor) -> Tensor:
        spread = (MIN_SPREAD + 0.7 * _positive(raw[..., 1:])) * self.widening
        return torch.cat([center + scale * raw[..., :1], scale * spread], -1)

    def loss(self, parameters: Tensor, target: Tensor, unit: Tensor) -> Tensor:
        spread = (parameters[..., 1] / unit).clamp(min=MIN_SPREAD**2)
        return self.penalty((parameters[..., 0] - target) / unit / spread) + spread.log()

    def penalty(self, score: Tensor) -> Tensor:
        return score.square() / 2

    def score_within(self, coverage: float) -> float:
        return NormalDist().inv_cdf((1 + coverage) / 2)

    def intervals(self, parameters: Tensor) -> dict[float, tuple[Tensor, Tensor]]:
        reaches = {share: parameters[..., 1] * self.score_within(share) for share in COVERAGES}
        return {share: (reach, reach) for share, reach in reaches.items()}


class Laplace(Gaussian):
    """A median and a mean absolute deviation."""

    def penalty(self, score: Tensor) -> Tensor:
        return score.abs()

    def score_within(self, coverage: float) -> float:
        return -math.log1p(-coverage)


class Poisson(Output):
    """A rate. Its loss is half the deviance, which is zero for a perfect forecast."""

    # The hedge's regression aims at the median, which for rare events is zero.
    may_hedge = False

    def forward(self, raw: Tensor, center: Tensor, scale: Tensor) -> Tensor:
        linear = center + scale * raw[..., :1]
        # A smooth max(linear, 0) whose gradient fades slowly. This form does not cancel below 0.
        knee = 0.05 * scale + 1e-3
        above = ((linear.square() + 4 * knee.square()).sqrt() + linear.abs()) / 2
        return above.where(linear > 0, knee.square() / above)

    def loss(self, parameters: Tensor, target: Tensor, unit: Tensor) -> Tensor:
        rate, target = parameters[..., 0].double(), target.double()
        deviance = torch.xlogy(target, target) - target * rate.log() + rate - target
        # Counts that vary more than a Poisson's would otherwise drown the other series.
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
