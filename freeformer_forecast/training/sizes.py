"""Store the statistics by which a network scales its inputs."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.covariates import Standardiser
from freeformer_forecast.nn.exogenous import roughness
from freeformer_forecast.training.windows import Array, Windows, fixed_sample

ROUGHNESS_SAMPLES = 2**22


def store(rows: Tensor, values: Array, present: Array) -> None:
    """Write the rows of the columns that this data holds. The others keep what they had."""
    rows[torch.tensor(present)] = torch.tensor(np.asarray(values)[present]).to(rows)


def standardise_by(standardiser: Standardiser, values: Array) -> None:
    """A rare flag counts by its range, and a constant column not at all."""
    frame = pd.DataFrame(values.astype(np.float64))
    low, high = frame.min(), frame.max()
    moves = frame - low
    deviation = np.maximum(moves.std(ddof=0), (high - low) / standardiser.limit)
    standardiser.mean.copy_(torch.tensor((low + moves.mean()).fillna(0).to_numpy()))
    inverse = (1 / deviation).where(deviation > 0, 0)
    standardiser.inverse_deviation.copy_(torch.tensor(inverse.to_numpy()))


def _roughness(network: FreEformer, windows: Windows, values: Array) -> tuple[Array, Array]:
    """Of a sample of look-backs (windows, variates), and which table each is from."""
    span = min(network.exogenous.span, network.lookback)
    chosen = fixed_sample(len(windows), max(64, ROUGHNESS_SAMPLES // (span * windows.n_variates)))
    # Each table's last rows, so that none is left out.
    ends = np.append(windows.origins[chosen[:: len(chosen) // 2_048 + 1]], windows.limits)
    owners = windows.row_owners[ends - 1]
    rows = ends[:, None] + np.arange(-span, 0)
    runs = np.where((rows >= windows.firsts[owners, None])[..., None], values[rows.clip(0)], np.nan)
    rough = roughness(torch.from_numpy(runs).mT, span)[..., 0].numpy()
    return np.where(np.isnan(runs).all(1), np.nan, rough), owners


def fit_sizes(network: FreEformer, windows: Windows) -> Array:
    """Store what is usual for each column, and return the size of each row's series.

    If the series of a panel differ more than a series does over time, effects are relative to each
    one's roughness. Otherwise every size is 1, and effects are in the data's own units.
    """
    values, table = windows.visible(), network.columns
    frame = pd.DataFrame(values)
    present = frame.notna().any().to_numpy()
    rough, owners = _roughness(network, windows, values)
    by_series = pd.DataFrame(rough).groupby(owners).mean().to_numpy()
    logs = pd.DataFrame(np.log(np.where(rough > 0, rough, np.nan)))
    between = logs.groupby(owners).transform("mean")
    is_relative = (between.var() > (logs - between).var()).to_numpy() & (len(windows.tables) > 1)
    usual = pd.DataFrame(rough).quantile([0.01, 0.99]).fillna(0).to_numpy().T * [0.5, 2]
    store(table["usual_roughness"], np.where(is_relative[:, None], 1, usual), present)
    extremes = np.stack([frame.min(), frame.max()], -1)
    store(
        table["usual_values"], np.where(is_relative[:, None], [np.inf, -np.inf], extremes), present
    )

    # A level or a spread pooled over series of different size fits none of them.
    spread = (frame - frame.min()).std(ddof=0) * (len(windows.tables) == 1)
    store(table["usual_level"], np.stack([frame.median(), spread], -1), present)
    is_signed = (frame.groupby(windows.row_owners).min() < 0).all().to_numpy()
    table["is_signed"].logical_or_(torch.tensor(is_signed[:, None]))
    sizes = np.where(is_relative, np.where(by_series > 0, by_series, np.nan), 1)
    return sizes[windows.row_owners]
