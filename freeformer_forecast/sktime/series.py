"""A panel as the series that Darts takes."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from darts import TimeSeries

from freeformer_forecast.sktime import frames
from freeformer_forecast.sktime.history import Rows, place
from freeformer_forecast.sktime.horizon import Steps
from freeformer_forecast.sktime.panel import EVERY, Panel, by_identity, reaches


class DartsInputs(NamedTuple):
    series: list[TimeSeries]
    past_covariates: list[TimeSeries] | None
    future_covariates: list[TimeSeries] | None


def for_darts(
    panel: Panel,
    columns: Any = slice(None),
    *,
    X: pd.DataFrame | None = None,
    steps: Steps | None = None,
    rows: int | None = None,
    reach: int = 0,
) -> DartsInputs:
    """Those of the panel's ``columns``, with covariates that go ``reach`` steps further.

    The future covariates, which ``X`` adds to, must be known for ``steps``. With ``rows``, the
    covariates go back only that far.
    """
    timeline = panel.timeline
    names = _names(panel.columns[columns].tolist())
    future_names, past_names = (_names(panel.features.names(past=one)) for one in (False, True))
    given = panel.split_features(X, may_omit_past=True)
    for_all = given.pop(EVERY, None)

    @by_identity
    def grids(known: Any) -> tuple[Any, Any]:
        past = known if rows is None else known[-rows:]
        return past, past.append(timeline.starting(known[-1], reach + 1)[1:]) if reach else past

    series, past, future, made = [], [], [], {}

    def covariates(grid: Any, parts: list[Rows | None], is_past: bool, label: str) -> TimeSeries:
        if (key := (is_past, id(grid), *map(id, parts))) not in made:
            values = np.full((len(grid), len(future_names) + len(past_names)), np.nan)
            for part in filter(None, parts):
                place(values, grid, part, timeline, label)
            kind = np.split(values, [len(future_names)], axis=1)[is_past]
            components = past_names if is_past else future_names
            made[key] = TimeSeries(grid, kind, components=components, copy=False)
        return made[key]

    for number, (key, history) in enumerate(panel.histories.items()):
        times, values = history.targets
        series.append(TimeSeries(times, values[:, columns], components=names, copy=False))
        if panel.features.columns.empty:
            continue
        label, parts = frames.describe("X", key), [panel.common, history.features]
        past_grid, grid = grids(times)
        if len(past_names):
            past.append(covariates(past_grid, parts, True, label))
        if len(future_names):
            parts += [for_all, given.get(key)]
            ahead = int(steps[number].max(initial=0)) if steps else 0
            if ahead and not reaches(parts, last := np.asarray(grid)[len(past_grid) - 1 + ahead]):
                raise ValueError(
                    f"{label} has to reach {timeline.from_plain(pd.Index([last]))[0]} for this "
                    "forecast. Pass its future rows, or name the columns that are known only in "
                    "the past in `past_columns`."
                )
            future.append(covariates(grid, parts, False, label))
    return DartsInputs(series, past or None, future or None)


def _names(labels: list[Any]) -> pd.Index:
    return pd.Index(list(map(str, labels)), dtype=object)
