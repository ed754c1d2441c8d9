"""Everything that the forecaster has seen, and its form for Darts."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from darts import TimeSeries
from sktime.forecasting.base import ForecastingHorizon

from freeformer_forecast.config import MAX_FORECAST_STEPS, check_count, check_variates
from freeformer_forecast.darts.tables import refuse_infinite, require_values
from freeformer_forecast.sktime import frames
from freeformer_forecast.sktime.features import Features
from freeformer_forecast.sktime.history import History, Rows, on_grid
from freeformer_forecast.sktime.inference import find_timeline, require_same_frequency
from freeformer_forecast.sktime.timeline import Timeline
from freeformer_forecast.training.windows import Array, pad_rows

Key = tuple[Hashable, ...]


class DartsInputs(NamedTuple):
    series: list[TimeSeries]
    past_covariates: list[TimeSeries] | None
    future_covariates: list[TimeSeries] | None


@dataclass(frozen=True)
class Panel:
    """The instances' histories by key. A single series is a panel of one, with the empty key."""

    timeline: Timeline
    columns: pd.Index
    features: Features
    level_names: tuple[Hashable, ...]
    histories: dict[Key, History]

    @classmethod
    def start(
        cls,
        y: pd.DataFrame,
        X: pd.DataFrame | None,
        features: Features,
        fitted: Timeline | None = None,
    ) -> Self:
        check_variates(y.shape[1])
        if y.columns.map(str).has_duplicates:
            raise ValueError(f"Some columns of `y` have the same name as text: {list(y.columns)}.")
        times = frames.times_of(y.index)
        longest = max((rows for _, rows in frames.instances(y.index)), key=lambda r: len(times[r]))
        level = y.index.levels[-1] if isinstance(y.index, pd.MultiIndex) else times
        timeline = find_timeline(times[longest], getattr(level, "freq", None))
        if fitted is not None and fitted.utc_offset and timeline.utc_offset is not None:
            timeline = replace(timeline, utc_offset=fitted.utc_offset)
        return cls(timeline, y.columns, features, tuple(y.index.names[:-1]), {}).merge(y, X)

    def _split(self, index: pd.Index, values: Array, name: str) -> dict[Key, Rows]:
        if index.nlevels != len(self.level_names) + 1:
            raise ValueError(
                f"`{name}` has {index.nlevels} index levels, and the fitted `y` had "
                f"{len(self.level_names) + 1}. Keep the same levels."
            )
        stamps = frames.times_of(index)
        try:
            times = self.timeline.to_plain(stamps, f"`{name}`")
        except ValueError:
            # Once more by instance, to name the one at fault.
            for key, rows in frames.instances(index):
                self.timeline.to_plain(stamps[rows], frames.describe(name, key))
            raise
        return {key: Rows(times[rows], values[rows]) for key, rows in frames.instances(index)}

    def _split_features(self, X: pd.DataFrame | None, *, may_omit_past: bool) -> dict[Key, Rows]:
        if X is None:
            return {}
        if self.features.columns.empty and not X.columns.empty:
            raise ValueError("The forecaster was trained without `X`. Leave it out.")
        encoded = self.features.encode(X, may_omit_past=may_omit_past)
        index = X.index
        if (is_closed := self.timeline.is_closed(frames.times_of(index))).any():
            index, encoded = index[~is_closed], encoded[~is_closed]
        return self._split(index, encoded, "X") if encoded.size else {}

    def merge(self, y: pd.DataFrame, X: pd.DataFrame | None) -> Self:
        """With new rows, which move their instances' cutoffs."""
        y = frames.by_name(y, self.columns, "`y`")
        values = y.to_numpy()
        values = values if values.dtype == np.float32 else values.astype(np.float64, copy=False)
        refuse_infinite(values, y.index, self.columns, "`y`")
        features, histories = self._split_features(X, may_omit_past=False), dict(self.histories)
        instances = self._split(y.index, values, "y")
        for key, targets in instances.items():
            label = frames.describe("y", key)
            history = History.merge(
                histories.get(key), targets, features.get(key), self.timeline, label
            )
            if key and key not in histories:
                require_same_frequency(
                    self.timeline, targets.times, history.targets.times, len(instances), label
                )
            require_values(history.targets.values, self.columns, label)
            known = history.features
            if len(self.features.columns) and (known is None or known.times[-1] < targets.times[0]):
                raise ValueError(
                    f"The forecaster uses `X`, and has none for these rows of {label}. Pass `X` "
                    "on the same stamps, with NaN for what is unknown."
                )
            histories[key] = history
        return replace(self, histories=histories)

    def tail(self, length: int, lookback: int) -> Self:
        for key, history in self.histories.items():
            times = history.targets.times
            if len(times) < lookback and times[0] > history.first_stamp:
                raise ValueError(
                    f"This update moves the cutoff of {frames.describe('y', key)} back beyond the "
                    f"last {length} rows, which are all that is kept. Pass the {lookback} rows "
                    "that end at the new cutoff."
                )
        tails = {key: history.tail(length) for key, history in self.histories.items()}
        return replace(self, histories=tails)

    def steps(self, fh: ForecastingHorizon) -> list[Array]:
        """For each instance, how many steps after its own cutoff each entry of ``fh`` is."""
        wanted, timeline = fh.to_pandas(), self.timeline
        if fh.is_relative and pd.api.types.is_integer_dtype(wanted):
            check_count("fh", wanted[-1], most=MAX_FORECAST_STEPS)
            timeline.require_step(fh.freq, "`fh`")
            return [wanted.to_numpy()] * len(self.histories)
        by_cutoff = {}
        for cutoff in {history.cutoff for history in self.histories.values()}:
            stamps = timeline.after(cutoff, wanted) if fh.is_relative else wanted
            plain = timeline.to_plain(stamps, "`fh`").sort_values()
            grid = timeline.between(cutoff, plain[-1], len(plain), "`fh`")
            by_cutoff[cutoff] = timeline.rows_in(grid, plain, "`fh`")
        return [by_cutoff[history.cutoff] for history in self.histories.values()]

    def index_at(self, steps: list[Array]) -> pd.Index:
        """The user's index for those steps."""
        made: dict[Any, Any] = {}
        for history, ahead in zip(self.histories.values(), steps, strict=True):
            if history.cutoff not in made:
                grid = self.timeline.starting(history.cutoff, int(ahead[-1]) + 1)
                whole = len(ahead) == ahead[-1]
                made[history.cutoff] = self.timeline.from_plain(grid[1:] if whole else grid[ahead])
        first, *others = (made[history.cutoff] for history in self.histories.values())
        if not self.level_names:
            return first
        keys = pd.MultiIndex.from_tuples(list(self.histories)).repeat(len(first))
        levels = [keys.get_level_values(level) for level in range(keys.nlevels)]
        return pd.MultiIndex.from_arrays(
            [*levels, first.append(others)], names=[*self.level_names, first.name]
        )

    def for_darts(
        self, lookback: int = 0, steps: list[Array] | None = None, X: pd.DataFrame | None = None
    ) -> DartsInputs:
        """Series of at least ``lookback`` rows, with the covariates to forecast ``steps``."""
        future_names, past_names = self.features.names(past=False), self.features.names(past=True)
        names = pd.Index([str(name) for name in self.columns.tolist()], dtype=object)
        given = self._split_features(X, may_omit_past=True)
        reach = max(int(ahead[-1]) for ahead in steps) if steps else 0
        series, past, future = [], [], []
        for number, (key, history) in enumerate(self.histories.items()):
            times, values = history.targets
            if (lacking := lookback - len(times)) > 0:
                times = self.timeline.starting(times[0] - lacking * self.timeline.step, lookback)
                values = pad_rows(values, lacking, lookback)
            series.append(TimeSeries(times, values, components=names, copy=False))
            if history.features is None:
                continue
            label, rows = frames.describe("X", key), lookback or len(times)
            grid = self.timeline.starting(times[-rows], rows + reach)
            parts = [history.features]
            if past_names:
                values = on_grid(parts, grid[:rows], self.timeline, label)[:, len(future_names) :]
                past.append(TimeSeries(grid[:rows], values, components=past_names, copy=False))
            if future_names:
                parts += [given[key]] if key in given else []
                last = grid[rows - 1 + steps[number][-1]] if steps else grid[0]
                if not any(len(part.times) and part.times[-1] >= last for part in parts):
                    raise ValueError(
                        f"{label} has to reach {self.timeline.cutoff(last)[0]} for this forecast. "
                        "Pass its future rows, or name the columns that are known only in the "
                        "past in `past_columns`."
                    )
                values = on_grid(parts, grid, self.timeline, label)[:, : len(future_names)]
                future.append(TimeSeries(grid, values, components=future_names, copy=False))
        return DartsInputs(series, past or None, future or None)
