"""Let each window take more or less of the covariates' effect and of what leaders announce."""

import torch
from torch import Tensor, nn

from freeformer_forecast.nn.exogenous import Known
from freeformer_forecast.nn.features import compress
from freeformer_forecast.nn.gaps import masked_mean
from freeformer_forecast.nn.products import Linear, silent
from freeformer_forecast.nn.scaling import Window


class Gates(nn.Module):
    """For each knot and effect, a weight in the forecast and one in the spread."""

    shares: Tensor

    def __init__(self, shares: Tensor, width: int, *, covariates: bool, leaders: bool) -> None:
        super().__init__()
        self.has_covariates, self.has_leaders = covariates, leaders
        n_effects = 2 * covariates + leaders
        self.n_signs = n_effects * len(shares) + 2 * covariates
        self.register_buffer("shares", shares, False)
        self.weights = silent(Linear(width, 2 * n_effects * len(shares)))

    def effects(
        self, window: Window, past: Known, future: Known, announced: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each effect's moves over the horizon in the window's scale, and features of them."""
        moves, signs = [], []
        if self.has_covariates:
            level = masked_mean(window.values, window.observed)
            center = (window.center + level * window.scale).nan_to_num()
            before, after = (window.scaled(x.shift + center * x.log_factor) for x in (past, future))
            usual = before.mean(-1, keepdim=True)
            gain = _own_gain(window, before)
            moves += [after - usual, gain * (after - before[..., -24:].mean(-1, keepdim=True))]
            signs += [compress(before[..., -1:] - usual), compress(gain)]
        if self.has_leaders:
            moves.append(window.scaled(announced))
        means = (self.shares / self.shares.sum(-1, keepdim=True).clamp(min=1)).T
        return moves, [*signs, *(compress(move @ means.to(move)) for move in moves)]

    def forward(self, hidden: Tensor, moves: list[Tensor]) -> tuple[Tensor, Tensor]:
        """What to add to the forecast, and the log of a factor on its spread."""
        at_knots = self.weights(hidden).float().unflatten(-1, (-1, len(self.shares)))
        gains, widths = (at_knots @ self.shares.float()).chunk(2, -2)
        effects = torch.stack(moves, -2)
        # A gate multiplies a whole effect, so it has to move slowly.
        own = moves[1] / 2 if self.has_covariates else 0
        return (gains * effects).sum(-2) / 8 + own, (widths * effects.tanh()).sum(-2) / 2


class NoGates(nn.Module):
    n_signs = 0

    def effects(self, *_: object) -> tuple[list[Tensor], list[Tensor]]:
        return [], []

    def forward(self, hidden: Tensor, moves: list[Tensor]) -> tuple[Tensor, Tensor]:
        zeros = torch.zeros_like(hidden[..., :1], dtype=torch.float32)
        return zeros, zeros


def _own_gain(window: Window, effect: Tensor) -> Tensor:
    """How much more of the effect this window's series shows, as one shop does than another.

    It is a ridge regression of the window's changes on the effect's.
    """
    lag = min(4, effect.shape[-1] - 1) or 1
    pairs = window.observed[..., lag:] * window.observed[..., :-lag]
    changes, terms = ((x[..., lag:] - x[..., :-lag]) * pairs for x in (window.values, effect))
    return (changes * terms).sum(-1, True) / (terms.square().sum(-1, True) + 30)
