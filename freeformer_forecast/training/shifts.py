"""Put lasting level shifts into training windows.

On data that has none, training would unlearn how to follow one.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# In the series' own deviations.
SIZES = (2.0, 8.0)
AGES = (4, 48)


def add_shifts(past: Array, future: Array, unit: Array, share: float, seed: Array) -> None:
    """Shift a ``share`` of (batch, time, variates) in place, from a recent step on."""
    rng, lookback = np.random.default_rng(seed), past.shape[1]
    windows, variates = np.nonzero(rng.random((len(past), past.shape[2])) < share)
    sizes = rng.uniform(*SIZES, len(windows)) * rng.choice([-1, 1], len(windows))
    ages = np.exp(rng.uniform(np.log(AGES[0]), np.log(AGES[1]), len(windows)))
    moves = unit[windows, :, variates] * (sizes * (ages < lookback))[:, None].astype(unit.dtype)
    past[windows, :, variates] += moves * (np.arange(lookback, 0, -1) <= ages[:, None])
    future[windows, :, variates] += moves
    # Their errors are as much larger as the shift is, and must not drown the others.
    unit[windows, :, variates] += 2 * np.abs(moves)
