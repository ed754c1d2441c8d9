"""Training datasets: ours, which cuts whole batches, and an adapter for any other."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from darts import TimeSeries
from darts.logging import get_logger
from darts.utils.data import TorchTrainingDataset
from darts.utils.data.torch_datasets.utils import TorchTrainingSample

from freeformer_forecast.clock import Clock
from freeformer_forecast.config import check_variates
from freeformer_forecast.darts.facts import Facts
from freeformer_forecast.darts.private import stamps, weight_series
from freeformer_forecast.darts.tables import (
    Reader,
    as_list,
    describe,
    names_of,
    one_each,
    read_aligned,
    read_rows,
    require_values,
)
from freeformer_forecast.nn.inputs import Inputs
from freeformer_forecast.training.plan import Key
from freeformer_forecast.training.windows import (
    Array,
    Batch,
    Shape,
    Table,
    Windows,
    fixed_sample,
    pad_rows,
    training_origins,
)

logger = get_logger(__name__)

COVARIATES = ("past_covariates", "future_covariates")
# Of a dataset that gives one sample at a time, this many are held in memory for the estimates.
HELD_SAMPLES = 1_024


def darts_sample(inputs: Inputs, lookback: int) -> dict[str, Array | None]:
    """The first window of a batch, as the fields that all of Darts' samples share."""
    target, past, future, static = (None if x is None else x[0].numpy() for x in inputs[:4])
    return {
        "past_target": target,
        "past_covariates": None if past is None else past[:lookback],
        "historic_future_covariates": None if future is None else future[:lookback],
        "future_covariates": None if future is None else future[lookback:],
        "static_covariates": static,
    }


def sample_table(sample: Any, shape: Shape, future_target: Array | None = None) -> Table:
    """One of Darts' samples as a table that holds a single window."""

    def joined(past: Array | None, future: Array | None, shift: int = shape.shift) -> Any:
        if past is None:
            return None
        if future is not None:
            past = np.concatenate([pad_rows(past, 0, len(past) + shift), future])
        if np.isinf(past).any():
            raise ValueError("A sample of the dataset holds inf. Use NaN for a missing value.")
        return pad_rows(past[: shape.length], 0, shape.length)

    if len(sample.past_target) != shape.lookback:
        raise ValueError(
            f"The dataset's samples look back {len(sample.past_target)} steps, and the model's "
            f"`input_chunk_length` is {shape.lookback}. Make them equal."
        )
    return Table(
        joined(sample.past_target, future_target),
        np.array([shape.lookback]),
        joined(sample.past_covariates, getattr(sample, "future_past_covariates", None), 0),
        joined(sample.historic_future_covariates, sample.future_covariates),
        static_covariates=sample.static_covariates,
    )


class TrainingSet(TorchTrainingDataset):
    """Windows, and the facts that a model has once it has trained on them."""

    def __init__(
        self, windows: Windows, facts: Facts, samples: SampleBatches | None = None
    ) -> None:
        super().__init__()
        self.windows, self.facts, self.samples = windows, facts, samples

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> TorchTrainingSample:
        batch = self.windows[np.array([index])]
        target, weight = (
            None if x is None else x[0].numpy() for x in (batch.future_target, batch.sample_weight)
        )
        inputs = darts_sample(batch.inputs, self.windows.shape.lookback)
        return TorchTrainingSample(**inputs, future_target=target, sample_weight=weight)


class SampleBatches:
    """Batches from a dataset that gives one sample at a time."""

    def __init__(self, dataset: TorchTrainingDataset, shape: Shape) -> None:
        self.dataset, self.shape = dataset, shape

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, key: Key) -> Batch:
        indices, *variates = key if isinstance(key, tuple) else (key,)
        numbers = np.arange(len(indices))
        return self._windows(indices)[(numbers, variates[0]) if variates else numbers]

    def held(self) -> Windows:
        return self._windows(fixed_sample(len(self), HELD_SAMPLES))

    def _windows(self, indices: Array) -> Windows:
        tables = []
        for sample in map(self.dataset.__getitem__, indices.tolist()):
            if len(sample.future_target) != self.shape.horizon:
                raise ValueError(
                    f"The dataset's samples forecast {len(sample.future_target)} steps, and the "
                    f"model's `output_chunk_length` is {self.shape.horizon}. Make them equal."
                )
            table = sample_table(sample, self.shape, sample.future_target)
            if (weight := sample.sample_weight) is not None:
                table.weight = pad_rows(weight, self.shape.length - len(weight), self.shape.length)
            tables.append(table)
        return Windows(tables, self.shape)


class Sampling(NamedTuple):
    """Which windows of a series to take."""

    shape: Shape
    whole: bool
    """Whether they must lie inside the series."""
    stride: int
    max_samples: int | None
    context: int = 0
    """Leading rows that are no targets, if the series has more."""

    def origins(self, rows: int) -> Array:
        origins = training_origins(rows, self.shape, whole=self.whole)
        if len(origins) and origins[-1] >= self.context:
            origins = origins[origins >= self.context]
        if not len(origins) or (self.stride == 1 and self.max_samples is None):
            return origins
        # As in Darts, counted back from the last window that ends within the series.
        last = max(rows - self.shape.shift - self.shape.horizon, origins[0])
        return np.arange(last, origins[0] - 1, -self.stride)[: self.max_samples][::-1]


@dataclass
class Source:
    """The arguments of `fit` for training, or with ``prefix`` "val_" for validation."""

    prefix: str
    series: Any
    past_covariates: Any
    future_covariates: Any
    sample_weight: Any

    def __post_init__(self) -> None:
        self.series = as_list(self.prefix + "series", self.series)
        if isinstance(self.sample_weight, str):
            self.sample_weight = weight_series(self.sample_weight, self.series)
        for kind in (*COVARIATES, "sample_weight"):
            setattr(self, kind, one_each(self.prefix + kind, getattr(self, kind), len(self.series)))

    def label(self, kind: str, number: int) -> str:
        return describe(self.prefix + kind, number, len(self.series))


def common_clock(reader: Reader, sources: Sequence[Source]) -> Clock | None:
    frequencies = {one.freq for source in sources for one in source.series}
    first, *others = (reader.clock_of(frequency) for frequency in frequencies)
    return first if all(other == first for other in others) else None


def _seconds(index: Any) -> tuple[str, Array]:
    if isinstance(index, pd.RangeIndex):
        return "step", index.to_numpy()
    return "time", (index.values - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def _widened(values: Array, numbers: list[int] | None, width: int) -> Array:
    """In the network's order along the last axis, with NaN for the absent columns."""
    if numbers is None and values.shape[-1] == width:
        return values
    wide = np.full((*values.shape[:-1], width), np.nan, values.dtype)
    wide[..., numbers or slice(values.shape[-1])] = values
    return wide


def read_targets(
    reader: Reader, source: Source, clock: Clock | None, *, use_static: bool
) -> list[Table]:
    """A table for each series, with all that does not depend on the look-back."""
    matcher, seen = reader.matchers["series"], reader.facts["seen"]
    found = [matcher.numbers(names_of(target.components)) for target in source.series]
    width, tables = check_variates(matcher.width), []

    def timing(index: Any) -> tuple[Array | None, int]:
        kind, times = _seconds(index)
        n_seen = int(times.searchsorted(seen.get(kind, -np.inf), "right"))
        return clock and clock.positions(index), n_seen  # type: ignore[return-value]

    for number, (target, numbers) in enumerate(zip(source.series, found, strict=True)):
        label, index = source.label("series", number), stamps(target)
        if not len(target):
            raise ValueError(f"{label} has no rows. Leave it out.")
        table = Table(_widened(read_rows(target, range(len(target)), None, label), numbers, width))
        table.position, table.seen = reader.once(index, "timing", lambda: timing(index))  # noqa: B023
        if use_static:
            static = reader.static(target, label)
            is_shared = len(static) == 1
            table.static_covariates = static if is_shared else _widened(static.T, numbers, width).T
        if source.sample_weight is not None:
            weight = _read_weight(source.sample_weight[number], target, source, number)
            table.weight = _widened(weight, numbers, width)
        tables.append(table)
    return tables


def _read_weight(weight: TimeSeries, target: TimeSeries, source: Source, number: int) -> Array:
    label, rows = source.label("sample_weight", number), len(target)
    if weight.width not in (1, target.width):
        raise ValueError(f"{label} must have 1 or {target.width} columns, got {weight.width}.")
    values = read_aligned(weight, target, range(rows), range(rows - 1, rows), None, label)
    if (values < 0).any():
        raise ValueError(f"{label} is negative at {stamps(target)[(values < 0).any(1).argmax()]}.")
    if weight.width > 1 and set(weight.components) == set(target.components):
        values = values[:, weight.components.get_indexer(target.components)]
    return np.array(np.broadcast_to(np.nan_to_num(values), (rows, target.width)))


def read_covariates(reader: Reader, source: Source, tables: list[Table], gap: int) -> None:
    """Past covariates may end ``gap`` rows before their target."""
    for kind, spare in zip(COVARIATES, (gap, 0), strict=True):
        for number, other in enumerate(getattr(source, kind) or ()):
            target, label = source.series[number], source.label(kind, number)
            rows, order = range(len(target)), reader.order(kind, other.components, label)
            needed = range(max(len(rows) - spare, 1))
            setattr(tables[number], kind, read_aligned(other, target, rows, needed, order, label))


def cut_windows(source: Source, tables: list[Table], sampling: Sampling) -> Windows:
    shape, name = sampling.shape, f"`{source.prefix}series`"
    lengths = [len(table.target) for table in tables]
    if sampling.whole and max(lengths) < shape.length:
        shift = f" + `output_chunk_shift` {shape.shift}" if shape.shift else ""
        raise ValueError(
            f"{name if len(tables) == 1 else f'The longest of {name}'} has {max(lengths)} rows and "
            f"needs at least {shape.length}: `input_chunk_length` {shape.lookback} + "
            f"`output_chunk_length` {shape.horizon}{shift}. Lower those, or pass a longer series."
        )
    origins = {rows: sampling.origins(rows) for rows in set(lengths)}
    short = [number for number, rows in enumerate(lengths) if not len(origins[rows])]
    if short and sampling.whole:
        logger.warning(
            f"Training leaves out {len(short)} of the {len(tables)} {name}, which have fewer than "
            f"{shape.length} rows. The first is number {short[0]}. They can still be forecast."
        )
    kept = [
        _with_origins(table, origins[rows], shape.lookback)
        for table, rows in zip(tables, lengths, strict=True)
        if len(origins[rows])
    ]
    if not kept or not len(windows := Windows(kept, shape).with_targets()):
        raise ValueError(
            f"{name} has nothing to learn from: no value with a weight above zero follows another. "
            "Pass more data."
        )
    return windows


def _with_origins(table: Table, origins: Array, lookback: int) -> Table:
    """Without the rows before the first window, which ``max_samples_per_ts`` asks to leave out."""
    first = max(int(origins[0]) - lookback, 0)
    table.origins = origins - first
    if first:
        table.earlier, table.seen = table.target[:first], max(table.seen - first, 0)
        for name in ("target", *COVARIATES, "weight", "position"):
            if (values := getattr(table, name)) is not None:
                setattr(table, name, values[first:])
    return table


def require_unlearned_values(reader: Reader, tables: list[Table]) -> None:
    """A column that an earlier fit has learned may be empty, as it may be absent."""
    n_learned = reader.facts["blueprint"].get("n_variates", 0)
    for kind, field in (("series", "target"), *((kind, kind) for kind in COVARIATES)):
        if getattr(tables[0], field) is None or (n_learned and kind != "series"):
            continue
        first = n_learned * (kind == "series")
        arrays = [getattr(table, field)[:, first:] for table in tables]
        if np.isnan(arrays[0][-1]).any():
            require_values(np.concatenate(arrays), reader.matchers[kind].names[first:], f"`{kind}`")


def facts_after(
    reader: Reader, source: Source, blueprint: dict[str, Any], clock: Clock | None
) -> Facts:
    seen = dict(reader.facts["seen"])
    for index in map(stamps, source.series):
        kind, times = reader.once(index, "end", lambda: _seconds(index[-1:]))  # noqa: B023
        seen[kind] = max(seen.get(kind, -np.inf), float(times[0]))
    return Facts(
        blueprint=blueprint,
        columns={kind: matcher.layouts for kind, matcher in reader.matchers.items()},
        clock=asdict(clock) if clock and blueprint["cycles"] else None,
        seen=seen,
        summary=None,
    )
