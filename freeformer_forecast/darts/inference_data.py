"""The windows to forecast from, and the series that their forecasts become."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from darts import TimeSeries
from darts.logging import get_logger
from darts.utils.data import TorchInferenceDataset
from darts.utils.data.torch_datasets.utils import TorchInferenceSample
from darts.utils.utils import generate_index

from freeformer_forecast.darts.tables import (
    Reader,
    describe,
    one_each,
    require_values,
    stamps,
    values_of,
)
from freeformer_forecast.darts.training_data import darts_sample, sample_table
from freeformer_forecast.training.windows import Array, Shape, Table, Windows

logger = get_logger(__name__)


class Recipient(NamedTuple):
    """One series' share of the forecasts, and how to label them."""

    schema: dict[str, Any]
    dtype: np.dtype[Any]
    order: list[int] | None
    times: Any
    """The time index from the first forecast's first step to the last one's last."""
    offsets: range
    """Where each forecast starts in ``times``."""


class InferenceSet(TorchInferenceDataset):
    """Windows that end at each forecast's origin, with the covariates that ``n`` steps need."""

    def __init__(
        self, tables: list[Table], recipients: list[Recipient], shape: Shape, n: int
    ) -> None:
        super().__init__()
        self.tables, self.recipients, self.shape, self.n = tables, recipients, shape, n
        self._one_chunk: Windows | None = None

    def __len__(self) -> int:
        return sum(len(recipient.offsets) for recipient in self.recipients)

    def windows(self, roll_size: int) -> Windows:
        last_start = (self.n - 1) // roll_size * roll_size
        shape = self.shape._replace(horizon=last_start + self.shape.horizon)
        return Windows(self.tables, shape, labelled=False, extra_past=last_start)

    def __getitem__(self, index: int) -> TorchInferenceSample:
        windows = self._one_chunk = self._one_chunk or Windows(
            self.tables, self.shape, labelled=False
        )
        owner = windows.owners[index]
        recipient = self.recipients[owner]
        offset = recipient.offsets[index - np.searchsorted(windows.owners, owner)]
        inputs = darts_sample(windows[np.array([index])], self.shape.lookback)
        time = recipient.times[offset]
        return TorchInferenceSample(**inputs, series_schema=recipient.schema, pred_time=time)

    def shares(self, forecasts: Array) -> Iterator[tuple[Recipient, Array]]:
        """Split (windows, n, columns, samples), in each series' own column order and precision."""
        first = 0
        for recipient in self.recipients:
            share = forecasts[first : first + len(recipient.offsets)]
            first += len(share)
            if recipient.order is not None:
                by_variate = share.reshape(*share.shape[:2], len(recipient.order), -1)
                share = by_variate[:, :, np.argsort(recipient.order)].reshape(share.shape)
            yield recipient, share.astype(recipient.dtype, copy=False)

    def as_values(self, forecasts: Array) -> tuple[Array, list[dict[str, Any]], list[Any]]:
        """The forecasts, schemas and start times, which Darts asks for with ``values_only``."""
        values = [share for _, share in self.shares(forecasts)]
        schemas = [one.schema for one in self.recipients for _ in one.offsets]
        starts = [
            time
            for one in self.recipients
            for time in one.times[: one.offsets.stop : one.offsets.step]
        ]
        return values[0] if len(values) == 1 else np.concatenate(values), schemas, starts

    def as_series(self, forecasts: Array, rename: Callable[..., Any] | None) -> list[TimeSeries]:
        """``rename`` gives the column names of a likelihood's parameters."""
        result = []
        for (schema, _, _, times, offsets), share in self.shares(forecasts):
            labels = {"components": schema["columns"], "metadata": schema["metadata"]}
            if rename is None:
                labels |= {name: schema[name] for name in ("static_covariates", "hierarchy")}
            else:
                labels["components"] = rename(components=schema["columns"])
            first = TimeSeries(times[: self.n], share[0], **labels, copy=False)
            result.append(first)
            for offset, values in zip(offsets[1:], share[1:], strict=True):
                result.append(_labelled_like(first, times[offset : offset + self.n], values))
        return result


def _labelled_like(model: TimeSeries, times: Any, values: Array) -> TimeSeries:
    """Darts' constructor would check every label again, which takes longer than the forecast."""
    series = TimeSeries.__new__(TimeSeries)
    vars(series).update(vars(model))
    series._time_index, series._values, series._attrs = times, values, dict(model._attrs)
    return series


def read_inference_set(
    reader: Reader,
    shape: Shape,
    n: int,
    series: Sequence[TimeSeries],
    past_covariates: Sequence[TimeSeries] | None,
    future_covariates: Sequence[TimeSeries] | None,
    *,
    use_static: bool,
    origins: Sequence[range],
) -> InferenceSet:
    """``origins`` holds, for each series, how many of its rows precede each forecast."""
    count = len(series)
    _check_lengths([len(one) for one in series], shape.lookback)
    if shape.shift and n > shape.horizon:
        raise ValueError(
            f"A model with an `output_chunk_shift` cannot roll forward. To forecast {n} steps, "
            f"raise `output_chunk_length` from {shape.horizon} to {n}."
        )
    covariates = {"past_covariates": past_covariates, "future_covariates": future_covariates}
    companions = {kind: one_each(kind, given, count) for kind, given in covariates.items()}
    reach = {"past_covariates": max(n - shape.horizon, 0), "future_covariates": shape.shift + n}
    advice = {}
    if n > shape.horizon:
        advice["past_covariates"] = (
            f"Rolling forward takes their later values. Raise `output_chunk_length` from "
            f"{shape.horizon} to {n} to forecast without those.",
        )
    # The series of a panel mostly end together, and an index is slow to make.
    index_from = cache(generate_index)

    tables, recipients = [], []
    for number, (target, ends) in enumerate(zip(series, origins, strict=True)):
        label = describe("series", number, count)
        order = reader.order("series", target.components, label)
        values = values_of(target)
        if len(target) > shape.lookback:
            require_values(values, target.components, label)
        first, offsets = ends[0] - shape.lookback, range(0, ends[-1] - ends[0] + 1, ends.step)
        rows = range(first, ends[-1] + shape.shift + n - 1 + shape.horizon)
        seen = range(first, ends[-1])
        table = Table(
            reader.rows(target, seen, order, label),
            np.array(offsets),
            position=reader.position(stamps(target), seen),
            earlier=(values[: max(first, 0)], order),
        )
        if use_static:
            table.static_covariates = reader.static(target, order, label)
        for kind, steps in reach.items():
            if (other := companions[kind][number]) is not None:
                name, needed = describe(kind, number, count), range(max(first, 0), ends[-1] + steps)
                columns = reader.order(kind, other.components, name)
                mend = advice.get(kind, ())
                setattr(
                    table, kind, reader.aligned(other, target, rows, needed, columns, name, *mend)
                )
        tables.append(table.padded_to(len(rows)) if past_covariates or future_covariates else table)

        schema = target.schema(copy=False)
        times = index_from(
            start=stamps(target)[ends[0] - 1],
            length=1 + shape.shift + offsets[-1] + n,
            freq=target.freq,
            name=schema["time_name"],
        )
        recipients.append(Recipient(schema, target.dtype, order, times[1 + shape.shift :], offsets))
    return InferenceSet(tables, recipients, shape, n)


def _check_lengths(lengths: list[int], lookback: int) -> None:
    if max(lengths) < lookback or not min(lengths):
        rows = max(lengths) if min(lengths) else 0
        raise ValueError(
            f"`series` has {rows} rows, and the model looks back {lookback}. Pass more rows, "
            "prepend NaN for those that are unknown, or lower `input_chunk_length`."
        )
    if short := sum(rows < lookback for rows in lengths):
        logger.warning(
            f"{short} of the {len(lengths)} series have fewer rows than the look-back of "
            f"{lookback}. The rows before their start count as missing."
        )


def adapt_inference_set(
    reader: Reader, shape: Shape, n: int, dataset: TorchInferenceDataset
) -> InferenceSet:
    """Take the samples of a dataset that Darts or the user made."""
    tables, recipients = [], []
    room = shape._replace(horizon=n - 1 + shape.horizon)
    for sample in map(dataset.__getitem__, range(len(dataset))):
        schema, table = sample.series_schema, sample_table(sample, room)
        order = reader.order("series", schema["columns"], "the dataset")
        if order is not None:
            table.target, static = table.target[:, order], table.static_covariates
            table.static_covariates = (
                static if static is None or len(static) == 1 else static[order]
            )
        before = shape.lookback + shape.shift
        frequency = schema["time_freq"]
        index = generate_index(
            sample.pred_time - before * frequency, None, before + n, frequency, schema["time_name"]
        )
        table.position = reader.position(index, range(room.length))
        tables.append(table)
        recipients.append(Recipient(schema, table.target.dtype, order, index[before:], range(1)))
    return InferenceSet(tables, recipients, shape, n)
