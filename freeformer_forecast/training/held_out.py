"""Forecast the held-out windows. Calibration and the summary are functions of what is stored."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.gaps import fill_gaps
from freeformer_forecast.training.loss import Criterion, losses
from freeformer_forecast.training.windows import Batch, Windows

# Without gradients, batches can be larger, but only so far before they fall out of the cache.
INFERENCE_TOKENS = 2_048
INFERENCE_CELLS = 2**19

# glibc hands a batch's memory back to the system, and faults it in again for the next, until it has
# seen a block this large freed (see M_MMAP_THRESHOLD in `man mallopt`). No page of it is touched.
np.empty(31 * 2**20, np.uint8)


def inference_batch_size(windows: Windows) -> int:
    # A few tensors of features are alive for each step that has future covariates.
    is_plain = windows.future_covariates is None or windows.effects is not None
    n_future = 0 if is_plain else windows.future_covariates.shape[1] + 16
    cells = (windows.n_variates + windows.n_past_columns + n_future) * windows.shape.length
    return max(1, min(INFERENCE_TOKENS // windows.n_variates, INFERENCE_CELLS // cells))


def in_batches(windows: Windows) -> Iterator[Batch]:
    size = inference_batch_size(windows)
    for start in range(0, len(windows), size):
        yield windows[np.arange(start, min(start + size, len(windows)))]


@torch.no_grad()
def held_out_loss(network: FreEformer, windows: Windows, criterion: Criterion | None) -> float:
    """The point forecast's loss."""
    total = 0.0
    for batch in in_batches(windows):
        batch = batch.to(network.head.weight.device)
        loss, _ = losses(network.eval().decompose(batch.inputs), batch, criterion)
        total += float(loss) * len(batch.inputs.past_target)
    return total / len(windows)


class HeldOut(NamedTuple):
    """Each field is (windows, variates, steps) in the data's units, unless noted."""

    target: Tensor
    """NaN where it is missing or has no weight."""
    point: Tensor
    mean: Tensor
    offsets: Tensor
    """Of the quantiles from the median, with a last axis for the levels."""
    median: Tensor
    naive: Tensor
    """The seasonal naive forecast."""
    unit: Tensor
    """(windows, variates, 1)."""


@torch.no_grad()
def forecast_held_out(network: FreEformer, windows: Windows) -> HeldOut:
    parts, period = [], network.periods[0]
    for batch in in_batches(windows):
        batch = batch.to(network.head.weight.device)
        assert batch.future_target is not None and batch.unit is not None
        forecast, past = network.eval().decompose(batch.inputs), batch.inputs.past_target.mT
        target = batch.future_target
        if batch.sample_weight is not None:
            target = target.where(batch.sample_weight > 0, torch.nan)
        naive = fill_gaps(past, ~past.isnan())[..., (network.steps - 1) % period - period]
        offsets = forecast.spread.quantiles()
        fields = forecast.point(), forecast.mean(), offsets, forecast.median(), naive
        parts.append([x.cpu() for x in (target.mT, *fields, batch.unit.mT)])
    return HeldOut(*map(torch.cat, zip(*parts, strict=True)))
