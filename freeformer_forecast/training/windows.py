"""Cut batches of windows from series, without ever copying all the windows."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]

# A flat or empty window takes its level and spread from this many rows before it.
HISTORY_ROWS = 1_024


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
    """One series. Its arrays are (rows, columns) on the same rows, with NaN for what is unknown."""

    target: Array
    starts: Array
    """The first row of each window."""
    past_covariates: Array | None = None
    future_covariates: Array | None = None
    weight: Array | None = None
    position: Array | None = None
    """(rows,) step numbers on the calendar's clock."""
    static_covariates: Array | None = None
    """(1 or variates, columns)."""
    earlier: tuple[Array, list[int] | None] | None = None
    """The target's rows before the first, and where each variate is in them if not in order."""

    def padded_to(self, length: int) -> Self:
        """With the target extended to the rows that the covariates reach."""
        position = None if self.position is None else pad_rows(self.position, 0, length)
        return replace(self, target=pad_rows(self.target, 0, length), position=position)


class Batch(NamedTuple):
    """The network's inputs, in its order, then what the loss needs."""

    past_target: Tensor
    past_covariates: Tensor | None = None
    future_covariates: Tensor | None = None
    static_covariates: Tensor | None = None
    position: Tensor | None = None
    history: Tensor | None = None
    future_target: Tensor | None = None
    sample_weight: Tensor | None = None
    unit: Tensor | None = None
    """(batch, 1, variates): each series' standard deviation, in which its errors are measured."""
    variates: Tensor | None = None
    """(batch, count): which variates each window holds, if not all of them."""

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        return self[:6]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        parts: list[Any] = [None if part is None else change(part) for part in self]
        return Batch(*parts)

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda part: part.to(device))


class BatchSource(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, indices: Array) -> Batch: ...


def fixed_sample(source: BatchSource, count: int) -> Array:
    """Up to ``count`` window numbers, at random: a stride could fall in step with a daily cycle."""
    return np.random.default_rng(0).permutation(len(source))[:count]


def moments(values: Array) -> Array:
    """The mean and standard deviation of each column's values, (columns, 2); NaN if it has none."""
    # Offsets from the lowest value keep a constant column's deviation at exactly zero.
    low = np.fmin.reduce(values, axis=0).astype(np.float64)
    offsets = values - low
    missing = np.isnan(offsets)
    count = np.maximum(len(values) - missing.sum(0), 1)
    offsets[missing] = 0
    mean = offsets.sum(0) / count
    offsets -= mean
    offsets[missing] = 0
    return np.stack([low + mean, np.sqrt(np.einsum("ij,ij->j", offsets, offsets) / count)], -1)


def _join(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 or arrays[0] is None else np.concatenate(arrays)


class Windows:
    """The windows of one or more tables. Indexing with an array of window numbers gives a batch.

    A second index, (windows, count), picks each window's variates. A batch holds future covariates
    and targets for the shape's horizon. ``extra_past`` more rows of past covariates serve a
    forecast that rolls forward.
    """

    def __init__(
        self, tables: Sequence[Table], shape: Shape, *, labelled: bool = True, extra_past: int = 0
    ) -> None:
        self.tables, self.shape, self.labelled = tables, shape, labelled
        self.lookback, self.shift, self.horizon = lookback, shift, horizon = shape
        self.target = _join([table.target for table in tables])
        self.past_covariates = _join([table.past_covariates for table in tables])
        self.future_covariates = _join([table.future_covariates for table in tables])
        self.weight = _join([table.weight for table in tables])
        self.position = _join([table.position for table in tables])
        statics = [t.static_covariates for t in tables if t.static_covariates is not None]
        rows = max(map(len, statics), default=0)
        stacked = [np.broadcast_to(static, (rows, static.shape[1])) for static in statics]
        self.static_covariates = np.stack(stacked) if stacked else None

        self.first_rows = np.cumsum([0, *(len(table.target) for table in tables)])
        self.owners = np.repeat(np.arange(len(tables)), [len(table.starts) for table in tables])
        self.starts = _join([table.starts for table in tables]) + self.first_rows[self.owners]
        self._past_steps = np.arange(lookback + extra_past)
        self._future_steps = lookback + shift + np.arange(horizon)
        self._all_steps = np.concatenate([np.arange(lookback), self._future_steps])
        self._histories: dict[tuple[int, int], Array] = {}

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def n_variates(self) -> int:
        return int(self.target.shape[1])

    @property
    def n_columns(self) -> int:
        """Of targets and covariates together."""
        arrays = (self.target, self.past_covariates, self.future_covariates)
        return sum(values.shape[1] for values in arrays if values is not None)

    @property
    def has_covariates(self) -> bool:
        return self.n_columns > self.n_variates or self.static_covariates is not None

    @cached_property
    def units(self) -> Array:
        """(tables, variates). A constant column has no error to measure, so any unit will do."""
        deviations = np.stack([moments(table.target)[:, 1] for table in self.tables])
        return np.where(deviations > 0, deviations, 1).astype(self.target.dtype)

    def subset(self, keep: Array) -> Self:
        """The windows that the index or mask ``keep`` picks, sharing this object's arrays."""
        part = copy.copy(self)
        part.starts, part.owners = self.starts[keep], self.owners[keep]
        return part

    def without_covariates(self, *, but_future: bool = False) -> Self:
        part = copy.copy(self)
        part.past_covariates = part.static_covariates = None
        part.future_covariates = self.future_covariates if but_future else None
        return part

    def with_targets(self) -> Self:
        """The windows that have a value to learn, and a value before it to learn from."""
        known = ~np.isnan(self.target)
        counted = known if self.weight is None else known & (self.weight > 0)
        seen, scored = (np.cumsum(np.append(0, mask.any(1))) for mask in (known, counted))
        ends = self.starts + self.lookback
        first = ends + self.shift
        has_past = seen[ends] > seen[self.first_rows[self.owners]]
        return self.subset(has_past & (scored[first + self.horizon] > scored[first]))

    def __getitem__(self, key: Array | tuple[Array, Array]) -> Batch:
        indices, variates = key if isinstance(key, tuple) else (key, None)
        starts, owners = self.starts[indices], self.owners[indices]

        def cut(values: Array | None, steps: Array) -> Any:
            if values is None:
                return None
            return torch.from_numpy(values.take(starts[:, None] + steps, axis=0))

        def pick(values: Array | None, rows: Array) -> Any:
            return None if values is None else torch.from_numpy(values[rows])

        def cut_variates(values: Array | None, steps: Array) -> Any:
            if values is None or variates is None:
                return cut(values, steps)
            runs = sliding_window_view(values, len(steps), axis=0)
            return torch.from_numpy(runs[starts[:, None] + steps[0], variates]).mT

        def pick_variates(values: Array | None) -> Any:
            if values is None or variates is None or values.shape[1] == 1:
                return pick(values, owners)
            return torch.from_numpy(values[owners[:, None], variates])

        past = cut_variates(self.target, self._past_steps[: self.lookback])
        history = self._history(past.numpy(), starts, owners, variates)
        batch = Batch(
            past,
            cut(self.past_covariates, self._past_steps),
            cut(self.future_covariates, self._all_steps),
            pick_variates(self.static_covariates),
            pick(self.position, starts + self.lookback - 1),
            history,
            variates=None if variates is None else torch.from_numpy(variates),
        )
        if not self.labelled:
            return batch
        future = cut_variates(self.target, self._future_steps)
        if history is not None:
            # Before a variate's first value, nothing tells its level.
            unseen = history[..., 0].isnan() & past.isnan().all(1)
            future = future.masked_fill(unseen.unsqueeze(1), torch.nan)
        return batch._replace(
            future_target=future,
            sample_weight=cut_variates(self.weight, self._future_steps),
            unit=pick_variates(self.units).unsqueeze(1),
        )

    def _history(
        self, past: Array, starts: Array, owners: Array, variates: Array | None
    ) -> Tensor | None:
        """The recent mean and deviation at each flat or empty window's end; NaN elsewhere."""
        # Two values that differ rule out nearly every window, at almost no cost.
        windows, columns = np.nonzero(~(np.abs(past[:, 0] - past[:, -1]) > 0))
        suspects = past[windows, :, columns]
        flat = ~(np.fmax.reduce(suspects, axis=1) > np.fmin.reduce(suspects, axis=1))
        if not flat.any():
            return None
        history = np.full((len(past), past.shape[2], 2), np.nan)
        rows_from_end = starts + self.lookback - 1 - self.first_rows[owners + 1]
        for window, column in zip(windows[flat].tolist(), columns[flat].tolist(), strict=True):
            variate = column if variates is None else int(variates[window, column])
            running = self._running_moments(int(owners[window]), variate)
            history[window, column] = running[rows_from_end[window]]
        return torch.from_numpy(history)

    def _running_moments(self, owner: int, variate: int) -> Array:
        if (owner, variate) not in self._histories:
            table = self.tables[owner]
            values = table.target[:, variate].astype(np.float64)
            if table.earlier is not None:
                rows, order = table.earlier
                values = np.append(rows[:, order[variate] if order else variate], values)
            # The variance is updated as the window slides, which a huge level would spoil.
            level = np.nan_to_num(values[np.isfinite(values).argmax()])
            recent = pd.Series(values - level).rolling(self.lookback + HISTORY_ROWS, min_periods=1)
            running = [recent.mean().ffill() + level, recent.std(ddof=0).ffill()]
            self._histories[owner, variate] = np.stack(running, -1)
        return self._histories[owner, variate]
