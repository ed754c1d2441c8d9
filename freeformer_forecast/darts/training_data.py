"""Training datasets: ours, which cuts whole batches, and an adapter for any other."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from darts import TimeSeries
from darts.logging import get_logger
from darts.utils.data import TorchTrainingDataset
from darts.utils.data.torch_datasets.utils import TorchTrainingSample
from darts.utils.data.utils import _process_sample_weight

from freeformer_forecast.config import check_count, check_variates
from freeformer_forecast.darts.tables import Reader, describe, one_each, require_values, stamps
from freeformer_forecast.training.windows import Array, Batch, Shape, Table, Windows, pad_rows

logger = get_logger(__name__)


def darts_sample(batch: Batch, lookback: int) -> dict[str, Array | None]:
    """The first window of a batch, as the fields that all of Darts' samples share."""
    target, past, future, static = (None if x is None else x[0].numpy() for x in batch[:4])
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
        np.zeros(1, dtype=int),
        joined(sample.past_covariates, getattr(sample, "future_past_covariates", None), 0),
        joined(sample.historic_future_covariates, sample.future_covariates),
        static_covariates=sample.static_covariates,
    )


class TrainingSet(TorchTrainingDataset):
    """The windows of the user's series. Training takes them from ``windows``, in whole batches."""

    def __init__(self, windows: Windows) -> None:
        super().__init__()
        self.windows = windows

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> TorchTrainingSample:
        batch = self.windows[np.array([index])]
        target, weight = (
            None if x is None else x[0].numpy() for x in (batch.future_target, batch.sample_weight)
        )
        inputs = darts_sample(batch, self.windows.shape.lookback)
        return TorchTrainingSample(**inputs, future_target=target, sample_weight=weight)


class SampleBatches:
    """Batches from a dataset that gives one sample at a time."""

    def __init__(self, dataset: TorchTrainingDataset, shape: Shape) -> None:
        self.dataset, self.shape = dataset, shape

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, indices: Array) -> Batch:
        return self.windows(indices)[np.arange(len(indices))]

    def windows(self, indices: Array) -> Windows:
        tables = []
        for sample in map(self.dataset.__getitem__, indices.tolist()):
            table = sample_table(sample, self.shape, sample.future_target)
            if (weight := sample.sample_weight) is not None:
                table.weight = pad_rows(weight, self.shape.length - len(weight), self.shape.length)
            tables.append(table)
        return Windows(tables, self.shape)


def too_short(label: str, rows: int, shape: Shape) -> ValueError:
    shift = f" + `output_chunk_shift` {shape.shift}" if shape.shift else ""
    return ValueError(
        f"{label} has {rows} rows and needs at least {shape.length}: `input_chunk_length` "
        f"{shape.lookback} + `output_chunk_length` {shape.horizon}{shift}. Lower those, or pass "
        "a longer series."
    )


def read_training_set(
    reader: Reader,
    shape: Shape,
    series: Sequence[TimeSeries],
    past_covariates: Sequence[TimeSeries] | None,
    future_covariates: Sequence[TimeSeries] | None,
    sample_weight: Sequence[TimeSeries] | str | None,
    *,
    use_static: bool,
    stride: int,
    max_samples: int | None,
    prefix: str = "",
) -> TrainingSet:
    """``prefix`` is "val_" for validation data, whose columns may be empty."""
    check_variates(series[0].width)
    check_count("stride", stride)
    count, lengths = len(series), [len(one) for one in series]
    if max(lengths) < shape.length:
        label = f"`{prefix}series`" if count == 1 else f"The longest of `{prefix}series`"
        raise too_short(label, max(lengths), shape)
    if short := [number for number, rows in enumerate(lengths) if rows < shape.length]:
        logger.warning(
            f"Training leaves out {len(short)} of the {count} `{prefix}series`, which have fewer "
            f"than {shape.length} rows. The first is number {short[0]}. They can still be forecast."
        )
    covariates = {"past_covariates": past_covariates, "future_covariates": future_covariates}
    companions = {kind: one_each(prefix + kind, given, count) for kind, given in covariates.items()}
    weights = one_each("sample_weight", _process_sample_weight(sample_weight, series), count)

    tables = []
    for number, target in enumerate(series):
        label, rows = describe(prefix + "series", number, count), range(len(target))
        order = reader.order("series", target.components, label)
        if len(rows) < shape.length:
            continue
        starts = np.arange(len(rows) - shape.length, -1, -stride)[:max_samples][::-1]
        table = Table(reader.rows(target, rows, order, label), starts)
        if not prefix:
            require_values(table.target, target.components[order or slice(None)], label)
        table.position = reader.position(stamps(target), rows)
        if use_static:
            table.static_covariates = reader.static(target, order, label)
        ends = {"past_covariates": starts[-1] + shape.lookback, "future_covariates": len(rows)}
        for kind, end in ends.items():
            if (other := companions[kind][number]) is not None:
                name, needed = describe(prefix + kind, number, count), range(starts[0], end)
                columns = reader.order(kind, other.components, name)
                setattr(table, kind, reader.aligned(other, target, rows, needed, columns, name))
        if (weight := weights[number]) is not None:
            needed = range(starts[0] + shape.lookback + shape.shift, len(rows))
            name = describe(prefix + "sample_weight", number, count)
            table.weight = _read_weight(reader, weight, target, needed, order, name)
        tables.append(table)

    windows = Windows(tables, shape).with_targets()
    for kind in companions:
        if not prefix and (values := getattr(windows, kind)) is not None:
            require_values(values, reader.matchers[kind].layouts[0], f"`{kind}`")
    if not len(windows):
        raise ValueError(
            f"`{prefix}series` has nothing to learn from: after its first {shape.lookback} rows, "
            "every value is missing or has a weight of zero. Lower `input_chunk_length`, or pass "
            "more data."
        )
    return TrainingSet(windows)


def _read_weight(
    reader: Reader,
    weight: TimeSeries,
    target: TimeSeries,
    needed: range,
    order: list[int] | None,
    label: str,
) -> Array:
    if weight.width not in (1, target.width):
        raise ValueError(f"{label} must have 1 or {target.width} columns, got {weight.width}.")
    values = reader.aligned(weight, target, range(len(target)), needed, None, label)
    if (values < 0).any():
        raise ValueError(f"{label} is negative at {stamps(target)[(values < 0).any(1).argmax()]}.")
    if set(weight.components) == set(target.components):
        values = values[:, weight.components.get_indexer(target.components)]
    values = np.broadcast_to(np.nan_to_num(values), (len(target), target.width))
    return np.ascontiguousarray(values[:, order or slice(None)])
