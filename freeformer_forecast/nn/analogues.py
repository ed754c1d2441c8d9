"""Borrow from the past steps that were most like each future step."""

from typing import Any

import torch
from torch import Tensor, nn

from freeformer_forecast.nn.gates import Gate

KEY_WIDTH = 16
# Every pair of steps gets a score, so the steps that take part are capped.
MAX_PAST_STEPS = 336
MAX_FUTURE_STEPS = 96
# In the window's deviations. A spike is not expected to come again.
LARGEST_LOAN = 2.0


class Analogues(nn.Module):
    """Attention from the future steps to the past ones, by the distance between their features.

    A fixed lag would forecast a Monday from a Sunday. This finds the steps with the same hour, kind
    of day and covariates, wherever they are in the window. Each window sets how much to borrow.
    """

    AGE_GAIN = 3.0

    def __init__(self, feature_width: int, lookback: int, head_width: int) -> None:
        super().__init__()
        self.keys = nn.Linear(feature_width, KEY_WIDTH, bias=False)
        nn.init.normal_(self.keys.weight, std=feature_width**-0.5)
        self.age = nn.Parameter(torch.zeros(min(lookback, MAX_PAST_STEPS)))
        self.gate = Gate(head_width, 1)

    def forward(self, past: Tensor, future: Tensor, residual: Tensor, hidden: Tensor) -> Tensor:
        """What to add to the forecast: (batch, variates, horizon).

        ``past`` and ``future`` are (batch, time, features), ``residual`` is what the covariates
        leave unexplained (batch, variates, look-back), and ``hidden`` is (batch, variates, width).
        """
        if past.shape[1] > len(self.age):
            past, residual = past[:, -len(self.age) :], residual[..., -len(self.age) :]
        keys, queries = self.keys(past), self.keys(future[:, :MAX_FUTURE_STEPS])
        # Minus half the squared distance, less the query's own term, which the softmax cancels.
        scale = KEY_WIDTH**-0.5
        offsets = self.AGE_GAIN * self.age - scale / 2 * (keys * keys).sum(-1)
        weights = torch.baddbmm(offsets.unsqueeze(1), scale * queries, keys.mT).softmax(-1)
        bounded = LARGEST_LOAN * (residual / LARGEST_LOAN).tanh()
        borrowed = self.gate(hidden) * (bounded @ weights.mT)
        return nn.functional.pad(borrowed, (0, future.shape[1] - queries.shape[1]))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Saved format 1 has no analogues. Behind a shut gate, any keys will do.
        if not any(name.startswith(prefix) for name in state_dict):
            state_dict |= self.state_dict(prefix=prefix)
            for name, weight in self.gate.named_parameters(prefix + "gate"):
                state_dict[name] = torch.zeros_like(weight)
        super()._load_from_state_dict(state_dict, prefix, *rest)
