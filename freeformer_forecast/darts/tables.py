"""Turn Darts series into checked arrays on the same rows."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import torch
from darts import TimeSeries

from freeformer_forecast.darts.columns import ColumnMatcher
from freeformer_forecast.nn.calendar import Cycles
from freeformer_forecast.training.cycles import clock_of
from freeformer_forecast.training.windows import Array, pad_rows

KINDS = ("series", "past_covariates", "future_covariates", "static_covariates")


class Facts(TypedDict):
    """What the first training data fixed. Plain values, so that Darts' safe loader takes them."""

    columns: dict[str, list[list[str]]]
    clock: tuple[str, float] | None
    frequencies: tuple[float, ...]
    has_gaps: bool


def no_facts() -> Facts:
    return Facts(columns={kind: [] for kind in KINDS}, clock=None, frequencies=(), has_gaps=False)


def describe(kind: str, number: int, count: int) -> str:
    """How an error names one of the user's series."""
    return f"`{kind}`" if count == 1 else f"`{kind}[{number}]`"


def require_series(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Darts takes a frame for a list of series, and fails on it with a KeyError."""
    for name, given in (dict(zip(KINDS[:3], args, strict=False)) | kwargs).items():
        first = given[0] if isinstance(given, list | tuple) and given else given
        if isinstance(first, pd.DataFrame | pd.Series | np.ndarray):
            raise TypeError(
                f"`{name}` must be a Darts TimeSeries or a list of them. Convert the "
                f"{type(first).__name__} with `TimeSeries.from_dataframe` or `from_values`."
            )


def one_each(
    kind: str, companions: Sequence[TimeSeries] | None, count: int
) -> Sequence[TimeSeries | None]:
    if companions is None:
        return [None] * count
    if len(companions) != count:
        raise ValueError(
            f"`{kind}` holds {len(companions)} series and `series` holds {count}. "
            "Pass one for each target series."
        )
    return companions


def stamps(series: TimeSeries) -> Any:
    """The time index itself. Darts' public property copies it."""
    return series._time_index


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


def _locate(index: Any, time: Any) -> int | None:
    if isinstance(index, pd.RangeIndex):
        row, off_grid = divmod(time - index.start, index.step)
        return None if off_grid else int(row)
    row = int(index.searchsorted(time))
    return row if row < len(index) and index[row] == time else None


def _offset(target: TimeSeries, other: TimeSeries, label: str) -> int | None:
    """The row of ``other`` at the target's first time, or None if they do not meet."""
    if target.has_datetime_index != other.has_datetime_index or target.freq != other.freq:
        raise ValueError(
            f"{label} has the frequency {other.freq_str!r} and the target {target.freq_str!r}. "
            "Resample it to the target's."
        )
    ours, theirs = stamps(target), stamps(other)
    if theirs[0] <= ours[0]:
        return _locate(theirs, ours[0])
    row = _locate(ours, theirs[0])
    return None if row is None else -row


class Reader:
    """Reads rows of a target and its companions, with the columns in the network's order."""

    def __init__(self, facts: Facts, *, learn: bool) -> None:
        self.clock = None if facts["clock"] is None else Cycles(*facts["clock"])
        self.matchers = {kind: ColumnMatcher(facts["columns"][kind], learn=learn) for kind in KINDS}

    def order(self, kind: str, columns: pd.Index, label: str) -> list[int] | None:
        return self.matchers[kind].order([str(name) for name in columns.tolist()], label)

    def rows(self, series: TimeSeries, rows: range, order: list[int] | None, label: str) -> Array:
        """The values on ``rows``, with NaN where those lie outside the series."""
        first, stop = (min(max(row, 0), len(series)) for row in (rows.start, rows.stop))
        values = values_of(series, slice(first, stop))
        refuse_infinite(values, stamps(series)[first:stop], series.components, label)
        values = np.ascontiguousarray(values if order is None else values[:, order])
        return pad_rows(values, min(max(-rows.start, 0), len(rows)), len(rows))

    def aligned(
        self,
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
            first, last = (stamps(target)[0] + row * target.freq for row in (needed[0], needed[-1]))
            raise ValueError(
                f"{label} runs from {other.start_time()} to {other.end_time()}, and has to cover "
                f"the target's steps from {first} to {last}. {advice}"
            )
        return self.rows(other, range(rows.start + offset, rows.stop + offset), order, label)

    def static(self, series: TimeSeries, order: list[int] | None, label: str) -> Array:
        table = series.static_covariates
        if table is None:
            raise ValueError(f"The model uses static covariates, and {label} has none.")
        columns = self.order("static_covariates", table.columns, f"{label}'s static covariates")
        values = table.to_numpy(dtype=np.float64, copy=True)
        if np.isinf(values).any():
            name = table.columns[np.isinf(values).any(0)][0]
            raise ValueError(f"The static covariate {name!r} of {label} is infinite.")
        values = values if columns is None else values[:, columns]
        return values if order is None or len(values) == 1 else values[order]

    def position(self, index: Any, rows: range) -> Array | None:
        """Step numbers for ``rows`` of a time index: NaN outside it, or if it has another clock."""
        if self.clock is None:
            return None
        if clock_of(getattr(index, "freq", None)) != self.clock:
            return np.full(len(rows), np.nan)
        seconds = seconds_since_1970(index.values[max(rows.start, 0) : rows.stop])
        steps = self.clock.position(torch.from_numpy(seconds)).numpy()
        return pad_rows(steps, max(-rows.start, 0), len(rows))


def seconds_since_1970(times: Array) -> Array:
    return (times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
