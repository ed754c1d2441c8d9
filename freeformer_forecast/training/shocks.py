"""Put outages and odd days into training windows.

A short series has few of them to learn from, and a network would tell its windows apart by heart.
"""

import numpy as np
import torch

from freeformer_forecast.config import NetworkConfig
from freeformer_forecast.training.windows import Batch, moments

SHARE_OF_WINDOWS = 0.25
# As shares of the look-back. A shock that has not visibly ended might be a new level.
DURATIONS = (0.02, 0.32)
LATEST_END = 0.85
# In the window's deviations.
TYPICAL_JUMP = 1.5


def shock_share(config: NetworkConfig) -> float:
    """The share of windows to shock. It falls with `dropout`, so that 0 trains with no noise."""
    return SHARE_OF_WINDOWS * min(1, config.dropout / NetworkConfig.dropout) * config.additions


def with_shocks(batch: Batch, share: float, rng: np.random.Generator) -> Batch:
    """In some windows, a stretch of some variates jumps and may flatten. The targets stay."""
    n_windows, lookback, n_variates = batch.past_target.shape
    chosen = np.flatnonzero(rng.random(n_windows) < share)
    if not len(chosen):
        return batch
    past = batch.past_target.numpy().copy()
    by_window, by_variate = (len(chosen), 1), (len(chosen), n_variates)

    duration = rng.uniform(*DURATIONS, by_window)
    end = rng.uniform(duration, LATEST_END)
    times = np.linspace(0, 1, lookback + 1)[1:, None, None]
    is_hit = rng.random(by_variate) < rng.uniform(0.3, 1.3, by_window)
    during = (end - duration <= times) & (times < end) & is_hit

    values = past[chosen].swapaxes(0, 1)
    mean, deviation = moments(values.reshape(lookback, -1)).T.reshape(2, *by_variate)
    jump = rng.normal(0, TYPICAL_JUMP, by_window) * rng.normal(1, 0.5, by_variate) * deviation
    swing = np.minimum(rng.uniform(0, 1.5, by_window), 1)
    past[chosen] = np.where(during, mean + jump + swing * (values - mean), values).swapaxes(0, 1)
    return batch._replace(past_target=torch.from_numpy(past))
