"""Cut batches of windows from series, without ever copying all the windows."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from freeformer_forecast.nn.inputs import Inputs
from freeformer_forecast.training.shifts import add_shifts

Array = NDArray[Any]

# A flat or empty window takes its level and spread from this many rows before it.
HISTORY_ROWS = 1_024
# One training window in this many has no calendar. A prime, so that it meets every phase.
CALENDAR_DROPOUT = 17


class Shape(NamedTuple):
    """The steps of a window."""

    lookback: int
    shift: int
    horizon: int

    @property
    def length(self) -> int:
        return self.lookback + self.shift + self.horizon


def pad_rows(values: Array, before: int, length: int) -> Array:
    """``values`` after ``before`` rows of NaN, and followed by as many as make up ``length``."""
    if len(values) == length:
        return values
    padded = np.full((length, *values.shape[1:]), np.nan, values.dtype)
    padded[before : before + len(values)] = values
    return padded


@dataclass
class Table:
    """One series. Its arrays are (rows, columns) on the same rows, with NaN for what is unknown.

    A window may reach outside the rows, where everything is missing.
    """

    target: Array
    origins: Array | None = None
    """For each window, how many rows precede its forecast. By default, all that can teach."""
    past_covariates: Array | None = None
    future_covariates: Array | None = None
    weight: Array | None = None
    position: Array | None = None
    """(rows,) step numbers on the calendar's clock."""
    static_covariates: Array | None = None
    """(1 or variates, columns)."""
    earlier: Array | None = None
    """The target's rows before the first, which only tell its sign, level and spread."""
    seen: int = 0
    """How many of the first rows an earlier fit may have trained on."""


def training_origins(rows: int, shape: Shape, *, whole: bool = False) -> Array:
    """With ``whole``, only windows that lie inside the rows. Others are padded."""
    if whole:
        return np.arange(shape.lookback, rows - shape.shift - shape.horizon + 1)
    return np.arange(min(shape.lookback, max(1, rows // 4)), rows - shape.shift)


class Batch(NamedTuple):
    """The network's inputs, and what the loss needs as (batch, horizon or 1, variates)."""

    inputs: Inputs
    future_target: Tensor | None = None
    sample_weight: Tensor | None = None
    unit: Tensor | None = None
    """Each series' robust deviation, in which its errors are measured."""

    def map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        def changed(parts: Sequence[Any]) -> list[Any]:
            return [None if part is None else change(part) for part in parts]

        return Batch(Inputs(*changed(self.inputs)), *changed(self[1:]))

    def to(self, device: torch.device) -> Batch:
        return self.map(lambda part: part.to(device))


def fixed_sample(total: int, count: int) -> Array:
    """Up to ``count`` sorted numbers, at random: a stride could fall in step with a daily cycle."""
    return np.sort(np.random.default_rng(0).permutation(total)[:count])


def _join(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 or arrays[0] is None else np.concatenate(arrays)


class Windows:
    """The windows of one or more tables, whose rows lie end to end. Indexing gives a batch.

    The index is an array of window numbers, or that and each window's variates (windows, count).
    ``extra_past`` more rows of past covariates serve a forecast that rolls forward. ``variates``
    says which of the network's columns the tables hold, if not all.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        shape: Shape,
        *,
        labelled: bool = True,
        extra_past: int = 0,
        variates: Array | None = None,
    ) -> None:
        self.tables, self.shape, self.labelled = tables, shape, labelled
        self.extra_past, self.variates = extra_past, variates
        self.target = _join([table.target for table in tables])
        self.past_covariates = _join([table.past_covariates for table in tables])
        self.future_covariates = _join([table.future_covariates for table in tables])
        self.weight = _join([table.weight for table in tables])
        self.position = _join([table.position for table in tables])
        self.effects: Array | None = None
        """(rows, variates): the future covariates' effect, to hand out in their place."""
        self.past_columns: Array | None = None
        """(1, columns): the past covariates to hand out, if not all."""
        self.shift_share = 0.0
        """The share of variates that get a level shift, in training."""
        self.profiles: tuple[Array, Array] | None = None
        """Cross-fitted calendar profiles (folds, variates, bins), and each row's fold."""
        statics = [t.static_covariates for t in tables if t.static_covariates is not None]
        rows = max(map(len, statics), default=0)
        stacked = [np.broadcast_to(static, (rows, static.shape[1])) for static in statics]
        self.static_covariates = np.stack(stacked) if stacked else None

        edges = np.cumsum([0, *(len(table.target) for table in tables)])
        self.firsts, self.ends = edges[:-1], edges[1:]
        self.limits = self.ends
        """For each table, the row from which targets are hidden."""
        origins = [
            training_origins(len(one.target), shape) if one.origins is None else one.origins
            for one in tables
        ]
        self.owners = np.repeat(np.arange(len(tables)), list(map(len, origins)))
        self.origins = _join(origins) + self.firsts[self.owners]
        # Shared with every subset.
        self._cache: dict[Any, Any] = {}

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def n_variates(self) -> int:
        return int(self.target.shape[1])

    @property
    def n_past_columns(self) -> int:
        """In a batch."""
        if self.past_columns is not None:
            return int(self.past_columns.shape[1])
        return 0 if self.past_covariates is None else int(self.past_covariates.shape[1])

    @cached_property
    def row_owners(self) -> Array:
        return np.repeat(np.arange(len(self.tables)), self.ends - self.firsts)

    def visible(self) -> Array:
        """The target in float64, with NaN for what is hidden or has no weight."""
        is_hidden = (np.arange(len(self.target)) >= self.limits[self.row_owners])[:, None]
        is_hidden = is_hidden if self.weight is None else is_hidden | (self.weight == 0)
        return np.where(is_hidden, np.nan, self.target.astype(np.float64))

    def subset(self, keep: Array | slice, limits: Array | None = None) -> Self:
        """The windows that the index or mask ``keep`` picks, sharing this object's arrays."""
        part = copy.copy(self)
        part.origins, part.owners = self.origins[keep], self.owners[keep]
        part.limits = self.limits if limits is None else limits
        return part

    def with_shifts(self, share: float) -> Self:
        part = copy.copy(self)
        part.shift_share = share
        return part

    def evidence(self) -> float:
        """Roughly how many independent forecasts the windows hold. Series move together."""
        firsts = np.flatnonzero(np.diff(self.owners, prepend=-1))
        spans = np.maximum.reduceat(self.origins, firsts) - self.origins[firsts] + 1
        stretches = spans.mean() / self.shape.horizon**0.5
        return float(stretches * (len(firsts) * self.n_variates) ** 0.75)

    def unseen(self) -> Array:
        """Which windows have only targets that no earlier fit has trained on."""
        seen = self.firsts + np.array([table.seen for table in self.tables])
        return self.origins + self.shape.shift >= seen[self.owners]

    def with_targets(self) -> Self:
        """The windows that have a value to learn, and a value before it to learn from."""
        masks = ~np.isnan(self.target), ~np.isnan(self.visible())
        seen, scored = (np.cumsum(np.append(0, mask.any(1))) for mask in masks)
        first, ends = self.origins + self.shape.shift, self.ends[self.owners]
        last = np.minimum(first + self.shape.horizon, ends)
        has_past = seen[self.origins] > seen[self.firsts[self.owners]]
        return self.subset(has_past & (scored[last] > scored[np.minimum(first, ends)]))

    @cached_property
    def units(self) -> Array:
        """(tables, variates): the mean deviation from the median, without the wildest values."""
        values = pd.DataFrame(self.visible())
        moves = (values - values.groupby(self.row_owners).transform("median")).abs()
        cap = 4 * moves.groupby(self.row_owners).quantile(0.97).to_numpy()[self.row_owners]
        moves = np.minimum(moves, np.where(cap > 0, cap, np.inf))
        units = moves.groupby(self.row_owners).mean().to_numpy()
        # A constant column has no error to measure, so any unit will do.
        return np.where(units > 0, units, 1).astype(self.target.dtype)

    def __getitem__(self, key: Array | tuple[Array, Array]) -> Batch:
        indices, chosen = key if isinstance(key, tuple) else (key, None)
        indices = np.atleast_1d(indices)
        origins, owners = self.origins[indices], self.owners[indices]
        lookback, shift, horizon = self.shape

        def cut(name: str, first: int, count: int, columns: Array | None = chosen) -> Any:
            limits = self.limits if name == "target" and first >= 0 else self.ends
            runs = self._runs(name, origins + first, count, columns)
            if runs is None:
                return None
            lowest, highest = (
                self.firsts[owners] - origins - first,
                limits[owners] - origins - first,
            )
            if lowest.max() > 0 or highest.min() < count:
                steps = np.arange(count)
                outside = (steps < lowest[:, None]) | (steps >= highest[:, None])
                np.copyto(runs, np.nan, where=outside[:, None])
            return torch.from_numpy(runs).mT

        def around(name: str, columns: Array | None = None) -> Any:
            runs = cut(name, -lookback, self.shape.length, columns)
            if runs is None or not shift:
                return runs
            return torch.cat([runs[:, :lookback], runs[:, lookback + shift :]], 1)

        def pick(values: Array | None) -> Any:
            if values is None:
                return None
            is_whole = chosen is None or values.shape[1] == 1
            return torch.from_numpy(values[owners] if is_whole else values[owners[:, None], chosen])

        past, position = cut("target", -lookback, lookback), around("position")
        variates = self.variates[None] if chosen is None and self.variates is not None else chosen
        inputs = Inputs(
            past,
            cut("past_covariates", -lookback, lookback + self.extra_past, self.past_columns),
            around("future_covariates") if self.effects is None else None,
            pick(self.static_covariates),
            None if position is None else position[..., 0],
            self._history(past.numpy(), origins, owners, chosen),
            None if variates is None else torch.from_numpy(variates),
            pick(self._first_negatives()) < torch.from_numpy(origins)[:, None],
            around("effects", chosen),
            self._profiles(origins, owners, chosen),
            None if self.past_columns is None else torch.from_numpy(self.past_columns),
        )
        if not self.labelled:
            return Batch(inputs)
        future = cut("target", shift, horizon)
        if inputs.history is not None:
            # Before a variate's first value, nothing tells its level.
            unseen = inputs.history[..., 0].isnan() & past.isnan().all(1)
            future = future.masked_fill(unseen.unsqueeze(1), torch.nan)
        unit = pick(self.units).unsqueeze(1)
        if self.shift_share:
            add_shifts(past.numpy(), future.numpy(), unit.numpy(), self.shift_share, origins)
        return Batch(inputs, future, cut("weight", shift, horizon), unit)

    def _profiles(self, origins: Array, owners: Array, variates: Array | None) -> Tensor | None:
        if self.profiles is None:
            return None
        profiles, folds = self.profiles
        middles = origins + self.shape.shift + self.shape.horizon // 2
        folds = folds[np.minimum(middles, self.limits[owners] - 1)]
        variates = np.arange(self.n_variates) if variates is None else variates
        # Some windows go without, so that a new column or another series is still forecast well.
        is_kept = (origins[:, None] + 7 * variates) % CALENDAR_DROPOUT > 0
        return torch.from_numpy(profiles[folds[:, None], variates] * is_kept[..., None])

    def _runs(self, name: str, firsts: Array, count: int, columns: Array | None) -> Array | None:
        """(windows, columns, count) rows from ``firsts`` on."""
        if (values := getattr(self, name)) is None:
            return None
        margin = self.shape.length + self.extra_past
        if self._cache.get(name, (None,))[0] is not values:
            # With time last, a window is one block of memory.
            padded = pad_rows(values.reshape(len(values), -1), margin, len(values) + 2 * margin)
            self._cache[name] = values, np.ascontiguousarray(padded.T)
        by_column = self._cache[name][1]
        columns = np.arange(len(by_column)) if columns is None else columns
        return sliding_window_view(by_column, count, 1)[columns, (firsts + margin)[:, None]]

    def _first_negatives(self) -> Array:
        """(tables, variates): the row of each series' first negative value."""
        if "negatives" not in self._cache:
            rows = np.where(self.target < 0, np.arange(len(self.target))[:, None], len(self.target))
            firsts = np.minimum.reduceat(rows, self.firsts)
            for number, table in enumerate(self.tables):
                if table.earlier is not None and len(table.earlier):
                    firsts[number, (table.earlier < 0).any(0)] = -1
            self._cache["negatives"] = firsts
        return self._cache["negatives"]

    def _history(
        self, past: Array, origins: Array, owners: Array, variates: Array | None
    ) -> Tensor | None:
        """The recent mean and deviation at each flat or empty window's end; NaN elsewhere."""
        # Two values that differ rule out nearly every window, at almost no cost.
        windows, columns = np.nonzero(~(np.abs(past[:, -min(5, past.shape[1])] - past[:, -1]) > 0))
        suspects = past[windows, :, columns]
        flat = ~(np.fmax.reduce(suspects, axis=1) > np.fmin.reduce(suspects, axis=1))
        # A window that holds its series' first row has nothing before it.
        has_more = origins - self.shape.lookback > self.firsts[owners]
        has_more |= [self.tables[owner].earlier is not None for owner in owners]
        flat &= has_more[windows] | np.isnan(suspects).all(1)
        if not flat.any():
            return None
        history = np.full((len(past), past.shape[2], 2), np.nan)
        rows_from_end = origins - 1 - self.ends[owners]
        for window, column in zip(windows[flat].tolist(), columns[flat].tolist(), strict=True):
            variate = column if variates is None else int(variates[window, column])
            running = self._running_moments(int(owners[window]), variate)
            history[window, column] = running[rows_from_end[window]]
        return torch.from_numpy(history)

    def _running_moments(self, owner: int, variate: int) -> Array:
        if (owner, variate) not in self._cache:
            table = self.tables[owner]
            values = table.target[:, variate].astype(np.float64)
            if table.earlier is not None:
                values = np.append(table.earlier[:, variate], values)
            # The variance is updated as the window slides, which a huge level would spoil.
            level = np.nan_to_num(values[np.isfinite(values).argmax()])
            span = self.shape.lookback + HISTORY_ROWS
            recent = pd.Series(values - level).rolling(span, min_periods=1)
            running = [recent.mean().ffill() + level, recent.std(ddof=0).ffill()]
            self._cache[owner, variate] = np.stack(running, -1)
        return self._cache[owner, variate]
