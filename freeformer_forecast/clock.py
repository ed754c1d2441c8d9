"""Number time steps, so that a step's number modulo a day, a week or a year is its phase."""

import re
from dataclasses import dataclass, field
from datetime import timedelta, timezone, tzinfo
from functools import cache, lru_cache
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pandas import offsets
from torch import Tensor

DAYS_PER_YEAR = 365.2425
SECONDS_PER_DAY = 86_400
# An exported graph holds a zone's changes between these dates.
ZONE_TABLE_SPAN = ("1970", "2100")
UNITS = ("days", "business_days", "business_hours", "months", "half_months")

# Offsets whose stamps lie near the turn of a month, by name, since older pandas lacks some.
_MONTHS = {
    name: months
    for months, names in {
        1: "MonthBegin MonthEnd BusinessMonthBegin BusinessMonthEnd CustomBusinessMonthBegin "
        "CustomBusinessMonthEnd LastWeekOfMonth",
        3: "QuarterBegin QuarterEnd BQuarterBegin BQuarterEnd FY5253Quarter",
        6: "HalfYearBegin HalfYearEnd BHalfYearBegin BHalfYearEnd",
        12: "YearBegin YearEnd BYearBegin BYearEnd FY5253",
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class Clock:
    """A numbering of time stamps in which the rows of a series are one apart.

    Parameters
    ----------
    unit
        What the series counts evenly: "days", "business_days", "business_hours", "months" (to
        the nearest turn of a month) or "half_months".
    step
        Units from one row to the next.
    zone
        An IANA name, or a fixed offset such as "+05:30". See ``takes_utc``.
    weekmask
        The business days, from Monday on.
    hours
        When each business period opens and closes, in seconds from the day's midnight.
    split_day
        The day on which the second half of a month begins. With 32, it never does.
    holidays
        Skipped days, counted from 1970. They keep their numbers, so the weekdays stay in phase
        and clocks that differ only in these are equal.
    """

    unit: str
    step: float
    zone: str | None = None
    weekmask: str = "1111100"
    hours: tuple[tuple[int, int], ...] = ()
    split_day: int = 15
    holidays: tuple[int, ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.unit not in UNITS:
            raise ValueError(f"A clock's unit is one of {UNITS}, not {self.unit!r}.")
        if self.zone is not None:
            _tzinfo(self.zone)
        # JSON gives lists.
        object.__setattr__(self, "hours", tuple(map(tuple, self.hours)))
        object.__setattr__(self, "holidays", tuple(self.holidays))

    @classmethod
    def of(cls, frequency: object, zone: str | None = None) -> Clock | None:
        """The clock on which a pandas offset steps evenly, if there is one."""
        if not isinstance(frequency, offsets.BaseOffset) or frequency.n < 1:
            return None
        return _clock_of(frequency, zone)

    @property
    def takes_utc(self) -> bool:
        """Whether naive stamps are UTC, as they are for a zone and fixed steps below a day.

        Longer steps and business hours are even only on the wall clock, so theirs are local.
        """
        return self.zone is not None and self.unit == "days" and self.step < 1

    @property
    def periods(self) -> dict[str, float]:
        """The lengths in steps of "day", "week" and "year", of those that take two or more."""
        lengths: dict[str, float]
        if self.unit in ("months", "half_months"):
            lengths = {"year": 12 if self.unit == "months" else 24}
        else:
            day = self._open_seconds / 3600 if self.unit == "business_hours" else 1
            week = day * (7 if self.unit == "days" else self.weekmask.count("1"))
            lengths = {"day": day, "week": week, "year": DAYS_PER_YEAR * week / 7}
        steps = {name: length / self.step for name, length in lengths.items()}
        return {name: length for name, length in steps.items() if length >= 2}

    def positions(self, index: pd.DatetimeIndex) -> NDArray[np.float64]:
        """The step number of each naive stamp."""
        if self.zone is not None and self.takes_utc:
            index = index.tz_localize("UTC").tz_convert(_tzinfo(self.zone)).tz_localize(None)
        per_second = 1000 ** ("s", "ms", "us", "ns").index(index.unit)
        whole, rest = np.divmod(index.values.view(np.int64), per_second)
        return self._units(whole + rest / per_second) / self.step

    def positions_from_seconds(self, last_time: Tensor, steps: Tensor) -> Tensor:
        """The step numbers of windows' rows, (batch, time), in operations that ONNX has.

        ``last_time`` (batch,) is each window's last row in true seconds since 1970, and
        ``steps`` (time,) counts rows from it.
        """
        seconds = last_time.double()[:, None]
        step = seconds.new_tensor(self.step)
        ahead = steps.double()[None, :]
        if self.takes_utc:
            seconds = seconds + ahead * seconds.new_tensor(round(self.step * SECONDS_PER_DAY, 9))
            return self._units(self._on_wall(seconds)) / step
        return self._advance(self._units(self._on_wall(seconds)), ahead * step) / step

    @property
    def _open_seconds(self) -> int:
        return sum(closes - opens for opens, closes in self.hours)

    def _units(self, seconds: Any) -> Any:
        """Units since 1970, for an array or a tensor of float64 seconds on the wall clock."""
        if self.unit == "business_hours":
            # A night shift belongs to the day on which it begins.
            days = _floor((seconds - self.hours[0][0]) / SECONDS_PER_DAY)
            worked = self._business_days(days) * self._open_seconds
            for opens, closes in self.hours:
                since = seconds - days * SECONDS_PER_DAY - opens
                worked = worked + (abs(since) - abs(since - (closes - opens)) + closes - opens) / 2
            return worked / 3600
        days = seconds / SECONDS_PER_DAY
        if self.unit == "months":
            return (days * 12 / _exactly(DAYS_PER_YEAR, days)).round()
        if self.unit == "half_months":
            months, day = _month_and_day(_floor(days))
            return 2 * months + _floor((day - self.split_day) / 32) + 1
        return self._business_days(days) if self.unit == "business_days" else days

    def _business_days(self, days: Any) -> Any:
        weeks = _floor((days + 3) / 7)  # 1970 began on a Thursday.
        counted = days - self.weekmask.count("0") * weeks
        for weekday, is_open in enumerate(self.weekmask.rstrip("0")):
            if is_open == "0":
                counted = counted - (_floor((days + 2 - weekday) / 7) - weeks + 1)
        return counted

    def _advance(self, units: Tensor, by: Tensor) -> Tensor:
        """``units + by``, and further by the holidays in between."""
        if not self.holidays:
            return units + by
        days = np.array(self.holidays, dtype=np.float64)
        starts = days if self.unit == "days" else self._business_days(days)
        day = units.new_tensor(self._open_seconds / 3600 if self.hours else 1)
        worked = units - day * _count_up_to(starts, units / day) + by
        return worked + day * _count_up_to(starts - np.arange(len(starts)), worked / day)

    def _on_wall(self, seconds: Tensor) -> Tensor:
        if self.zone is None:
            return seconds
        changes, shifts = _zone_table(self.zone)
        if not self.takes_utc:
            # Where midnight is skipped, the day's first moment stands for it.
            at_midnight = (changes + shifts[:-1]) % SECONDS_PER_DAY == 0
            changes = changes + (at_midnight & (np.diff(shifts) > 0))
        return seconds + seconds.new_tensor(shifts.tolist())[_count_up_to(changes, seconds).long()]


@lru_cache(maxsize=64)
def _clock_of(frequency: Any, zone: str | None) -> Clock | None:
    n, kind = float(frequency.n), type(frequency)
    if kind.__name__ in _MONTHS:
        return Clock("months", n * _MONTHS[kind.__name__], zone)
    if kind in (offsets.Day, offsets.Week):
        return Clock("days", n * (7 if kind is offsets.Week else 1), zone)
    if isinstance(frequency, offsets.Tick):
        return Clock("days", pd.Timedelta(frequency) / pd.Timedelta(days=1), zone)
    if kind in (offsets.SemiMonthBegin, offsets.SemiMonthEnd):
        split_day = frequency.day_of_month + (kind is offsets.SemiMonthEnd)
        return Clock("half_months", n, zone, split_day=split_day)
    if kind is offsets.WeekOfMonth:
        return Clock("half_months", 2 * n, zone, split_day=32)
    if kind is offsets.DateOffset:
        parts = dict(frequency.kwds or {"days": 1})
        if parts.keys() <= {"years", "months"}:
            months = 12 * parts.get("years", 0) + parts.get("months", 0)
            return Clock("half_months", 2 * n * months, zone, split_day=32)
        if parts.keys() <= {"weeks", "days", "hours", "minutes", "seconds"}:
            return Clock("days", frequency.n * timedelta(**parts) / timedelta(days=1), zone)
    if isinstance(frequency, offsets.BusinessDay | offsets.BusinessHour) and not frequency.offset:
        return _business_clock(frequency, zone)
    return None


def _business_clock(frequency: Any, zone: str | None) -> Clock:
    n, calendar = float(frequency.n), frequency.calendar or np.busdaycalendar()
    weekmask = "".join("01"[int(is_open)] for is_open in calendar.weekmask)
    holidays = tuple(calendar.holidays.astype(np.int64).tolist())
    if isinstance(frequency, offsets.BusinessHour):
        opens, closes = (
            [3600 * time.hour + 60 * time.minute for time in times]
            for times in (frequency.start, frequency.end)
        )
        hours = tuple(
            (a, a + (b - a) % SECONDS_PER_DAY) for a, b in zip(opens, closes, strict=True)
        )
        return Clock("business_hours", n, zone, weekmask, hours, holidays=holidays)
    if "0" not in weekmask:
        return Clock("days", n, zone, holidays=holidays)
    return Clock("business_days", n, zone, weekmask, holidays=holidays)


@cache
def _tzinfo(zone: str) -> tzinfo:
    if fixed := re.fullmatch(r"(?:UTC)?([+-])([01]\d|2[0-3]):([0-5]\d)", zone):
        shift = timedelta(hours=int(fixed[2]), minutes=int(fixed[3]))
        return timezone(-shift if fixed[1] == "-" else shift)
    try:
        return ZoneInfo(zone)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise ValueError(
            f"{zone!r} is no time zone. Give a name such as 'Europe/Berlin', or a fixed offset "
            "such as '+05:30'."
        ) from error


@cache
def _zone_table(zone: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """When a zone's clocks change, and its shifts from UTC before, between and after."""

    def shift(seconds: NDArray[np.int64]) -> NDArray[np.int64]:
        moments = pd.DatetimeIndex(seconds.astype("datetime64[s]"), tz="UTC")
        return moments.tz_convert(_tzinfo(zone)).tz_localize(None).values.view(np.int64) - seconds

    first, last = np.array(ZONE_TABLE_SPAN, dtype="datetime64[s]").view(np.int64)
    days = np.arange(first, last, SECONDS_PER_DAY)
    shifts = shift(days)
    changed = np.flatnonzero(np.diff(shifts))
    before, after = days[changed], days[changed + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        is_before = shift(middle) == shifts[changed]
        before, after = np.where(is_before, middle, before), np.where(is_before, after, middle)
    return after, shifts[np.r_[0, changed + 1]]


def _count_up_to(table: NDArray[Any], values: Tensor) -> Tensor:
    """How many entries of a sorted table are at most each value. ONNX has no ``searchsorted``."""
    bits = len(table).bit_length()
    padded = values.new_tensor([-np.inf, *table.tolist(), *[np.inf] * (2**bits - len(table))])
    count = torch.zeros_like(values, dtype=torch.int64)
    for bit in reversed(range(bits)):
        count = torch.where(padded[count + 2**bit] <= values, count + 2**bit, count)
    return count.double()


def _month_and_day(days: Any) -> tuple[Any, Any]:
    """Months since 1970 and the day of the month, by Hinnant's ``civil_from_days``."""
    days = days + 719_468  # From 1 March of the year 0, so that a leap day ends its year.
    centuries = _floor((4 * days + 3) / 146_097)
    days = days - _floor(146_097 * centuries / 4)
    years = _floor((4 * days + 3) / 1461)
    days = days - _floor(1461 * years / 4)
    months = _floor((5 * days + 2) / 153)
    day = days - _floor((153 * months + 2) / 5) + 1
    return 12 * (100 * centuries + years - 1970) + months + 2, day


def _floor(values: Any) -> Any:
    return values.floor() if isinstance(values, Tensor) else np.floor(values)


def _exactly(number: float, like: Any) -> Any:
    """An exported graph would round a Python float to float32."""
    return like.new_tensor(number) if isinstance(like, Tensor) else number
