"""Translate the user's time stamps to the regular, zoneless ones that Darts takes, and back."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import tzinfo
from typing import Any

import numpy as np
import pandas as pd
from darts.utils.utils import generate_index
from pandas import offsets
from pandas.tseries.frequencies import to_offset

from freeformer_forecast.training.windows import Array

# A grid with this many more rows than the data comes from a mistyped stamp.
MAX_EMPTY_ROWS = 100_000
MAX_EMPTY_SHARE = 20
DAY = pd.Timedelta(days=1)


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
    """Set if the steps are even in real time. They are otherwise even on the wall clock."""

    @property
    def _zone(self) -> tzinfo | None:
        return getattr(self.like, "tz", None)

    def to_plain(self, index: Any, label: str) -> Any:
        require_same_kind(index, self.like, label)
        if isinstance(index, pd.PeriodIndex):
            return index.to_timestamp()
        if self.utc_offset is not None:
            return index.tz_convert(None) + self.utc_offset
        return index if self._zone is None else index.tz_convert(self._zone).tz_localize(None)

    def from_plain(self, plain: Any) -> Any:
        if isinstance(self.like, pd.PeriodIndex):
            plain = plain.to_period(self.like.freq)
        elif self.utc_offset is not None:
            plain = (plain - self.utc_offset).tz_localize("UTC").tz_convert(self._zone)
        elif self._zone is not None:
            first_of_two = np.ones(len(plain), dtype=bool)
            plain = plain.tz_localize(
                self._zone, ambiguous=first_of_two, nonexistent="shift_forward"
            )
        return plain.rename(self.like.name)

    def cutoff(self, plain_stamp: Any) -> pd.Index:
        """sktime's form of a cutoff: an index of one stamp, which carries the frequency."""
        index = self.from_plain(self.starting(plain_stamp, 1))
        return pd.DatetimeIndex(index, freq=self.step) if self._zone is not None else index

    def starting(self, plain_stamp: Any, length: int) -> Any:
        if isinstance(self.step, int):
            return pd.RangeIndex(plain_stamp, plain_stamp + length * self.step, self.step)
        return pd.date_range(plain_stamp, periods=length, freq=self.step, unit=plain_stamp.unit)

    def between(self, first: Any, last: Any, rows_given: int, label: str) -> Any:
        """The grid from one plain stamp up to another."""
        first, last = (int(x) if isinstance(self.step, int) else x for x in (first, last))
        one_step = (first + self.step) - first
        if (last - first) / one_step > MAX_EMPTY_ROWS + MAX_EMPTY_SHARE * rows_given:
            ends = self.from_plain(pd.Index([first, last]))
            raise ValueError(
                f"{label} has {rows_given} rows between {ends[0]} and {ends[1]}, which leaves "
                f"nearly every step of {self._step_name} empty. Check its first and last stamps."
            )
        return generate_index(start=first, end=last, freq=self.step)

    def rows_in(self, grid: Any, plain: Any, label: str) -> Array:
        """Where each plain stamp is in ``grid``."""
        rows, misses = _locate(grid, plain)
        if misses.any():
            raise ValueError(
                f"{label} has the stamp {self.from_plain(plain[misses][:1])[0]}, which is off its "
                f"regular grid with a step of {self._step_name}. Resample it first."
            )
        return rows

    @property
    def _step_name(self) -> str:
        return str(getattr(self.step, "freqstr", self.step))


def _locate(grid: Any, plain: Any) -> tuple[Array, Array]:
    ours, theirs = np.asarray(grid), np.asarray(plain)
    rows = np.searchsorted(ours, theirs).clip(max=len(ours) - 1)
    return rows, ours[rows] != theirs if len(ours) else np.ones(len(theirs), dtype=bool)


def _commonest(gaps: Array) -> Any:
    values, counts = np.unique(gaps, return_counts=True)
    return values[counts.argmax()]


def _with_step(index: pd.DatetimeIndex, step: offsets.BaseOffset) -> Timeline:
    timeline = Timeline(index[:0], step)
    if index.tz is None or not isinstance(step, offsets.Tick):
        return timeline
    return replace(timeline, utc_offset=pd.Timedelta(index[0].utcoffset()))


def _likely_steps(index: pd.DatetimeIndex) -> Iterator[offsets.BaseOffset]:
    """Steps that could have made an index with rows missing, the coarsest first."""
    wall = index.tz_localize(None)
    gap = pd.Timedelta(_commonest(np.diff(wall.values)))
    if gap >= 28 * DAY:
        months = int(_commonest(np.diff(wall.year * 12 + wall.month))) or 1
        for kind in (offsets.MonthEnd, offsets.MonthBegin, offsets.BMonthEnd, offsets.BMonthBegin):
            yield kind(months)
        yield pd.DateOffset(months=months)
    if gap == DAY and wall[-1] - wall[0] >= 7 * DAY:
        yield offsets.BusinessDay()
    if gap >= DAY and not gap % DAY:
        yield offsets.Day(gap.days)
    yield to_offset(f"{pd.Timedelta(_commonest(np.diff(index.values))).value}ns")


def find_timeline(index: Any, known_step: offsets.BaseOffset | None = None) -> Timeline:
    """The timeline of a sorted index with no duplicates, which may have rows missing."""
    if isinstance(index, pd.PeriodIndex):
        starts = pd.period_range(index[0], periods=12).to_timestamp()
        return Timeline(index[:0], to_offset(pd.infer_freq(starts)))
    if not isinstance(index, pd.DatetimeIndex):
        step = int(_commonest(np.diff(index))) if len(index) > 1 else getattr(index, "step", 1)
        return Timeline(index[:0], step)
    if step := index.freq or known_step or (len(index) > 2 and pd.infer_freq(index)):
        return _with_step(index, to_offset(step))
    if len(index) < 2:
        raise ValueError("One time stamp does not tell the frequency. Set `y.index.freq`.")
    misses: dict[tuple[int, int], Timeline] = {}
    for step in _likely_steps(index):
        timeline = _with_step(index, _tidy(step))
        plain = timeline.to_plain(index, "`y`")
        grid = timeline.between(plain[0], plain[-1], len(plain), "`y`")
        misses[int(_locate(grid, plain)[1].sum()), len(misses)] = timeline
        if not min(misses)[0]:
            break
    # If none fits, the nearest one names the irregular stamp when the rows are placed.
    return misses[min(misses)]


def _tidy(step: offsets.BaseOffset) -> offsets.BaseOffset:
    """A tick in its largest whole unit."""
    if not isinstance(step, offsets.Tick):
        return step
    hours, rest = divmod(pd.Timedelta(step), pd.Timedelta(hours=1))
    return to_offset(pd.Timedelta(step)) if rest else offsets.Hour(hours)
