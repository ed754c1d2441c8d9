"""How far a forecast relies on what training taught the network."""

from typing import NamedTuple

import torch
from torch import Tensor

# In the window's deviations, for a value that has held throughout the look-back.
PULL_REACH = 0.5
# The pull fades to nothing at this many times its reach.
PULL_FADE = 3.0


class Hedge(NamedTuple):
    """Three shares between 0 and 1. At their defaults, the forecast is the network's own.

    Parameters
    ----------
    trust
        The network's share of the forecast. Its start, a regression, has the rest.
    asymmetry
        How much counts of the difference that the network makes between rises and falls. Below 1,
        each window also passes through it upside down.
    pull
        How strongly a value that has stopped changing draws the forecasts near it.
    """

    trust: float = 1.0
    asymmetry: float = 1.0
    pull: float = 0.0


def pulled(forecast: Tensor, past: Tensor, deviation: Tensor, pull: float) -> Tensor:
    """Move forecasts onto a last value that repeats, if they are near it. Time is the last axis.

    Such a value may well hold, as a night's zero or a stuck sensor does, and is then the median.
    """
    last, lookback = past[..., -1:], past.shape[-1]
    ages = torch.arange(lookback - 1, -1, -1, device=past.device)
    repeats = (ages.where(past != last, lookback).amin(-1, keepdim=True) - 1).clamp(min=0)
    reach = pull * PULL_REACH * deviation * (repeats / lookback).sqrt()
    move = forecast - last
    beyond = (move - move.clamp(-reach, reach)) * (PULL_FADE / (PULL_FADE - 1))
    return (last + beyond).where(move.abs() < PULL_FADE * reach, forecast)
