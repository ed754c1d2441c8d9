"""The windows to forecast from, and the series that their forecasts become."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from darts import TimeSeries
from darts.logging import get_logger
from darts.utils.data import TorchInferenceDataset
from darts.utils.data.torch_datasets.utils import TorchInferenceSample
from darts.utils.utils import generate_index

from freeformer_forecast.darts.columns import NEW, listed
from freeformer_forecast.darts.private import labelled_like, stamps
from freeformer_forecast.darts.tables import (
    Reader,
    describe,
    names_of,
    read_aligned,
    read_rows,
    values_of,
)
from freeformer_forecast.darts.training_data import COVARIATES, darts_sample, sample_table
from freeformer_forecast.nn.inputs import Inputs
from freeformer_forecast.training.windows import Array, Shape, Table, Windows, pad_rows

logger = get_logger(__name__)


class Recipient(NamedTuple):
    """One series' share of the forecasts, and how to label them."""

    table: Table
    template: TimeSeries
    """Has the forecasts' labels and precision."""
    order: list[int] | None
    """The positions among the series' columns of the table's, unless they are the same."""
    variates: tuple[int, ...] | None
    """The network's numbers for the table's columns, unless those are all of its own."""
    times: Any
    """The time index from the first forecast's first step to the last one's last."""
    offsets: range
    """Where each forecast starts in ``times``."""


class InferenceSet(TorchInferenceDataset):
    """Windows that end at each forecast's origin, with the covariates that ``n`` steps need."""

    def __init__(self, recipients: list[Recipient], shape: Shape, n: int) -> None:
        super().__init__()
        self.recipients, self.shape, self.n = recipients, shape, n

    def __len__(self) -> int:
        return len(self._places)

    @cached_property
    def _places(self) -> list[tuple[int, int]]:
        counts = enumerate(len(recipient.offsets) for recipient in self.recipients)
        return [(owner, window) for owner, count in counts for window in range(count)]

    def groups(self) -> list[list[int]]:
        """The recipients that hold the same columns, and so can share batches."""
        members: dict[Any, list[int]] = {}
        for number, recipient in enumerate(self.recipients):
            members.setdefault(recipient.variates, []).append(number)
        return list(members.values())

    def windows(self, group: list[int], roll_size: int) -> Windows:
        last_start = (self.n - 1) // roll_size * roll_size
        variates = self.recipients[group[0]].variates
        return Windows(
            [self.recipients[number].table for number in group],
            self.shape._replace(horizon=last_start + self.shape.horizon),
            labelled=False,
            extra_past=last_start,
            variates=None if variates is None else np.array(variates),
        )

    @cached_property
    def _own_windows(self) -> list[Windows]:
        return [self.windows([one], self.shape.horizon) for one in range(len(self.recipients))]

    def __getitem__(self, index: int) -> TorchInferenceSample:
        owner, window = self._places[index]
        recipient, lookback = self.recipients[owner], self.shape.lookback
        inputs = self._own_windows[owner][np.array([window])].inputs
        past = None if self.n <= self.shape.horizon else inputs.past_covariates
        return TorchInferenceSample(
            **darts_sample(inputs, lookback),
            future_past_covariates=None if past is None else past[0, lookback:].numpy(),
            series_schema=recipient.template.schema(copy=False),
            pred_time=recipient.times[recipient.offsets[window]],
        )

    def inputs_as_given(self, group: list[int]) -> Inputs:
        """All of a group's windows, with the columns in its first series' own order."""
        windows, first = self.windows(group, self.shape.horizon), self.recipients[group[0]]
        inputs = windows[np.arange(len(windows))].inputs
        if first.order is None:
            return inputs
        back, static = torch.tensor(first.order).argsort(), inputs.static_covariates
        assert inputs.signed is not None
        return inputs._replace(
            past_target=inputs.past_target[..., back],
            static_covariates=static if static is None or static.shape[1] == 1 else static[:, back],
            history=None if inputs.history is None else inputs.history[:, back],
            variates=back[None] if inputs.variates is None else inputs.variates[:, back],
            signed=inputs.signed[:, back],
        )

    def shares(self, group: list[int], forecasts: Array) -> Iterator[Array]:
        """Split (windows, n, variates, ...), in each series' own column order and precision."""
        first = 0
        for recipient in map(self.recipients.__getitem__, group):
            share = forecasts[first : first + len(recipient.offsets)]
            first += len(share)
            if recipient.order is not None:
                share = share[:, :, np.argsort(recipient.order)]
            yield share.astype(recipient.template.dtype, copy=False)

    def as_values(self, shares: list[Array]) -> tuple[Array, list[dict[str, Any]], list[Any]]:
        """The forecasts, schemas and start times, which Darts asks for with ``values_only``."""
        schemas, starts = [], []
        for one in self.recipients:
            schemas += [one.template.schema(copy=False)] * len(one.offsets)
            starts += one.times[: one.offsets.stop : one.offsets.step].tolist()
        return stacked(shares), schemas, starts

    def as_series(self, shares: list[Array], rename: Callable[..., Any] | None) -> list[TimeSeries]:
        """``rename`` gives the column names of a likelihood's parameters."""
        result = []
        for (_, template, _, _, times, offsets), share in zip(self.recipients, shares, strict=True):
            if rename is not None:
                labels = {"components": rename(components=template.components)}
                template = TimeSeries(
                    times[: self.n], share[0], **labels, metadata=template.metadata
                )
            for offset, values in zip(offsets, share, strict=True):
                own = times.view() if len(offsets) == 1 else times[offset : offset + self.n]
                result.append(labelled_like(template, own, values))
        return result


def stacked(shares: list[Array]) -> Array:
    if len({share.shape[1:] for share in shares}) > 1:
        raise ValueError(
            "The series have different numbers of columns, so their forecasts make no single "
            "array. Pass them one at a time, or backtest with `last_points_only=False`."
        )
    return shares[0] if len(shares) == 1 else np.concatenate(shares)


def _placed(reader: Reader, columns: Any) -> tuple[list[int] | None, tuple[int, ...] | None]:
    """A recipient's ``order`` and ``variates``: the known columns as trained, then the new."""
    matcher = reader.matchers["series"]
    if (numbers := matcher.numbers(names_of(columns))) is None:
        return None, None
    order = sorted(range(len(numbers)), key=lambda one: (numbers[one] == NEW, numbers[one]))
    variates = tuple(numbers[one] for one in order)
    return order, None if variates == tuple(range(matcher.width)) else variates


def _warn_of_new_columns(reader: Reader) -> None:
    if new := list(reader.matchers["series"].new):
        logger.warning(
            f"The model was not trained on the columns {listed(new)}, and forecasts them from "
            "their own values alone. Check their names, or `fit` again to learn them."
        )


def _timing(
    reader: Reader, index: Any, rows: range, last: int, steps: range
) -> tuple[Any, Array | None]:
    """The stamps of the rows ``steps``, and the positions of ``rows``. Both pass row ``last``."""
    frequency = index.freq if hasattr(index, "freq") else index.step
    stop = rows.stop if reader.clock else steps.stop
    later = generate_index(index[last], None, stop - last, frequency, index.name)
    times = later[steps.start - last : steps.stop - last]
    if (clock := reader.clock and reader.clock_of(frequency)) is None:
        return times, None
    return times, np.append(clock.positions(index[rows.start : last]), clock.positions(later))


def read_inference_set(
    reader: Reader,
    shape: Shape,
    n: int,
    series: Sequence[TimeSeries],
    covariates: Sequence[Sequence[TimeSeries] | None],
    origins: Sequence[range],
    *,
    use_static: bool,
    least_history: int,
    needs_future: bool,
) -> InferenceSet:
    """``origins`` holds, for each series, how many of its rows precede each forecast.

    Covariates, past and future, must cover the last ``least_history`` of those rows, and the
    forecast's steps if it ``needs_future``.
    """
    count = len(series)
    if shape.shift and n > shape.horizon:
        raise ValueError(
            f"A model with an `output_chunk_shift` cannot roll forward. To forecast {n} steps, "
            f"raise `output_chunk_length` from {shape.horizon} to {n}."
        )
    reaches = max(n - shape.horizon, 0), (shape.shift + n) * needs_future
    advice: dict[str, tuple[str]] = {}
    if n > shape.horizon:
        advice["past_covariates"] = (
            f"Rolling forward takes their later values. Raise `output_chunk_length` from "
            f"{shape.horizon} to {n} to forecast without those.",
        )
    looks_ahead = reader.clock is not None or any(one is not None for one in covariates)
    ahead = shape.shift + n - 1 + shape.horizon if looks_ahead else 0

    recipients = []
    for number, (target, ends) in enumerate(zip(series, origins, strict=True)):
        label, index = describe("series", number, count), stamps(target)
        if not len(target):
            raise ValueError(f"{label} has no rows. Pass at least one, with NaN if it is unknown.")
        reader.check_clock(target.freq, label)
        order, variates = _placed(reader, target.components)
        first = max(ends[0] - shape.lookback, 0)
        rows = range(first, ends[-1] + ahead)
        steps = range(ends[0] + shape.shift, ends[-1] + shape.shift + n)
        values = read_rows(target, range(first, ends[-1]), order, label)
        table = Table(
            pad_rows(values, 0, len(rows)), np.arange(ends[0], ends[-1] + 1, ends.step) - first
        )
        if first:
            table.earlier = values_of(target, slice(first))[:, order or slice(None)]
        times, table.position = reader.once(
            index,
            (ends, index.name),
            lambda: _timing(reader, index, rows, ends[0] - 1, steps),  # noqa: B023
        )
        if use_static:
            static = reader.static(target, label)
            table.static_covariates = static if order is None or len(static) == 1 else static[order]
        for kind, given, reach in zip(COVARIATES, covariates, reaches, strict=True):
            if given is not None:
                other, name = given[number], describe(kind, number, count)
                needed = range(max(ends[0] - least_history, 0), ends[-1] + reach)
                columns, mend = reader.order(kind, other.components, name), advice.get(kind, ())
                setattr(
                    table, kind, read_aligned(other, target, rows, needed, columns, name, *mend)
                )
        offsets = range(0, ends[-1] - ends[0] + 1, ends.step)
        recipients.append(Recipient(table, target, order, variates, times, offsets))
    _warn_of_new_columns(reader)
    return InferenceSet(recipients, shape, n)


def check_whole_windows(lengths: list[int], lookback: int) -> None:
    """The published network has never seen a padded window."""
    if max(lengths) < lookback:
        raise ValueError(
            f"`series` has {max(lengths)} rows, and the model looks back {lookback}. Pass more "
            "rows, prepend NaN for those that are unknown, or lower `input_chunk_length`."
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
    recipients = []
    room, before = shape._replace(horizon=n - 1 + shape.horizon), shape.lookback + shape.shift
    for sample in map(dataset.__getitem__, range(len(dataset))):
        schema, table = sample.series_schema, sample_table(sample, room)
        frequency = schema["time_freq"]
        reader.check_clock(frequency, "the dataset")
        start = sample.pred_time - before * frequency
        index = generate_index(start, None, room.length, frequency, schema["time_name"])
        labels = {name: schema[name] for name in ("static_covariates", "hierarchy", "metadata")}
        template = TimeSeries(index, table.target, components=schema["columns"], **labels)
        order, variates = _placed(reader, schema["columns"])
        if order is not None:
            table.target, static = table.target[:, order], table.static_covariates
            table.static_covariates = (
                static if static is None or len(static) == 1 else static[order]
            )
        if clock := reader.clock and reader.clock_of(frequency):
            table.position = clock.positions(index)
        times = index[before : before + n]
        recipients.append(Recipient(table, template, order, variates, times, range(1)))
    _warn_of_new_columns(reader)
    return InferenceSet(recipients, shape, n)
