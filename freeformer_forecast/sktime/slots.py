"""A weekly pattern of stamps that no pandas offset describes, such as half-hours from 9 to 5."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from freeformer_forecast.training.windows import Array

MONDAY = np.datetime64("1970-01-05")
WEEK = np.timedelta64(7, "D")


def in_week(wall: Any) -> tuple[Array, Array]:
    """Each naive stamp's week, and its nanoseconds from that week's Monday."""
    weeks, rest = np.divmod(wall.values - MONDAY, WEEK)
    return weeks, rest.astype("timedelta64[ns]").view(np.int64)


@dataclass(frozen=True)
class Slots:
    """Numbers the stamps of the pattern one after another."""

    times: tuple[int, ...]
    """Nanoseconds from the start of Monday, in order."""

    def has(self, wall: Any) -> Array:
        return np.isin(in_week(wall)[1], self.times)

    def numbers(self, wall: Any) -> pd.Index:
        weeks, rest = in_week(wall)
        return pd.Index(weeks * len(self.times) + np.searchsorted(self.times, rest))

    def stamps(self, numbers: Any, unit: str) -> pd.DatetimeIndex:
        weeks, slot = np.divmod(np.asarray(numbers), len(self.times))
        rest = np.array(self.times, "timedelta64[ns]").astype(f"timedelta64[{unit}]")
        return pd.DatetimeIndex(MONDAY + weeks * WEEK + rest[slot])
