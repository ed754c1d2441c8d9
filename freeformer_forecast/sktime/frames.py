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


def is_plain(data: Any) -> bool:
    """A series over time, or a frame that is not nested."""
    if isinstance(data, pd.DataFrame):
        return not is_nested(data)
    return isinstance(data, pd.Series) and data.index.nlevels == 1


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


def repeated(index: pd.Index, count: int, name: str) -> pd.MultiIndex:
    """``count`` times over, under a new first level that numbers them."""
    inner = index if isinstance(index, pd.MultiIndex) else pd.MultiIndex.from_arrays([index])
    codes = [np.arange(count).repeat(len(inner)), *(np.tile(one, count) for one in inner.codes)]
    return pd.MultiIndex([range(count), *inner.levels], codes, names=[name, *inner.names])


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


def goes_by_position(given: pd.Index, known: pd.Index) -> bool:
    """An array's columns have no names."""
    if len(given) != len(known) or set(given) == set(known):
        return False
    numbered = pd.RangeIndex(len(known))
    return bool(given.equals(numbered) or (len(known) == 1 and known.equals(numbered)))


def by_name(frame: pd.DataFrame, columns: pd.Index, label: str) -> pd.DataFrame:
    """``frame`` with exactly ``columns``."""
    if frame.columns.equals(columns):
        return frame
    if goes_by_position(frame.columns, columns):
        return frame.set_axis(columns, axis=1)
    if set(frame.columns) != set(columns):
        raise column_mismatch(label, columns, frame.columns)
    return frame[columns]


def require_distinct_names(columns: pd.Index) -> None:
    """Darts knows columns by their names as text."""
    if columns.map(str).has_duplicates:
        raise ValueError(f"Some columns of `y` have the same name as text: {list(columns)}.")


def instances(index: pd.Index) -> Iterator[tuple[tuple[Hashable, ...], slice]]:
    """Each instance's key and rows, in a sorted index. A single series has the empty key."""
    if not isinstance(index, pd.MultiIndex):
        yield (), slice(0, len(index))
        return
    changes = np.any([np.diff(codes, prepend=-2) != 0 for codes in index.codes[:-1]], axis=0)
    starts = np.flatnonzero(changes).tolist()
    firsts = index[starts]
    keys = zip(*map(firsts.get_level_values, range(index.nlevels - 1)), strict=True)
    yield from zip(keys, map(slice, starts, [*starts[1:], len(index)], strict=True), strict=True)


def describe(name: str, key: tuple[Hashable, ...]) -> str:
    return f"`{name}`" + (f" (instance {key[0] if len(key) == 1 else key!r})" if key else "")
