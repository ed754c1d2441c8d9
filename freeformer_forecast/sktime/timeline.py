"""Translate the user's time stamps to the regular, zoneless ones that Darts takes, and back."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any
from zoneinfo import available_timezones

import numpy as np
import pandas as pd
from pandas import offsets
from pandas.tseries.frequencies import to_offset

from freeformer_forecast.clock import Clock
from freeformer_forecast.sktime.slots import Slots
from freeformer_forecast.training.windows import Array

# A grid with this many more rows than the data comes from a mistyped stamp.
MAX_EMPTY_ROWS = 100_000
MAX_EMPTY_SHARE = 20


def _kind(index: pd.Index) -> str:
    if isinstance(index, pd.PeriodIndex):
        return f"periods of {index.freqstr}"
    if isinstance(index, pd.DatetimeIndex):
        return "time stamps " + ("with no zone" if index.tz is None else "with a zone")
    return "integers" if pd.api.types.is_integer_dtype(index) else f"{index.dtype} labels"


def require_same_kind(index: pd.Index, like: pd.Index, label: str) -> None:
    if _kind(index) != _kind(like):
        raise ValueError(
            f"{label} is indexed by {_kind(index)}, and the fitted `y` by {_kind(like)}. "
            "Use the same kind of index."
        )


@dataclass(frozen=True)
class Timeline:
    """The user's kind of index. A "plain" index is its counterpart for Darts."""

    like: pd.Index
    """An empty index of the user's type, name and zone."""
    step: Any
    """From one plain stamp to the next: an integer or a pandas offset."""
    utc_offset: pd.Timedelta | None = None
    """Set if the steps are even in real time. They are otherwise even on the wall clock.

    It is zero, so that plain stamps are UTC, except in forecasters saved up to version 0.7.
    """
    time_of_day: pd.Timedelta | None = None
    """The usual one on the wall clock, which a change of the clocks may skip."""
    slots: Slots | None = None
    """Set if no offset gives the stamps. The plain index then numbers them."""

    @property
    def zone_name(self) -> str | None:
        """The zone as ``Clock`` takes it, if a clock needs one to read the plain stamps."""
        if self._zone is None or self.slots is not None or self.utc_offset:
            return None
        if self.utc_offset is not None and pd.Timedelta(self.step) >= pd.Timedelta(days=1):
            return None
        return _name_of(self._zone)

    @property
    def _zone(self) -> tzinfo | None:
        return getattr(self.like, "tz", None)

    def to_plain(self, index: Any, label: str) -> Any:
        require_same_kind(index, self.like, label)
        if isinstance(index, pd.PeriodIndex):
            return index.to_timestamp()
        if self.utc_offset is not None:
            return index.tz_convert(None) + self.utc_offset
        wall = self._on_wall(index)
        if self.slots is None:
            return wall
        if (misses := ~self.slots.has(wall)).any():
            raise self._off_grid(index[misses][0], label)
        return self.slots.numbers(wall)

    def _on_wall(self, index: Any) -> Any:
        if self._zone is None:
            return index
        wall = index.tz_convert(self._zone).tz_localize(None)
        if self.time_of_day is None:
            return wall
        usual = (wall.normalize() + self.time_of_day).as_unit(wall.unit)
        is_usual = wall == usual
        return wall if is_usual.all() else wall.where(self._in_zone(usual) != index, usual)

    def _in_zone(self, wall: Any) -> Any:
        first_of_two = np.ones(len(wall), dtype=bool)
        return wall.tz_localize(self._zone, ambiguous=first_of_two, nonexistent="shift_forward")

    def is_closed(self, index: Any) -> Array:
        """Which of the user's stamps fall on a day, or in hours, that the timeline leaves out."""
        if _kind(index) == _kind(self.like) and isinstance(index, pd.DatetimeIndex):
            if self.slots is not None:
                return ~self.slots.has(self._on_wall(index))
            if isinstance(self.step, offsets.BusinessDay | offsets.BusinessHour):
                codes, stamps = self._on_wall(index).factorize()
                # pandas counts the moment of closing as open, so ask about the one after.
                after = stamps + pd.Timedelta(
                    seconds=isinstance(self.step, offsets.BusinessHour) * 1
                )
                return ~np.array([self.step.is_on_offset(stamp) for stamp in after], bool)[codes]
        return np.zeros(len(index), dtype=bool)

    def from_plain(self, plain: Any) -> Any:
        if self.slots is not None:
            plain = self.slots.stamps(plain, self.like.unit)
        if isinstance(self.like, pd.PeriodIndex):
            plain = plain.to_period(self.like.freq)
        elif self.utc_offset is not None:
            plain = (plain - self.utc_offset).tz_localize("UTC").tz_convert(self._zone)
        elif self._zone is not None:
            plain = self._in_zone(plain)
        return plain.rename(self.like.name)

    def cutoff(self, plain_stamp: Any) -> pd.Index:
        """sktime's form of a cutoff: an index of one stamp, which carries the frequency."""
        index = self.from_plain(self.starting(plain_stamp, 1))
        if self._zone is not None and self.slots is None:
            # pandas cannot check a frequency against a stamp that a change of the clocks repeats.
            with suppress(ValueError):
                return pd.DatetimeIndex(index, freq=self.step)
        return index

    def after(self, plain_stamp: Any, durations: Any) -> pd.Index:
        """The user's stamps that much later, by the wall clock if the steps are even on it."""
        start = self.cutoff(plain_stamp)
        if self._zone is None or self.utc_offset is not None:
            return pd.Index([start[0] + duration for duration in durations])
        wall = self._on_wall(start)[0]
        return self._in_zone(pd.Index([wall + duration for duration in durations]))

    def require_step(self, name: str | None, label: str) -> None:
        """Refuse a frequency, known by its name, whose steps are not this timeline's."""
        if name is None or _kind(self.like) == "integers":
            return
        if name == getattr(self.step, "freqstr", None):
            return
        # sktime names frequencies now as offsets and now as periods, so they go by their clocks.
        if (clock := Clock.of(_offset_named(name))) is None or clock != Clock.of(self.step):
            raise ValueError(
                f"{label} counts steps of {name}, and `y` has a step of {self.step_name}. Leave "
                "out its `freq`, or give the time stamps to forecast."
            )

    def starting(self, plain_stamp: Any, length: int) -> Any:
        if isinstance(self.step, int):
            return pd.RangeIndex(plain_stamp, plain_stamp + length * self.step, self.step)
        # pandas cannot make a range of one fiscal stamp.
        periods = max(length, 2)
        return pd.date_range(plain_stamp, periods=periods, freq=self.step, unit=plain_stamp.unit)[
            :length
        ]

    def reaching_back(self, grid: Any, length: int) -> Any:
        """The ``length`` stamps that end where ``grid`` does."""
        if (lacking := length - len(grid)) <= 0:
            return grid[-length:]
        return self.starting(grid[0] - lacking * self.step, lacking).append(grid)

    def between(self, first: Any, last: Any, rows_given: int, label: str) -> Any:
        """The grid from one plain stamp up to another."""
        first, last = (int(x) if isinstance(self.step, int) else x for x in (first, last))
        one_step = (first + self.step) - first
        if (last - first) / one_step > MAX_EMPTY_ROWS + MAX_EMPTY_SHARE * rows_given:
            ends = self.from_plain(pd.Index([first, last]))
            raise ValueError(
                f"{label} has {rows_given} rows between {ends[0]} and {ends[1]}, which leaves "
                f"nearly every step of {self.step_name} empty. Check its first and last stamps."
            )
        if isinstance(self.step, int):
            return pd.RangeIndex(first, last + 1, self.step)
        return pd.date_range(first, last, freq=self.step, unit=first.unit)

    def rows_in(self, grid: Any, plain: Any, label: str) -> Array:
        """Where each plain stamp is in ``grid``."""
        rows, misses = locate(grid, plain)
        if misses.any():
            raise self._off_grid(self.from_plain(pd.Index(plain[misses][:1]))[0], label)
        return rows

    def _off_grid(self, stamp: Any, label: str) -> ValueError:
        return ValueError(
            f"{label} has the stamp {stamp}, which is off its regular grid with a step of "
            f"{self.step_name}. Resample it first, or fit on an index whose `freq` includes it."
        )

    @property
    def step_name(self) -> str:
        if self.slots is not None:
            return f"{len(self.slots.times)} fixed times a week"
        name = str(getattr(self.step, "freqstr", self.step))
        return f"{name} ({self.step.weekmask})" if getattr(self.step, "weekmask", None) else name


def _offset_named(name: str) -> offsets.BaseOffset | None:
    for is_period in (False, True):
        with suppress(ValueError):
            return to_offset(name, is_period=is_period)
    return None


def _name_of(zone: tzinfo) -> str | None:
    """From a zone of zoneinfo, pytz, dateutil or datetime."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return name
    if path := getattr(zone, "_filename", None):
        name = path.rpartition("zoneinfo/")[2]
        return name if name in available_timezones() else None
    if (shift := zone.utcoffset(None)) is None:
        return None
    minutes = round(shift.total_seconds() / 60)
    return "{}{:02}:{:02}".format("-" if minutes < 0 else "+", *divmod(abs(minutes), 60))


def locate(grid: Any, plain: Any) -> tuple[Array, Array]:
    """Where each plain stamp is in ``grid``, and which are not on it."""
    ours, theirs = np.asarray(grid), np.asarray(plain)
    rows = np.searchsorted(ours, theirs).clip(max=len(ours) - 1)
    return rows, ours[rows] != theirs if len(ours) else np.ones(len(theirs), dtype=bool)
