"""Let each window weigh the covariates, its leaders, its usual level and the calendar's waves."""

import torch
from torch import Tensor, nn

from freeformer_forecast.nn.columns import Columns, ColumnTable
from freeformer_forecast.nn.exogenous import Known
from freeformer_forecast.nn.features import compress
from freeformer_forecast.nn.gaps import masked_mean
from freeformer_forecast.nn.products import silent
from freeformer_forecast.nn.scaling import Window
from freeformer_forecast.tuning import Tuning


class Gates(nn.Module):
    """For each knot and effect, a weight in the forecast and one in the spread."""

    shares: Tensor

    def __init__(
        self,
        table: ColumnTable,
        shares: Tensor,
        n_waves: int,
        tuning: Tuning,
        *,
        covariates: bool,
        leaders: bool,
    ) -> None:
        super().__init__()
        self.has_covariates, self.has_leaders, self.recent = (
            covariates,
            leaders,
            tuning.recent_steps,
        )
        n_effects = 1 + 2 * covariates + leaders
        self.n_signs = 3 + 2 * covariates + leaders * len(shares)
        self.runs = [n_waves, n_effects * len(shares)]
        self.register_buffer("shares", shares, False)
        self.weights = silent(tuning.width, sum(self.runs))
        self.widths = silent(tuning.width, self.runs[1])
        # The median and deviation of what the calendar and the covariates leave.
        table.add("usual_rest", torch.zeros(2, dtype=torch.float64))

    def effects(
        self, window: Window, past: Known, future: Known, announced: Tensor, columns: Columns
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each effect's moves over the horizon in the window's scale, and features of them.

        No feature reads a future covariate, so that no step depends on a later one.
        """
        level = masked_mean(window.values, window.observed)
        center = (window.center + level * window.scale).nan_to_num()
        usual, deviation = columns["usual_rest"].to(center).split(1, -1)
        scores = ((center - usual) / deviation).nan_to_num(1e3).clamp(-1e3, 1e3).float()
        # Far from its usual level, a series has shifted or is another one, and will not return.
        nearness = (-(scores / 4).square().square()).exp()
        size = (window.scale / deviation).nan_to_num().clamp(0.01, 100.0).log().float()
        moves, signs = [], [nearness * scores, nearness * size, nearness]
        if self.has_covariates:
            before, after = (
                window.scaled(x.shift + (center - x.floor) * x.log_factor) for x in (past, future)
            )
            mean, gain = before.mean(-1, keepdim=True), _own_gain(window, before)
            moves += [
                gain * (after - before[..., -self.recent :].mean(-1, keepdim=True)),
                after - mean,
            ]
            signs += [compress(before[..., -1:] - mean), compress(gain)]
        if self.has_leaders:
            moves.append(window.scaled(announced))
            means = self.shares / self.shares.sum(-1, keepdim=True).clamp(min=1)
            signs.append(compress(moves[-1] @ means.T.float()))
        return [*moves, nearness * window.scaled(usual - center)], signs

    def forward(self, hidden: Tensor, moves: list[Tensor], waves: Tensor) -> Tensor:
        """What to add to the forecast.

        ``waves`` (batch, 1 + steps, waves) are the calendar's, from the window's last step on.
        """
        amplitudes, at_knots = self.weights(hidden).float().split(self.runs, -1)
        # A gate multiplies a whole effect, so it has to move slowly.
        total = self._weighed(at_knots, moves) + amplitudes @ (waves[:, 1:] - waves[:, :1]).mT
        return total / 8 + moves[0] / 2 if self.has_covariates else total / 8

    def log_width(self, hidden: Tensor, moves: list[Tensor]) -> Tensor:
        """The log of a factor on the spread."""
        return self._weighed(self.widths(hidden).float(), [move.tanh() for move in moves]) / 2

    def _weighed(self, at_knots: Tensor, moves: list[Tensor]) -> Tensor:
        by_effect = at_knots.unflatten(-1, (len(moves), -1)).movedim(-2, 0).contiguous()
        by_step = by_effect @ self.shares.float()
        first, *others = (gain * move for gain, move in zip(by_step, moves, strict=True))
        return sum(others, first)


class NoGates(nn.Module):
    n_signs = 0

    def effects(self, *_: object) -> tuple[list[Tensor], list[Tensor]]:
        return [], []

    def forward(self, hidden: Tensor, *_: object) -> Tensor:
        return torch.zeros_like(hidden[..., :1], dtype=torch.float32)

    log_width = forward


def _own_gain(window: Window, effect: Tensor) -> Tensor:
    """How much more of the effect this window's series shows, as one shop does than another.

    It is a ridge regression of the window's changes on the effect's.
    """
    lag = min(4, effect.shape[-1] - 1) or 1
    pairs = window.observed[..., lag:] * window.observed[..., :-lag]
    changes, terms = ((x[..., lag:] - x[..., :-lag]) * pairs for x in (window.values, effect))
    return (changes * terms).sum(-1, True) / (terms.square().sum(-1, True) + 30)
