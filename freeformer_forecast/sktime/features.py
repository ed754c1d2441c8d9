"""Turn ``X`` into numbers: known-future columns, then those known only in the past."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype, is_object_dtype, is_string_dtype

from freeformer_forecast.darts.tables import refuse_infinite
from freeformer_forecast.sktime.frames import as_numbers, by_name
from freeformer_forecast.training.windows import Array

MAX_CATEGORIES = 500


def _categories(column: pd.Series) -> pd.Index | None:
    """The column's categories, or None if it holds numbers."""
    if is_numeric_dtype(column):
        return None
    seen = column.dropna().astype(object)
    if not isinstance(column.dtype, pd.CategoricalDtype):
        if not (is_object_dtype(column) or is_string_dtype(column)):
            raise TypeError(
                f"Column {column.name!r} of `X` has the type {column.dtype}. Convert it to numbers "
                "or categories, or drop it."
            )
        # Numbers saved as text stay numbers, and a stray word among them is an error later.
        if not len(seen) or pd.to_numeric(seen, errors="coerce").notna().mean() > 0.9:
            return None
    categories = pd.Index(sorted(seen.unique(), key=str), dtype=object)
    if len(categories) > MAX_CATEGORIES:
        raise ValueError(
            f"Column {column.name!r} of `X` has {len(categories)} categories, above the limit of "
            f"{MAX_CATEGORIES}. Group the rare ones, or pass an embedding as numeric columns."
        )
    return categories if len(categories) else None


@dataclass(frozen=True)
class Features:
    columns: pd.Index
    past_only: pd.Index
    categories: dict[Hashable, pd.Index]

    @classmethod
    def learn(cls, X: pd.DataFrame | None, past_only: Sequence[Hashable] | str | None) -> Self:
        columns = pd.Index([]) if X is None else X.columns
        wanted = (
            [past_only]
            if isinstance(past_only, str)
            else [*([] if past_only is None else past_only)]
        )
        if unknown := [name for name in wanted if name not in columns]:
            raise ValueError(f"`past_columns` names {unknown}, and `X` has {list(columns)}.")
        found = {} if X is None else {name: _categories(X[name]) for name in columns}
        categories = {name: seen for name, seen in found.items() if seen is not None}
        return cls(columns, columns[columns.isin(wanted)], categories)

    def _encoded_names(self, name: Hashable) -> list[str]:
        if name not in self.categories:
            return [str(name)]
        return [f"{name}={category}" for category in self.categories[name]]

    def names(self, *, past: bool) -> list[str]:
        """Of one kind's encoded columns."""
        columns = self.columns[self.columns.isin(self.past_only) == past]
        return [encoded for name in columns for encoded in self._encoded_names(name)]

    def sources(self) -> dict[str, Hashable]:
        """The column of ``X`` that each encoded one comes from."""
        return {encoded: name for name in self.columns for encoded in self._encoded_names(name)}

    def encode(self, X: pd.DataFrame, *, may_omit_past: bool = False) -> Array:
        """(rows, encoded columns). An unseen category counts as a missing value."""
        if may_omit_past and len(omitted := self.past_only.difference(X.columns, sort=False)):
            X = X.reindex(columns=X.columns.append(omitted))
        X = by_name(X, self.columns, "`X`")
        is_past = self.columns.isin(self.past_only)
        X = X.iloc[:, np.argsort(is_past, kind="stable")] if is_past.any() else X
        if self.categories or not all(map(is_numeric_dtype, set(X.dtypes))):
            values = np.column_stack([self._encode_column(column) for _, column in X.items()])
        else:
            values = X.to_numpy(np.float64, na_value=np.nan)
        if np.isinf(values).any():
            refuse_infinite(values, X.index, self.names(past=False) + self.names(past=True), "`X`")
        return values

    def _encode_column(self, column: pd.Series) -> Array:
        if column.name not in self.categories:
            return as_numbers(column, "`X`").to_numpy()
        categories = self.categories[column.name]
        codes = categories.get_indexer(column.astype(object))[:, None]
        return np.where(codes < 0, np.nan, codes == np.arange(len(categories)))
