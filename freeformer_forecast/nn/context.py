"""What the hidden vector is told besides the window."""

import torch
from torch import Tensor, nn

from freeformer_forecast.nn.calendar import Calendar
from freeformer_forecast.nn.columns import Columns
from freeformer_forecast.nn.covariates import Past, Standardiser
from freeformer_forecast.nn.gaps import fill_gaps
from freeformer_forecast.nn.inputs import Inputs
from freeformer_forecast.nn.products import Linear, silent
from freeformer_forecast.nn.scaling import Window
from freeformer_forecast.tuning import Tuning


class Context(nn.Module):
    """The column, the time of day and week, the past and static covariates, and the gaps."""

    def __init__(
        self,
        calendar: Calendar,
        n_past: int,
        n_static: int,
        gap_steps: int,
        n_others: int,
        width: int,
        tuning: Tuning,
    ) -> None:
        super().__init__()
        self.calendar, self.gap_steps, self.spans = calendar, gap_steps, tuning.spans
        self.n_past = n_past
        self.static = Standardiser(n_static, tuning.covariate_limit)
        count = calendar.n_waves + 2 * n_past + n_static + gap_steps + n_others
        layers = (
            [_embedding(count, width // 2), nn.GELU(), silent(width // 2, width)] if count else []
        )
        self.layers = nn.Sequential(*layers)

    def forward(
        self,
        window: Window,
        inputs: Inputs,
        past: Past | None,
        columns: Columns,
        signs: list[Tensor],
    ) -> Tensor | float:
        """(batch, variates, width)."""
        if not self.layers:
            return 0.0
        assert inputs.position is not None
        origin = inputs.position[:, window.values.shape[-1] - 1, None]
        features = [columns["embedding"]]
        if self.calendar.periods:
            features.append(self.calendar.waves(origin))
        features += signs
        if inputs.static_covariates is not None:
            features.append(self.static(inputs.static_covariates).nan_to_num())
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
