"""Store the statistics by which a network scales its inputs."""

import numpy as np
import pandas as pd
import torch

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.training.windows import Array, Windows, moments

ERAS = 4
# The spread between eras, in a column's deviations, at which it begins to count as drifting and at
# which it fully does. A future covariate's level is of more use, so it is given up later.
PAST_DRIFT = (0.2, 0.5)
FUTURE_DRIFT = (0.6, 0.85)


def calibrate(network: FreEformer, windows: Windows, *, first: bool) -> None:
    """Store the covariates' statistics, and those that flat and empty windows fall back on."""
    fallback = torch.from_numpy(moments(windows.target))
    if len(windows.tables) > 1:
        # A spread pooled over series of different scale fits none of them.
        fallback[:, 1] = 0
    network.norm.fallback.copy_(fallback.nan_to_num())
    for part, values in (
        (network.past, windows.past_covariates),
        (network.future, windows.future_covariates),
        (network.static, windows.static_covariates),
    ):
        if part is not None and values is not None:
            statistics = torch.from_numpy(moments(values.reshape(-1, values.shape[-1])))
            part.standardise.calibrate(*statistics.nan_to_num().unbind(-1), first=first)
    for timed, values, ramp in (
        (network.past, windows.past_covariates, PAST_DRIFT),
        (network.future, windows.future_covariates, FUTURE_DRIFT),
    ):
        if first and timed is not None and values is not None:
            share = np.interp(_spread_between_eras(values, windows), ramp, (0, 1))
            timed.drift.share.copy_(torch.from_numpy(share))


def _spread_between_eras(values: Array, windows: Windows) -> Array:
    """For each column, the deviation of its mean from one quarter of a series to another."""
    # A dataset's samples come as a table each, in the order of time.
    lengths = np.diff(windows.first_rows) if len(windows) > len(windows.tables) else [len(values)]
    series = np.repeat(np.arange(len(lengths)), lengths)
    eras = np.concatenate([ERAS * np.arange(length) // length for length in lengths])
    mean, deviation = moments(values).T
    scores = pd.DataFrame((values - mean) / np.where(deviation > 0, deviation, 1))
    by_era, overall = (scores.groupby(keys).transform("mean") for keys in ([series, eras], series))
    return (by_era - overall).std(ddof=0).fillna(0).to_numpy()
