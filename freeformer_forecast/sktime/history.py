"""The recent rows of one instance, on a regular grid."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from freeformer_forecast.darts.tables import empty_columns
from freeformer_forecast.sktime.timeline import Timeline
from freeformer_forecast.training.windows import Array


class Rows(NamedTuple):
    """Values at sorted plain stamps."""

    times: Any
    values: Array

    def within(self, first: Any, last: Any = None) -> "Rows":
        stop = None if last is None else self.times.searchsorted(last, side="right")
        kept = slice(self.times.searchsorted(first), stop)
        return Rows(self.times[kept], self.values[kept])


def on_grid(parts: list[Rows], grid: Any, timeline: Timeline, label: str) -> Array:
    """The parts' values on ``grid``, NaN where none has a row. The later part wins."""
    dtype = np.result_type(*(part.values for part in parts))
    values = np.full((len(grid), parts[0].values.shape[1]), np.nan, dtype)
    for times, part in (part.within(grid[0], grid[-1]) for part in parts):
        values[timeline.rows_in(grid, times, label)] = part
    return values


@dataclass(frozen=True)
class History:
    """It is never changed in place, so a failed update leaves the forecaster as it was."""

    targets: Rows
    features: Rows | None
    """The encoded rows of ``X``, which may reach past the targets."""
    first_stamp: Any
    """The earliest that was ever seen."""

    @property
    def cutoff(self) -> Any:
        return self.targets.times[-1]

    @classmethod
    def merge(
        cls, old: Self | None, targets: Rows, features: Rows | None, timeline: Timeline, label: str
    ) -> Self:
        """The history up to the last of ``targets``. Old rows after that are dropped."""
        first, last = targets.times[0], targets.times[-1]
        parts, first_stamp = [targets], first
        if old is not None:
            parts.insert(0, old.targets)
            first, first_stamp = min(first, old.targets.times[0]), min(first, old.first_stamp)
        grid = timeline.between(first, last, sum(len(part.times) for part in parts), label)
        if not len(grid) or grid[-1] != last:
            timeline.rows_in(grid, targets.times, label)
        merged = Rows(grid, on_grid(parts, grid, timeline, label))
        return cls(merged, _union(None if old is None else old.features, features), first_stamp)

    def tail(self, length: int) -> Self:
        times, values = self.targets
        if len(times) <= length:
            return self
        kept = values[-length:].copy()
        # A sensor that has been silent for longer than this keeps its last value as its level.
        if (silent := empty_columns(kept)).size:
            kept[0, silent] = pd.DataFrame(values[:, silent]).ffill().to_numpy()[-1]
        features = self.features and self.features.within(times[-length])
        features = features and Rows(features.times.copy(deep=True), features.values.copy())
        return replace(self, targets=Rows(times[-length:].copy(deep=True), kept), features=features)


def _union(old: Rows | None, new: Rows | None) -> Rows | None:
    if old is None or new is None:
        return (new and Rows(new.times, new.values.copy())) or old
    times = old.times.union(new.times)
    values = np.empty((len(times), old.values.shape[1]))
    for part in (old, new):
        values[times.searchsorted(part.times)] = part.values
    return Rows(times, values)
