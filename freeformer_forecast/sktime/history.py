"""The recent rows of one instance, on a regular grid.

A panel may have tens of thousands of instances, so this works on arrays, and the instances that
span the same stamps share one index.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from freeformer_forecast.darts.tables import empty_columns
from freeformer_forecast.sktime.timeline import Timeline
from freeformer_forecast.training.windows import Array


class Rows(NamedTuple):
    """Values at sorted plain stamps, which are an index or an array."""

    times: Any
    values: Array

    def within(self, first: Any, last: Any = None) -> Rows:
        """From one numpy stamp up to another."""
        times = np.asarray(self.times)
        stop = None if last is None else times.searchsorted(last, side="right")
        kept = slice(times.searchsorted(first), stop)
        return Rows(times[kept], self.values[kept])

    def copy(self) -> Rows:
        return Rows(np.array(self.times), self.values.copy())


def union(old: Rows | None, new: Rows | None) -> Rows | None:
    """The new rows win. They are copied, since they may be the caller's."""
    if old is None or new is None:
        return (new and new.copy()) or old
    recent = old.within(new.times[0])
    start = len(old.times) - len(recent.times)
    times = np.concatenate([np.asarray(old.times)[:start], np.union1d(recent.times, new.times)])
    values = np.empty((len(times), old.values.shape[1]))
    values[:start] = old.values[:start]
    for part in (recent, new):
        values[times.searchsorted(part.times)] = part.values
    return Rows(times, values)


def place(
    values: Array, grid: Any, part: Rows, timeline: Timeline, label: str, columns: Any = slice(None)
) -> None:
    """Write into ``values`` those rows of ``part`` that lie within ``grid``."""
    stamps = np.asarray(grid)
    times, given = part.within(stamps[0], stamps[-1])
    first = stamps.searchsorted(times[0]) if len(times) else 0
    rows: Any = slice(first, first + len(times))
    if not np.array_equal(stamps[rows], times):
        rows = timeline.rows_in(stamps, times, label)
        rows = rows if isinstance(columns, slice) else rows[:, None]
    values[rows, columns] = given


@dataclass(frozen=True)
class History:
    """It is never changed in place, so a failed update leaves the forecaster as it was."""

    targets: Rows
    features: Rows | None
    """The instance's own encoded rows of ``X``, which may reach past the targets."""
    first_stamp: Any
    """The earliest that was ever seen."""

    @property
    def cutoff(self) -> Any:
        return self.targets.times[-1]

    @property
    def is_whole(self) -> bool:
        """Whether no row has been dropped from its start."""
        return bool(self.targets.times[0] <= self.first_stamp)

    def with_columns(self, count: int) -> Self:
        """With that many empty columns at the end."""
        times, values = self.targets
        wider = np.pad(values, ((0, 0), (0, count)), constant_values=np.nan)
        return replace(self, targets=Rows(times, wider))

    def tail(self, grid: Any) -> Self:
        """On ``grid``, which is the end of its own."""
        dropped, kept = np.split(self.targets.values, [-len(grid)])
        kept = kept.copy()
        # A sensor that has been silent for longer than this keeps its last value as its level.
        if (silent := empty_columns(kept)).size:
            kept[0, silent] = pd.DataFrame(dropped[:, silent]).ffill().to_numpy()[-1]
        features = self.features and self.features.within(np.asarray(grid)[0]).copy()
        return replace(self, targets=Rows(grid, kept), features=features)


def grid_for(known: Any, times: Array, timeline: Timeline, label: str) -> Any:
    """The grid up to the last of ``times``, from the first of them or of the ``known`` grid."""
    first, last = pd.Index(times[[0, -1]])
    if known is None or first < known[0]:
        grid = timeline.between(
            first, last, len(times) + len(() if known is None else known), label
        )
    elif last <= known[-1]:
        grid = known[: known.searchsorted(last, side="right")]
    else:
        # Only the new stamps are made, since pandas makes those of some calendars one by one.
        grid = known.append(timeline.between(known[-1], last, len(times), label)[1:])
    if not len(grid) or grid[-1] != last:
        timeline.rows_in(grid, times, label)
    return grid
