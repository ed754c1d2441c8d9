"""Turn Darts series into checked arrays on the same rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from darts import TimeSeries

from freeformer_forecast.clock import Clock
from freeformer_forecast.darts.columns import ColumnMatcher
from freeformer_forecast.darts.facts import KINDS, Facts
from freeformer_forecast.darts.private import stamps
from freeformer_forecast.training.windows import Array, pad_rows

_WIDTHS = ("n_variates", "n_past_covariates", "n_future_covariates", "n_static_covariates")


def describe(kind: str, number: int, count: int) -> str:
    """How an error names one of the user's series."""
    return f"`{kind}`" if count == 1 else f"`{kind}[{number}]`"


def require_series(name: str, given: Any) -> None:
    """Darts takes a frame for a list of series, and fails on it with a KeyError."""
    first = given[0] if isinstance(given, list | tuple) and given else given
    if isinstance(first, pd.DataFrame | pd.Series | np.ndarray):
        raise TypeError(
            f"`{name}` must be a Darts TimeSeries or a list of them. Convert the "
            f"{type(first).__name__} with `TimeSeries.from_dataframe` or `from_values`."
        )


def as_list(name: str, series: Any) -> Any:
    require_series(name, series)
    if series is not None and not len(series):
        raise ValueError(f"`{name}` is empty. Pass a TimeSeries with rows, or a list of them.")
    return [series] if isinstance(series, TimeSeries) else series


def one_each(name: str, companions: Any, count: int) -> Any:
    """A single series serves every target."""
    require_series(name, companions)
    if isinstance(companions, TimeSeries):
        return [companions] * count
    if companions is not None and len(companions) != count:
        raise ValueError(
            f"`{name}` holds {len(companions)} series for {count} target series. Pass one for "
            "each, or a single TimeSeries for all."
        )
    return companions


def names_of(columns: pd.Index) -> list[str]:
    return list(map(str, columns.tolist()))


def values_of(series: TimeSeries, rows: slice = slice(None)) -> Array:
    """(rows, columns), without a copy if possible. A stochastic series gives its mean."""
    samples = series.all_values(copy=False)[rows]
    values = samples[..., 0] if samples.shape[-1] == 1 else samples.mean(-1)
    return np.asarray(values, dtype=np.float32 if values.itemsize <= 4 else np.float64)


def refuse_infinite(values: Array, index: pd.Index, columns: Any, label: str) -> None:
    if (infinite := np.isinf(values)).any():
        row, column = np.argwhere(infinite)[0]
        raise ValueError(
            f"Column {columns[column]!r} of {label} is {values[row, column]} at {index[row]}. "
            "Use NaN for a missing value."
        )


def empty_columns(values: Array) -> Array:
    """The positions of the columns with no value. The last row rules out most at no cost."""
    suspects = np.flatnonzero(np.isnan(values[-1]))
    return suspects[np.isnan(values[:, suspects]).all(0)]


def require_values(values: Array, names: Sequence[str], label: str) -> None:
    if (empty := empty_columns(values)).size:
        raise ValueError(
            f"Column {names[empty[0]]!r} of {label} has no value at all. Drop it, or fill it in."
        )


def read_rows(series: TimeSeries, rows: range, order: list[int] | None, label: str) -> Array:
    """The values on ``rows``, with NaN where those lie outside the series."""
    first = max(rows.start, 0)
    values = values_of(series, slice(first, max(rows.stop, 0)))
    if np.isinf(values).any():
        refuse_infinite(values, stamps(series)[first:], series.components, label)
    values = values if order is None else values[:, order]
    return pad_rows(values, min(first - rows.start, len(rows)), len(rows))


def _locate(index: Any, other: Any) -> int | None:
    """The row of ``index`` at which ``other`` starts, if there is one."""
    if isinstance(index, pd.RangeIndex):
        row, off_grid = divmod(other.start - index.start, index.step)
        return None if off_grid else int(row)
    times, time = index.values, other.values[0]
    row = int(times.searchsorted(time))
    return row if row < len(times) and times[row] == time else None


def _offset(target: TimeSeries, other: TimeSeries, label: str) -> int | None:
    """The row of ``other`` at the target's first time, or None if they do not meet."""
    if target.has_datetime_index != other.has_datetime_index or target.freq != other.freq:
        raise ValueError(
            f"{label} has the frequency {other.freq_str!r} and the target {target.freq_str!r}. "
            "Resample it to the target's."
        )
    if (row := _locate(stamps(other), stamps(target))) is not None:
        return row
    row = _locate(stamps(target), stamps(other))
    return None if row is None else -row


def read_aligned(
    other: TimeSeries,
    target: TimeSeries,
    rows: range,
    needed: range,
    order: list[int] | None,
    label: str,
    advice: str = "Extend it, with NaN for what is unknown.",
) -> Array:
    """The values of ``other`` on the target's ``rows``. It has to cover the ``needed`` ones."""
    offset = _offset(target, other, label)
    if offset is None or offset + needed.start < 0 or offset + needed.stop > len(other):
        ends = (needed.start, needed.stop - 1)
        first, last = (target.start_time() + row * target.freq for row in ends)
        raise ValueError(
            f"{label} runs from {other.start_time()} to {other.end_time()}, and has to cover "
            f"the target's steps from {first} to {last}. {advice}"
        )
    return read_rows(other, range(rows.start + offset, rows.stop + offset), order, label)


class Reader:
    """Matches the columns and the time stamps of one call's series to a model's."""

    def __init__(self, facts: Facts, zone: str | None, *, learn: bool) -> None:
        self.facts, self.zone = facts, zone
        self.clock = replace(Clock(**facts["clock"]), zone=zone) if facts["clock"] else None
        self.matchers = {
            kind: ColumnMatcher(
                facts["columns"][kind], facts["blueprint"].get(width, 0), learn=learn
            )
            for kind, width in zip(KINDS, _WIDTHS, strict=True)
        }
        self._remembered: dict[Any, Any] = {}

    def order(self, kind: str, columns: pd.Index, label: str) -> list[int] | None:
        return self.matchers[kind].order(names_of(columns), label)

    def static(self, series: TimeSeries, label: str) -> Array:
        """(1 or the series' columns, static covariates)."""
        table = series.static_covariates
        if table is None:
            raise ValueError(f"The model uses static covariates, and {label} has none.")
        columns = self.order("static_covariates", table.columns, f"{label}'s static covariates")
        values = table.to_numpy(dtype=np.float64, copy=True)
        if np.isinf(values).any():
            name = table.columns[np.isinf(values).any(0)][0]
            raise ValueError(f"The static covariate {name!r} of {label} is infinite.")
        return values if columns is None else values[:, columns]

    def once(self, index: Any, purpose: Any, compute: Callable[[], Any]) -> Any:
        """The series of a panel mostly share their stamps, and pandas is slow on each."""
        if isinstance(index, pd.RangeIndex):
            key: Any = (index.start, index.step, len(index), purpose)
        else:
            key = (index.values[0], index.freq, len(index), purpose, index.unit)
        if key not in self._remembered:
            self._remembered[key] = compute()
        return self._remembered[key]

    def clock_of(self, frequency: Any) -> Clock | None:
        return Clock.of(frequency, self.zone)

    def check_clock(self, frequency: Any, label: str) -> None:
        if self.clock is not None and self.clock_of(frequency) != self.clock:
            has = getattr(frequency, "freqstr", None)
            has = f"time steps of {has!r}" if has else "no time stamps"
            raise ValueError(
                f"The model learned calendar cycles on time steps of {self.clock.step:.4g} "
                f"{self.clock.unit.replace('_', ' ')}, and {label} has {has}. Give it a time index "
                "like the training data's, or train with `calendar=False`."
            )
