"""Put lasting level shifts into training windows.

On data that has none, training would unlearn how to follow one.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# In the series' own deviations.
SIZES = (2.0, 8.0)
AGES = (4, 48)


def add_shifts(
    past: Tensor, future: Tensor, unit: Tensor, share: float, seed: NDArray[np.int64]
) -> None:
    """Shift a ``share`` of (batch, time, variates) in place, from a recent step on."""
    rng, lookback = np.random.default_rng(seed), past.shape[1]
    windows, variates = np.nonzero(rng.random((len(past), past.shape[2])) < share)
    sizes = rng.uniform(*SIZES, len(windows)) * rng.choice([-1, 1], len(windows))
    ages = np.exp(rng.uniform(np.log(AGES[0]), np.log(AGES[1]), len(windows)))
    moves = unit[windows, :, variates] * torch.from_numpy(sizes * (ages < lookback))[:, None].to(
        unit
    )
    past[windows, :, variates] += moves * torch.from_numpy(
        np.arange(lookback, 0, -1) <= ages[:, None]
    )
    future[windows, :, variates] += moves
    # Their errors are as much larger as the shift is, and must not drown the others.
    unit[windows, :, variates] += 2 * moves.abs()
