"""Count a horizon in steps from each instance's own cutoff, and label those steps."""

from typing import Any

import numpy as np
import pandas as pd
from sktime.forecasting.base import ForecastingHorizon

from freeformer_forecast.config import MAX_FORECAST_STEPS, check_count
from freeformer_forecast.sktime import frames
from freeformer_forecast.sktime.panel import Panel, by_identity
from freeformer_forecast.sktime.timeline import Timeline
from freeformer_forecast.training.windows import Array

Steps = list[Array]
"""Sorted steps for each instance, in the panel's order. Step 0 is its last row."""


def steps_of(panel: Panel, fh: ForecastingHorizon) -> Steps:
    wanted, timeline = fh.to_pandas(), panel.timeline
    if fh.is_relative and pd.api.types.is_integer_dtype(wanted):
        check_count("fh", max(wanted[-1], -wanted[0]), least=0, most=MAX_FORECAST_STEPS)
        timeline.require_step(fh.freq, "`fh`")
        return [wanted.to_numpy()] * len(panel.histories)

    @by_identity
    def from_end_of(known: Any) -> Array:
        stamps = timeline.after(known[-1], wanted) if fh.is_relative else wanted
        return _steps_to(timeline.to_plain(stamps, "`fh`").sort_values(), known, timeline, "`fh`")

    return [from_end_of(history.targets.times) for history in panel.histories.values()]


def steps_of_rows(panel: Panel, y: pd.DataFrame) -> Steps:
    """Those of each instance's own rows in ``y``."""
    steps = dict.fromkeys(panel.histories, np.arange(0))
    for key, rows in panel.split(y.index, y.to_numpy(), "y").items():
        label = frames.describe("y", key)
        if key not in steps:
            raise ValueError(f"The forecaster has not seen {label}. Pass it to `update` first.")
        known = panel.histories[key].targets.times
        steps[key] = _steps_to(pd.Index(rows.times), known, panel.timeline, label)
    return list(steps.values())


def _steps_to(plain: Any, known: Any, timeline: Timeline, label: str) -> Array:
    first = known[-1] if plain[0] >= known[-1] else min(plain[0], known[0])
    grid = timeline.between(first, max(plain[-1], known[-1]), len(plain) + len(known), label)
    return timeline.rows_in(grid, plain, label) - timeline.rows_in(grid, known[-1:], label)


def index_at(panel: Panel, steps: Steps) -> pd.Index:
    """The user's index for those steps."""
    timeline = panel.timeline

    @by_identity
    def stamps(known: Any, wanted: Array) -> pd.Index:
        first, last = int(wanted.min(initial=1)), int(wanted.max(initial=0))
        grid = timeline.starting(known[-1], last + 1)[1:]
        if first < 1:
            grid = timeline.reaching_back(known, 1 - first).append(grid)
        rows = wanted - first
        is_run = len(rows) and rows[-1] - rows[0] + 1 == len(rows)
        return timeline.from_plain(grid[rows[0] : rows[-1] + 1] if is_run else grid[rows])

    pairs = zip(panel.histories.values(), steps, strict=True)
    parts = [stamps(history.targets.times, wanted) for history, wanted in pairs]
    if not panel.level_names:
        return parts[0]
    first, *others = {id(part): part for part in parts}.values()
    times = first.append(others).unique().sort_values()
    codes = np.concatenate(list(map(by_identity(times.get_indexer), parts)))
    keys = pd.MultiIndex.from_tuples(list(panel.histories)).repeat(list(map(len, steps)))
    names = [*panel.level_names, first.name]
    return pd.MultiIndex([*keys.levels, times], [*keys.codes, codes], names=names)
