"""Find the timeline that explains an index best, and check that a panel's instances share it."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas import offsets
from pandas.tseries.frequencies import to_offset

from freeformer_forecast.sktime.slots import Slots, in_week
from freeformer_forecast.sktime.steps import DAY, commonest, likely_steps
from freeformer_forecast.sktime.timeline import Timeline, locate
from freeformer_forecast.training.windows import Array

# Rows that are lost at random pass for another frequency in about one panel of this many.
PANELS_PER_FALSE_ALARM = 100


class _Fit(NamedTuple):
    misses: float
    """Stamps that are off the grid."""
    cost: float
    """Nats to describe the grid and the rows that are missing from it."""
    timeline: Timeline


def find_timeline(index: Any, likely_step: offsets.BaseOffset | None = None) -> Timeline:
    """The timeline of a sorted index with no duplicates, which may have rows missing."""
    if isinstance(index, pd.PeriodIndex):
        starts = pd.period_range(index[0], periods=12).to_timestamp()
        return Timeline(index[:0], to_offset(pd.infer_freq(starts)))
    if not isinstance(index, pd.DatetimeIndex):
        step = int(commonest(np.diff(index))) if len(index) > 1 else getattr(index, "step", 1)
        return Timeline(index[:0], step)
    if index.freq or (likely_step and len(index) < 3):
        return _with_step(index, index.freq or likely_step)
    if len(index) < 2:
        raise ValueError("One time stamp does not tell the frequency. Set `y.index.freq`.")
    # If none fits, the nearest one names the irregular stamp when the rows are placed.
    return _best_fit(index, likely_step).timeline


def require_same_frequency(
    timeline: Timeline, plain: Any, grid: Any, instances: int, label: str
) -> None:
    """Refuse an instance whose gaps in the panel's ``grid`` are a frequency of its own."""
    if len(plain) == len(grid) or isinstance(timeline.like, pd.PeriodIndex):
        return
    rows = locate(grid, plain)[0]
    allowed = _cost_of_gaps(rows) - math.log(PANELS_PER_FALSE_ALARM * instances)
    if allowed <= 0:
        return
    index = timeline.from_plain(pd.Index(plain))
    if isinstance(index, pd.DatetimeIndex):
        # Most instances only lack a few rows, and need no search.
        if np.diff(rows).min() == 1 and _variety(index) == _variety(timeline.from_plain(grid)):
            return
        own = _best_fit(index)
    else:
        own = _fit(index, find_timeline(index), 0)
    if not own.misses and own.cost < allowed:
        raise ValueError(
            f"{label} has a step of {own.timeline.step_name}, and the panel one of "
            f"{timeline.step_name}. Fit one forecaster for each frequency, or add the rows that "
            "it lacks, as NaN."
        )


def _variety(index: pd.DatetimeIndex) -> tuple[int, ...]:
    """How many weekdays and how many times of day occur."""
    parts = np.divmod(in_week(index.tz_localize(None))[1], DAY.value)
    return tuple(len(np.unique(part)) for part in parts)


def _best_fit(index: pd.DatetimeIndex, likely_step: offsets.BaseOffset | None = None) -> _Fit:
    fits: dict[Any, _Fit] = {}
    for step, price in itertools.chain([(likely_step, 0)], likely_steps(index)):
        if step is not None and step not in fits:
            fits[step] = fit = _fit(index, _with_step(index, step), price)
            if not fit.misses and not fit.cost:
                break
    return min(fits.values(), key=lambda fit: (fit.misses, fit.cost))


def _fit(index: pd.Index, timeline: Timeline, price: float) -> _Fit:
    try:
        plain = timeline.to_plain(index, "`y`")
        rows, misses = locate(timeline.between(plain[0], plain[-1], len(plain), "`y`"), plain)
    except ValueError:
        return _Fit(math.inf, price, timeline)
    return _Fit(misses.sum() + plain.duplicated().sum(), price + _cost_of_gaps(rows), timeline)


def _cost_of_gaps(rows: Array) -> float:
    """Nats to say where the gaps between these rows are, and how long each is."""
    lost = np.diff(rows) - 1
    lost = lost[lost > 0]
    if not len(lost):
        return 0
    return len(lost) * (1 + math.log((len(rows) - 1) / len(lost))) + np.log(lost).sum()


def _with_step(index: pd.DatetimeIndex, step: Any) -> Timeline:
    if isinstance(step, Slots):
        return Timeline(index[:0], 1, slots=step)
    if index.tz is None:
        return Timeline(index[:0], step)
    # Before pandas 3, a day is a tick, although it follows the wall clock.
    if isinstance(step, offsets.Tick) and not isinstance(step, offsets.Day):
        return Timeline(index[:0], step, utc_offset=pd.Timedelta(0).as_unit(index.unit))
    wall = index.tz_localize(None)
    time_of_day = pd.Timedelta(commonest((wall - wall.normalize()).values))
    return Timeline(index[:0], step, time_of_day=time_of_day)
