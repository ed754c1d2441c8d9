"""Check and tidy the user's frames, and split a panel into its instances."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_float_dtype, is_integer_dtype, is_numeric_dtype

from freeformer_forecast.darts.columns import column_mismatch


def in_time_order(data: Any, label: str) -> Any:
    if not isinstance(data, pd.Series | pd.DataFrame) or is_nested(data):
        return data
    if (index := without_arrow(data.index)) is not data.index:
        data = data.set_axis(index)
    if (times := times_of(index)).hasnans:
        raise ValueError(
            f"Row {times.isna().argmax()} of {label} has no time stamp. Drop or mend it."
        )
    if not len(times):
        raise ValueError(f"{label} has no rows.")
    if not (isinstance(times, pd.DatetimeIndex | pd.PeriodIndex) or is_integer_dtype(times)):
        raise TypeError(
            f"{label} must be indexed by time stamps, periods or integers, and has labels such as "
            f"{times[0]!r}. Convert them, with `pandas.to_datetime` for example."
        )
    is_sorted = index.is_monotonic_increasing
    if not index.is_unique:
        raise ValueError(
            f"{label} has the stamp {index[index.duplicated()][0]} more than once. Keep one row "
            "for each stamp, or average them."
        )
    if data.ndim == 2 and not data.columns.is_unique:
        twice = data.columns[data.columns.duplicated()][0]
        raise ValueError(f"{label} has the column {twice!r} more than once. Rename or drop one.")
    return data if is_sorted else data.sort_index()


def is_nested(data: pd.Series | pd.DataFrame) -> bool:
    """sktime's nested panels hold a series in each cell, and their index names the instances."""
    return data.ndim == 2 and not data.empty and isinstance(data.iloc[0, 0], pd.Series)


def without_arrow(index: Any) -> Any:
    """Arrow stamps and dates as a ``DatetimeIndex``, since sktime refuses them."""
    if isinstance(index, pd.MultiIndex):
        level = without_arrow(index.levels[-1])
        return index if level is index.levels[-1] else index.set_levels(level, level=-1)
    if not (isinstance(getattr(index, "dtype", None), pd.ArrowDtype) and index.dtype.kind == "M"):
        return index
    zone = getattr(index.dtype.pyarrow_dtype, "tz", None)
    stamps = pd.DatetimeIndex(index.array.__arrow_array__().to_numpy(), name=index.name)
    return stamps if zone is None else stamps.tz_localize("UTC").tz_convert(zone)


def times_of(index: pd.Index) -> pd.Index:
    return index.get_level_values(-1) if isinstance(index, pd.MultiIndex) else index


def as_numbers(column: pd.Series, label: str) -> pd.Series:
    """A column of any type as floats, or an error that names the first value that is no number."""
    if is_numeric_dtype(column):
        return column.astype(np.float64)
    values = column.astype(object)
    numbers = pd.to_numeric(values, errors="coerce").astype(np.float64)
    if (text := numbers.isna() & values.notna()).any():
        is_all_text = numbers.isna().all()
        raise (TypeError if is_all_text else ValueError)(
            f"Column {column.name!r} of {label} holds {values[text].iloc[0]!r} at "
            f"{column.index[text][0]}, which is no number. Use NaN for a missing value. A "
            "categorical column can go in `X`, and cannot be forecast."
        )
    return numbers


def numeric_targets(y: Any) -> Any:
    """``y`` with every column in a type that sktime takes for numbers."""

    def is_ready(dtype: Any) -> bool:
        return isinstance(dtype, np.dtype) and (is_float_dtype(dtype) or is_integer_dtype(dtype))

    def converted(column: pd.Series) -> pd.Series:
        if isinstance(column.dtype, pd.Float32Dtype):
            return column.astype(np.float32)
        return column if is_ready(column.dtype) else as_numbers(column, "`y`")

    if isinstance(y, pd.Series):
        return converted(y)
    if not isinstance(y, pd.DataFrame) or y.empty or all(map(is_ready, set(y.dtypes))):
        return y
    return y if is_nested(y) else y.apply(converted)


def by_name(frame: pd.DataFrame, columns: pd.Index, label: str) -> pd.DataFrame:
    """``frame`` with exactly ``columns``. An array's columns have no names, and go by position."""
    if frame.columns.equals(columns):
        return frame
    if set(frame.columns) == set(columns):
        return frame[columns]
    numbered = pd.RangeIndex(len(columns))
    if len(frame.columns) == len(columns) and (
        frame.columns.equals(numbered) or (len(columns) == 1 and columns.equals(numbered))
    ):
        return frame.set_axis(columns, axis=1)
    raise column_mismatch(label, columns, frame.columns)


def instances(index: pd.Index) -> Iterator[tuple[tuple[Hashable, ...], slice]]:
    """Each instance's key and rows, in a sorted index. A single series has the empty key."""
    if not isinstance(index, pd.MultiIndex):
        yield (), slice(None)
        return
    changes = np.any([np.diff(codes, prepend=-2) != 0 for codes in index.codes[:-1]], axis=0)
    starts = np.flatnonzero(changes)
    for key, start, stop in zip(index[starts], starts, [*starts[1:], len(index)], strict=True):
        yield key[:-1], slice(start, stop)


def describe(name: str, key: tuple[Hashable, ...]) -> str:
    return f"`{name}`" + (f" (instance {key[0] if len(key) == 1 else key!r})" if key else "")
