"""Everything that the forecaster has seen."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from freeformer_forecast.config import check_variates
from freeformer_forecast.darts.columns import column_mismatch, listed
from freeformer_forecast.darts.tables import empty_columns, refuse_infinite, require_values
from freeformer_forecast.sktime import frames
from freeformer_forecast.sktime.features import Features
from freeformer_forecast.sktime.history import History, Rows, grid_for, place, union
from freeformer_forecast.sktime.inference import find_timeline, require_same_frequency
from freeformer_forecast.sktime.timeline import Timeline
from freeformer_forecast.training.windows import Array, pad_rows

Key = tuple[Hashable, ...]
# The key of a single series, and of an `X` that serves every instance.
EVERY: Key = ()


@dataclass(frozen=True)
class Panel:
    """The instances' histories by key. A single series is a panel of one, with the empty key."""

    timeline: Timeline
    columns: pd.Index
    """Every column that `y` has had, in the order of arrival."""
    features: Features
    level_names: tuple[Hashable, ...]
    histories: dict[Key, History]
    common: Rows | None = None
    """The encoded rows of an `X` that is indexed by time alone. An instance's own rows win."""

    @classmethod
    def start(
        cls,
        y: pd.DataFrame,
        X: pd.DataFrame | None,
        features: Features,
        fitted: Timeline | None = None,
    ) -> Self:
        check_variates(y.shape[1])
        longest = max(
            (rows for _, rows in frames.instances(y.index)), key=lambda r: r.stop - r.start
        )
        times = frames.times_of(y.index[longest])
        level = y.index.levels[-1] if isinstance(y.index, pd.MultiIndex) else times
        timeline = find_timeline(times, getattr(level, "freq", None))
        if fitted is not None and fitted.utc_offset and timeline.utc_offset is not None:
            timeline = replace(timeline, utc_offset=fitted.utc_offset)
        frames.require_distinct_names(y.columns)
        panel = cls(timeline, y.columns, features, tuple(y.index.names[:-1]), {}).merge(y, X)
        for key, history in panel.histories.items():
            require_values(history.targets.values, y.columns, frames.describe("y", key))
        return panel

    def split(self, index: pd.Index, values: Array, name: str) -> dict[Key, Rows]:
        if index.nlevels != len(self.level_names) + 1 and (name, index.nlevels) != ("X", 1):
            raise ValueError(
                f"`{name}` has {index.nlevels} index levels, and the fitted `y` had "
                f"{len(self.level_names) + 1}. Keep the same levels."
            )
        stamps = frames.times_of(index)
        try:
            times = np.asarray(self.timeline.to_plain(stamps, f"`{name}`"))
        except ValueError:
            # Once more by instance, to name the one at fault.
            for key, rows in frames.instances(index):
                self.timeline.to_plain(stamps[rows], frames.describe(name, key))
            raise
        return {key: Rows(times[rows], values[rows]) for key, rows in frames.instances(index)}

    def split_features(self, X: pd.DataFrame | None, *, may_omit_past: bool) -> dict[Key, Rows]:
        if X is None:
            return {}
        if self.features.columns.empty and not X.columns.empty:
            raise ValueError("The forecaster was trained without `X`. Leave it out.")
        encoded = self.features.encode(X, may_omit_past=may_omit_past)
        index = X.index
        if (is_closed := self.timeline.is_closed(frames.times_of(index))).any():
            index, encoded = index[~is_closed], encoded[~is_closed]
        return self.split(index, encoded, "X") if encoded.size else {}

    def only(self, instance: Hashable) -> Self:
        """One instance, by its label. A single series needs none."""
        key = (
            EVERY if instance is None else instance if isinstance(instance, tuple) else (instance,)
        )
        if key not in self.histories:
            first = next(iter(self.histories))
            example = first[0] if len(first) == 1 else first or None
            raise ValueError(
                f"`instance` must name one of the fitted series, such as {example!r}. "
                f"Got {instance!r}."
            )
        return replace(self, histories={key: self.histories[key]})

    def places_of(self, columns: pd.Index) -> Any:
        """Where those columns are among the panel's: an index array, or a slice for all of them."""
        if columns.equals(self.columns) or frames.goes_by_position(columns, self.columns):
            return slice(None)
        return self.columns.get_indexer(columns)

    def with_values(self, places: Any) -> Array:
        """Those of the ``places`` whose column has a value in some instance."""
        empty = np.arange(len(self.columns))
        for history in self.histories.values():
            if len(empty):
                empty = np.intersect1d(empty, empty_columns(history.targets.values))
        return np.setdiff1d(np.arange(len(self.columns))[places], empty)

    def _with_columns(self, columns: pd.Index) -> Self:
        """With room for those that are new."""
        places = self.places_of(columns)
        if isinstance(places, slice) or (places >= 0).all():
            return self
        if (places < 0).all():
            raise column_mismatch("`y`", self.columns, columns)
        new = columns[places < 0]
        frames.require_distinct_names(known := self.columns.append(new))
        check_variates(len(known))
        warnings.warn(
            f"`y` has the new columns {listed(new)}. Check their spelling. They are "
            "forecast from their own rows until an update with `update_params=True` learns them.",
            stacklevel=7,
        )
        wider = {key: history.with_columns(len(new)) for key, history in self.histories.items()}
        return replace(self, columns=known, histories=wider)

    def merge(self, y: pd.DataFrame, X: pd.DataFrame | None) -> Self:
        """With new rows, which move their instances' cutoffs. Old rows after those are dropped."""
        values = y.to_numpy()
        values = values if values.dtype == np.float32 else values.astype(np.float64, copy=False)
        refuse_infinite(values, y.index, y.columns, "`y`")
        instances, given = (
            self.split(y.index, values, "y"),
            self.split_features(X, may_omit_past=False),
        )
        panel = self._with_columns(y.columns)
        timeline, columns, histories = (
            self.timeline,
            panel.places_of(y.columns),
            dict(panel.histories),
        )
        shared = given.pop(EVERY, None) if self.level_names else None
        common, grids = union(self.common, shared), {}
        for key, new in instances.items():
            label, old = frames.describe("y", key), panel.histories.get(key)
            known = old and old.targets.times
            if (span := (id(known), new.times[0], new.times[-1])) not in grids:
                grids[span] = grid_for(known, new.times, timeline, label)
            grid = grids[span]
            dtype = values.dtype if old is None else np.result_type(values, old.targets.values)
            merged = np.full((len(grid), len(panel.columns)), np.nan, dtype)
            if old is not None:
                place(merged, grid, old.targets, timeline, label)
            place(merged, grid, new, timeline, label, columns)
            if key and old is None:
                require_same_frequency(timeline, new.times, grid, len(instances), label)
            own = None if old is None else old.features
            own = union(own, given.get(key, own and shared))
            if len(self.features.columns) and not reaches([common, own], new.times[0]):
                raise ValueError(
                    f"The forecaster uses `X`, and has none for these rows of {label}. Pass `X` "
                    "on the same stamps, with NaN for what is unknown."
                )
            first = new.times[0] if old is None else min(new.times[0], old.first_stamp)
            histories[key] = History(Rows(grid, merged), own, first)
        return replace(panel, histories=histories, common=common)

    def require_windows(self, lookback: int, before: Self) -> None:
        """Refuse a cutoff that has moved back to where too few rows are kept."""
        for key, old in before.histories.items():
            history = self.histories[key]
            rows, kept = len(history.targets.times), len(old.targets.times)
            if rows < min(lookback, kept) and not history.is_whole:
                raise ValueError(
                    f"This update moves the cutoff of {frames.describe('y', key)} back beyond the "
                    f"last {kept} rows, which are all that is kept. Pass the {lookback} rows "
                    "that end at the new cutoff."
                )

    def padded(self, length: int) -> Self:
        """With at least that many rows of each instance. The added ones come first, and are NaN."""
        longer, histories = by_identity(self.timeline.reaching_back), dict(self.histories)
        for key, history in self.histories.items():
            times, values = history.targets
            if (lacking := length - len(times)) > 0:
                rows = Rows(longer(times, length), pad_rows(values, lacking, length))
                histories[key] = replace(history, targets=rows)
        return replace(self, histories=histories)

    def tail(self, length: int) -> Self:
        """With at most that many rows of each instance."""
        end_of = by_identity(lambda grid: grid[-length:].copy(deep=True))
        histories = {
            key: one.tail(end_of(one.targets.times)) if len(one.targets.times) > length else one
            for key, one in self.histories.items()
        }
        if (common := self.common) is not None:
            # Twice the length, for the instances that lag behind.
            newest = max(np.asarray(one.targets.times)[-1] for one in histories.values())
            if (first := common.times.searchsorted(newest) - 2 * length) > 0:
                common = common.within(common.times[first]).copy()
        return replace(self, histories=histories, common=common)


def reaches(parts: list[Rows | None], stamp: Any) -> bool:
    return any(part is not None and len(part.times) and part.times[-1] >= stamp for part in parts)


def by_identity(function: Callable[..., Any]) -> Callable[..., Any]:
    """Call it once for the same objects, which many instances share. They need not be hashable."""
    results: dict[tuple[int, ...], Any] = {}

    def remembered(*arguments: Any) -> Any:
        if (key := tuple(map(id, arguments))) not in results:
            # The arguments are held too, so that no other object gets their ids.
            results[key] = function(*arguments), arguments
        return results[key][0]

    return remembered
