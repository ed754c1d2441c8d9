"""The published network's parts, in the roles that the default's describer, trunk and head have."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.nn.decoder import Decoded
from freeformer_forecast.nn.dropout import Dropout
from freeformer_forecast.nn.forecast import Spread, normal_scores
from freeformer_forecast.nn.products import Linear


class NoDescriber(nn.Module):
    span = 1

    def forward(self, *_: object) -> None:
        return None


class Activation(nn.Module):
    def forward(self, description: object, context: Tensor) -> Tensor:
        return F.gelu(context)


class DenseHead(Linear):
    """One output for each step. Its errors are taken as normal, and calibration scales them."""

    shape: Tensor

    def __init__(self, width: int, horizon: int, dropout: float, levels: tuple[float, ...]) -> None:
        super().__init__(width, horizon)
        self.dropout = Dropout(dropout)
        scores = F.pad(normal_scores(levels).float(), (0, 1))
        self.register_buffer(
            "shape", torch.stack([scores.clamp(max=0), scores.clamp(min=0)]), False
        )

    def decode(self, hidden: Tensor, *_: object) -> Decoded:
        trend = self.dropout(self(hidden)).float()
        sides = trend.new_full((), 0.5).expand(*trend.shape[:2], 2, trend.shape[2])
        return Decoded(trend, [], 0 * trend, lambda: Spread(sides, self.shape))
