"""Forecast a set of windows, without the cost of a Lightning Trainer where none is needed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from darts.utils.torch import MAX_TORCH_SEED_VALUE
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.utilities.model_helpers import is_overridden
from sklearn.utils import check_random_state

from freeformer_forecast.darts import private, trainers
from freeformer_forecast.darts.console import quiet_lightning
from freeformer_forecast.darts.inference_data import InferenceSet
from freeformer_forecast.darts.module import Request
from freeformer_forecast.training.held_out import inference_batch_size
from freeformer_forecast.training.leaders import leading_covariates
from freeformer_forecast.training.windows import Array, Windows

# The CPU is done with fewer batches before a GPU has the weights and has launched its kernels.
BATCHES_WORTH_A_GPU = 3
SAMPLED_VALUES_PER_BATCH = 2**20
_PREDICT_HOOKS = [name for name in vars(Callback) if name.startswith("on_predict")]
# Sampling seeds torch's one generator, and a Trainer changes the module.
_ONE_AT_A_TIME = threading.RLock()


def forecast(
    model: Any,
    dataset: InferenceSet,
    request: Request,
    random_state: int | None = None,
    trainer: Trainer | None = None,
    batch_size: int | None = None,
    verbose: bool | None = None,
) -> list[Array]:
    """For each series, (windows, n, variates, 1 or paths or levels or parameters)."""
    shares: dict[int, Array] = {}
    source = private.generator(model) if random_state is None else random_state
    with _seeded(source) if request.paths or request.mc_dropout else nullcontext():
        for group in dataset.groups():
            windows = dataset.windows(group, request.roll_size)
            windows.past_columns = leading_covariates(model.model.network)
            values = _forecast_windows(model, windows, request, trainer, batch_size, verbose)
            shares.update(zip(group, dataset.shares(group, values), strict=True))
    return [shares[number] for number in range(len(shares))]


@contextmanager
def _seeded(source: Any) -> Iterator[None]:
    with _ONE_AT_A_TIME, torch.random.fork_rng():
        torch.manual_seed(check_random_state(source).randint(MAX_TORCH_SEED_VALUE))
        yield


def _full_batch_size(windows: Windows, request: Request) -> int:
    paths = max(request.paths, 1)
    size = inference_batch_size(windows) // (paths if request.mc_dropout else 1)
    return max(1, min(size, SAMPLED_VALUES_PER_BATCH // (paths * request.n * windows.n_variates)))


def _forecast_windows(
    model: Any,
    windows: Windows,
    request: Request,
    trainer: Trainer | None,
    batch_size: int | None,
    verbose: bool | None,
) -> Array:
    count, full_size, settings = (
        len(windows),
        _full_batch_size(windows, request),
        model.trainer_params,
    )
    size = batch_size or full_size
    starts = range(0, count, size)
    batches = (windows[np.arange(start, min(start + size, count))].inputs for start in starts)
    callbacks = settings.get("callbacks", [])
    results: Any
    if trainer or any(is_overridden(hook, one) for one in callbacks for hook in _PREDICT_HOOKS):
        with _ONE_AT_A_TIME, quiet_lightning():
            trainer = trainer or trainers.for_prediction(settings, verbose)
            trainers.checked_precision(settings, trainer)
            # A plain iterator is not sharded, so every process forecasts every series.
            jobs = ({"inputs": inputs, "request": request} for inputs in batches)
            results = trainer.predict(model.model, jobs)
    else:
        gpu = trainers.named_gpu(settings) if count >= BATCHES_WORTH_A_GPU * full_size else None
        results = map(torch.inference_mode()(model.model.forecaster(request, gpu)), batches)

    # Filled in place, since a backtest's forecasts can be most of the memory in use.
    forecasts = None
    for start, result in zip(starts, results, strict=True):
        if forecasts is None:
            forecasts = np.empty((count, *result.shape[1:]), result.numpy().dtype)
        forecasts[start : start + size] = result.numpy()
    assert forecasts is not None
    return forecasts
