"""Forecast rows that have been seen, each one step ahead from the rows before it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from freeformer_forecast.darts import FreEformerModel
from freeformer_forecast.sktime import frames
from freeformer_forecast.sktime.horizon import Steps
from freeformer_forecast.sktime.panel import Panel
from freeformer_forecast.sktime.series import DartsInputs
from freeformer_forecast.training.windows import Array


def in_sample(
    model: FreEformerModel,
    panel: Panel,
    columns: Any,
    inputs: DartsInputs,
    steps: Steps,
    levels: Sequence[float] | None = None,
) -> Array:
    """(rows, columns, 1 or levels) for the steps up to 0, with NaN before a column's first value.

    That value stands for its own forecast, since one NaN among the residuals would silently turn
    off the shrinkage in sktime's MinT.
    """
    origins, picks, starts, count = [], [], [], 0
    for (key, history), wanted in zip(panel.histories.items(), steps, strict=True):
        values = history.targets.values[:, columns]
        rows = len(values) - 1 + wanted[wanted <= 0]
        if rows.min(initial=0) < 0 and not history.is_whole:
            raise ValueError(
                f"Updates have kept only the last {len(values):,} rows of "
                f"{frames.describe('y', key)}. For in-sample forecasts from before those, call "
                "`set_config(remember_data=True)` before `fit`."
            )
        origins.append(span := _covering(rows.clip(1)))
        picks.append(count + (rows.clip(1) - span.start) // span.step)
        count += len(span)
        is_seen = ~np.isnan(values)
        since = rows[:, None] - np.where(is_seen.any(0), is_seen.argmax(0), len(values))
        starts.append((since > 0, np.where(since == 0, values[rows.clip(0)], np.nan)))
    has_past, own = (np.concatenate(part)[..., None] for part in zip(*starts, strict=True))
    forecasts = model.forecast_values(1, *inputs, levels=levels, origins=origins)
    return np.where(has_past, forecasts[np.concatenate(picks), 0], own)


def _covering(rows: Array) -> range:
    """The shortest range that holds these sorted rows. Darts takes no empty one."""
    if not len(rows):
        return range(1, 2)
    return range(int(rows[0]), int(rows[-1]) + 1, int(np.gcd.reduce(np.diff(rows))) or 1)
