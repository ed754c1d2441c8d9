"""The steps that could have made some time stamps, each with a price for what it assumes.

A price is in nats: the log of the number of patterns that are as simple.
"""

import itertools
import math
from collections.abc import Iterator
from datetime import time
from typing import Any

import numpy as np
import pandas as pd
from pandas import offsets
from pandas.tseries.frequencies import to_offset

from freeformer_forecast.sktime.slots import Slots, in_week
from freeformer_forecast.training.windows import Array

DAY, HOUR = pd.Timedelta(days=1), pd.Timedelta(hours=1)
WORKING_WEEK = [True] * 5 + [False] * 2

Priced = tuple[offsets.BaseOffset | Slots, float]


def commonest(values: Any) -> Any:
    unique, counts = np.unique(values, return_counts=True)
    return unique[counts.argmax()]


def likely_steps(index: pd.DatetimeIndex) -> Iterator[Priced]:
    """For two or more sorted stamps, which may have rows missing. The plainest come first."""
    if len(index) > 2 and (inferred := pd.infer_freq(index)):
        yield to_offset(inferred), 0
    wall = index.tz_localize(None)
    gap = pd.Timedelta(commonest(np.diff(wall.values)))
    if gap >= 28 * DAY:
        months = int(commonest(np.diff(wall.year * 12 + wall.month))) or 1
        for kind in (offsets.MonthEnd, offsets.MonthBegin, offsets.BMonthEnd, offsets.BMonthBegin):
            yield kind(months), 0
        yield pd.DateOffset(months=months), 0
    if gap == DAY and wall[-1] - wall[0] >= 7 * DAY:
        yield offsets.BusinessDay(), 0
    if gap >= DAY and not gap % DAY:
        yield offsets.Day(gap.days), 0
    yield _tick(pd.Timedelta(commonest(np.diff(index.values)))), 0
    if gap >= DAY:
        for step in _calendar_steps(wall, gap):
            if all(map(step.is_on_offset, wall)):
                yield step, 0
    if pd.Timedelta(seconds=1) <= gap < 7 * DAY and not DAY % min(gap, DAY):
        yield from _opening_times(wall, min(gap, DAY))


def _tick(length: pd.Timedelta) -> offsets.BaseOffset:
    """In its largest whole unit below a day."""
    hours, rest = divmod(length, HOUR)
    return to_offset(length) if rest else offsets.Hour(hours)


def _calendar_steps(wall: pd.DatetimeIndex, gap: pd.Timedelta) -> Iterator[offsets.BaseOffset]:
    """Half-months, a weekday of each month, and fiscal quarters and years."""
    for day in sorted(set(wall.day) & set(range(2, 28)))[:1]:
        yield offsets.SemiMonthBegin(day_of_month=day)
        yield offsets.SemiMonthEnd(day_of_month=day)
    weekday = wall[0].weekday()
    if gap < 28 * DAY or (wall.weekday != weekday).any():
        return
    yield offsets.LastWeekOfMonth(weekday=weekday)
    yield offsets.WeekOfMonth(week=min((wall[0].day - 1) // 7, 3), weekday=weekday)
    for month, variation in itertools.product(range(1, 13), ("nearest", "last")):
        year = {"weekday": weekday, "startingMonth": month, "variation": variation}
        yield offsets.FY5253(**year)
        for quarter in (4, 1, 2, 3):
            yield offsets.FY5253Quarter(qtr_with_extra_week=quarter, **year)


def _opening_times(wall: pd.DatetimeIndex, step: pd.Timedelta) -> Iterator[Priced]:
    """Weekly patterns that leave out days, times of day, both, or any slots that never occur."""
    per_day = DAY // step
    weeks, rest = in_week(wall)
    start = int(commonest(rest % step.value))
    numbers = weeks * 7 * per_day + (rest - start) // step.value
    seen = np.bincount(numbers % (7 * per_day), minlength=7 * per_day).reshape(7, per_day) > 0
    slots = np.arange(7 * per_day).reshape(7, per_day)
    passes = (numbers[-1] - slots) // slots.size - (numbers[0] - 1 - slots) // slots.size

    # One absence is an outage, so it takes two to tell a closure, unless it is a weekend.
    days = seen.any(1) | (passes.min(1) < 2)
    if (seen.any(1) <= WORKING_WEEK).all() and passes[5:].all():
        days[5:] = False
    times = seen.any(0) | (passes[days].sum(0) < 2)
    for open_days, open_times in itertools.product((days | True, days), (times | True, times)):
        is_open = np.outer(open_days, open_times)
        price = _price(open_times) + (open_days.tolist() != WORKING_WEEK) * _price(open_days)
        yield _as_step(is_open, step, start), price
    each = is_open & (seen | (passes < 2))
    if (each != is_open).any():
        yield _as_step(each, step, start), price + _price((each == is_open).ravel())


def _edges(is_open: Array) -> tuple[Array, Array]:
    """Where a circular pattern opens, and where it closes."""
    before = np.roll(is_open, 1)
    return np.flatnonzero(is_open & ~before), np.flatnonzero(~is_open & before)


def _price(is_open: Array) -> float:
    return 2 * len(_edges(is_open)[0]) * math.log(len(is_open))


def _as_step(is_open: Array, step: pd.Timedelta, start: int) -> offsets.BaseOffset | Slots:
    """For (weekdays, times of day). An offset if pandas has one, as only that has a calendar."""
    days, times = is_open.max(1), is_open.max(0)
    weekmask = "".join("01"[int(day)] for day in days)
    if step == DAY:
        return offsets.Day() if days.all() else offsets.CustomBusinessDay(weekmask=weekmask)
    is_hourly = not step % HOUR and not start % pd.Timedelta(minutes=1).value
    if is_hourly and not times.all() and (is_open == np.outer(days, times)).all():
        opens, closes = _edges(times)
        closes = np.roll(closes, -int(closes[0] < opens[0]))

        def on_clock(slots: Array) -> list[time]:
            return [pd.Timestamp(start + slot * step.value).time() for slot in slots]

        return offsets.CustomBusinessHour(
            step // HOUR, weekmask=weekmask, start=on_clock(opens), end=on_clock(closes)
        )
    return Slots(tuple((start + np.flatnonzero(is_open) * step.value).tolist()))
