"""The limits of a forecast."""

import torch
from torch import Tensor

from freeformer_forecast.config import Bounds
from freeformer_forecast.nn.columns import Columns
from freeformer_forecast.nn.inputs import Inputs


def limits(bounds: Bounds, inputs: Inputs, columns: Columns) -> tuple[Tensor, Tensor]:
    """The lowest and highest values, (batch, variates, 1). "auto" keeps a series' sign."""
    values = inputs.past_target.mT
    low, high = bounds if isinstance(bounds, tuple) else (None, None)
    lows, highs = (
        values.new_tensor(unset if limit is None else limit).expand_as(values[..., :1])
        for limit, unset in ((low, -torch.inf), (high, torch.inf))
    )
    if bounds == "auto":
        is_signed = columns["is_signed"] | (values.nan_to_num().amin(-1, keepdim=True) < 0)
        if inputs.signed is not None:
            is_signed = is_signed | inputs.signed.unsqueeze(-1)
        lows = lows.where(is_signed, 0)
    return lows, highs
