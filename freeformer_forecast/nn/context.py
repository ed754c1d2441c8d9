"""What the hidden vector is told besides the window, and the gates that it sets in return."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.nn.products import Linear


def silent(layer: Linear) -> Linear:
    """The layer with no effect, so that it leaves the starting forecast as it is."""
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


class Context(nn.Module):
    """Maps features (batch, 1 or variates, count) to the hidden vector's width."""

    def __init__(self, n_features: int, width: int) -> None:
        super().__init__()
        self.embed = Linear(n_features, width // 2)
        self.out = silent(Linear(width // 2, width))

    def forward(self, features: list[Tensor], like: Tensor) -> Tensor:
        joined = torch.cat([part.expand(*like.shape[:2], -1).to(like) for part in features], -1)
        return self.out(F.gelu(self.embed(joined)))


class Gates(nn.Module):
    """At each knot, how much more or less of each effect to take, and how it widens the spread."""

    def __init__(self, width: int, n_effects: int, n_knots: int) -> None:
        super().__init__()
        self.weights = silent(Linear(width, 2 * n_effects * n_knots))

    def forward(self, hidden: Tensor, shares: Tensor) -> tuple[Tensor, ...]:
        """Two of (batch, variates, effects, steps)."""
        at_knots = self.weights(hidden).float().unflatten(-1, (-1, len(shares)))
        return (at_knots @ shares / 8).chunk(2, -2)


class Absent(nn.Module):
    """Stands for a part that this network does not have."""

    def __init__(self, result: object = 0.0) -> None:
        super().__init__()
        self.result = result

    def forward(self, *_: object) -> object:
        return self.result
