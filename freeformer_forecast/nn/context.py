"""What the hidden vector is told besides the window."""

import torch
from torch import Tensor, nn

from freeformer_forecast.nn.columns import Columns
from freeformer_forecast.nn.covariates import Past, Standardiser
from freeformer_forecast.nn.gaps import fill_gaps
from freeformer_forecast.nn.products import Linear, silent
from freeformer_forecast.nn.scaling import Window
from freeformer_forecast.tuning import Tuning


class Context(nn.Module):
    """The column, the time of day and week, the past and static covariates, and the gaps."""

    def __init__(
        self,
        n_past: int,
        n_static: int,
        gap_steps: int,
        n_others: int,
        width: int,
        tuning: Tuning,
    ) -> None:
        super().__init__()
        self.n_past, self.gap_steps, self.spans = n_past, gap_steps, tuning.spans
        self.static = Standardiser(n_static, tuning.covariate_limit)
        count = 2 * n_past + n_static + gap_steps + n_others
        layers = (
            [_embedding(count, width // 2), nn.GELU(), silent(width // 2, width)] if count else []
        )
        self.layers = nn.Sequential(*layers)

    def forward(
        self,
        window: Window,
        columns: Columns,
        signs: list[Tensor],
        static: Tensor | None,
        past: Past | None,
    ) -> Tensor | float:
        """(batch, variates, width)."""
        if not self.layers:
            return 0.0
        features = [columns["embedding"], *signs]
        if static is not None:
            features.append(self.static(static).nan_to_num())
        if past is not None:
            scores = fill_gaps(past.scores, ~past.scores.isnan())
            # Relative to the look-back, since a drifting level would only tell the date.
            moves = [scores[..., -span:].mean(-1) - scores.mean(-1) for span in (1, self.spans[2])]
            zeros = scores.new_zeros(scores.shape[0], self.n_past)
            features += [zeros.index_copy(1, past.numbers, move).unsqueeze(1) for move in moves]
        if self.gap_steps:
            features.append(1 - window.observed[..., -self.gap_steps :])
        like, (batch, variates, _) = columns["embedding"], window.values.shape
        return self.layers(
            torch.cat([x.expand(batch, variates, -1).to(like) for x in features], -1)
        )


def _embedding(count: int, width: int) -> Linear:
    """Drawn feature by feature, so that more features leave the earlier ones' weights alone."""
    layer = silent(count, width)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        layer.weight.T.copy_((torch.rand(count, width) - 0.5) / 3)
    return layer
