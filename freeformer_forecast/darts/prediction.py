"""Forecasts and backtests, without the cost of a Lightning Trainer where none is needed."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import wraps
from inspect import signature
from typing import Any

import numpy as np
import torch
from darts import TimeSeries
from darts.models.forecasting.forecasting_model import ForecastingModel
from darts.utils.data import TorchInferenceDataset
from darts.utils.torch import MAX_TORCH_SEED_VALUE
from darts.utils.ts_utils import get_single_series
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.utilities.model_helpers import is_overridden
from sklearn.utils import check_random_state
from torch import Tensor

from freeformer_forecast.config import MAX_FORECAST_STEPS, check_count
from freeformer_forecast.darts.base import ModelBase
from freeformer_forecast.darts.columns import ENCODER_PREFIX
from freeformer_forecast.darts.console import quiet_lightning
from freeformer_forecast.darts.inference_data import (
    InferenceSet,
    adapt_inference_set,
    read_inference_set,
)
from freeformer_forecast.darts.rolling import Request
from freeformer_forecast.darts.tables import Reader, require_series
from freeformer_forecast.nn.outputs import Quantiles
from freeformer_forecast.training.loading import inference_batch_size
from freeformer_forecast.training.windows import Array, Batch

# The CPU is done with fewer batches before a GPU has the weights and has launched its kernels.
BATCHES_WORTH_A_GPU = 3
_PREDICT_HOOKS = [name for name in vars(Callback) if name.startswith("on_predict")]
# Sampling seeds torch's one generator, and a Trainer changes the module.
_ONE_AT_A_TIME = threading.RLock()


class Prediction(ModelBase):
    @wraps(ModelBase.predict)
    def predict(self, n: int, *args: Any, **kwargs: Any) -> Any:
        require_series(args, kwargs)
        # Without Darts' wrapper, which reseeds torch for every thread even if nothing is drawn.
        return ModelBase.predict.__wrapped__(self, n, *args, **kwargs)

    @wraps(ModelBase.historical_forecasts)
    def historical_forecasts(self, *args: Any, **kwargs: Any) -> Any:
        backtest = super().historical_forecasts
        given = signature(backtest).bind(*args, **kwargs).arguments
        past = given.get("past_covariates")
        past = self.past_covariate_series if past is None else get_single_series(past)
        horizon = given.get("forecast_horizon", 1)
        is_real = past is not None and not past.components.str.startswith(ENCODER_PREFIX).all()
        if is_real and horizon > self.output_chunk_length:
            raise ValueError(
                f"A backtest of {horizon} steps would roll forward on past covariates from after "
                f"each forecast's origin. Raise `output_chunk_length` from "
                f"{self.output_chunk_length} to {horizon}."
            )
        return backtest(*args, **kwargs)

    def _whole_chunks(self, n: int) -> int:
        """Encoders then cover the last chunk's look-back, which ``n`` must not change."""
        return -(-n // self.output_chunk_length) * self.output_chunk_length

    def generate_predict_encodings(self, n: int, *args: Any, **kwargs: Any) -> Any:
        return super().generate_predict_encodings(self._whole_chunks(n), *args, **kwargs)

    def generate_fit_predict_encodings(self, n: int, *args: Any, **kwargs: Any) -> Any:
        return super().generate_fit_predict_encodings(self._whole_chunks(n), *args, **kwargs)

    def _build_inference_dataset(
        self,
        n: int,
        series: Sequence[TimeSeries],
        past_covariates: Sequence[TimeSeries] | None,
        future_covariates: Sequence[TimeSeries] | None,
        stride: int = 0,
        bounds: Array | None = None,
    ) -> InferenceSet:
        for kind, given, used in (
            ("past_covariates", past_covariates, self.uses_past_covariates),
            ("future_covariates", future_covariates, self.uses_future_covariates),
        ):
            if given is not None and not used:
                raise ValueError(f"The model was trained without `{kind}`. Leave them out.")
        ends = [(len(one), len(one)) for one in series] if bounds is None else bounds.tolist()
        return read_inference_set(
            Reader(self._facts, learn=False),
            self._shape,
            check_count("n", n, most=MAX_FORECAST_STEPS),
            series,
            past_covariates,
            future_covariates,
            use_static=self.uses_static_covariates,
            origins=[range(first, last + 1, stride or 1) for first, last in ends],
        )

    def predict_from_dataset(
        self,
        n: int,
        dataset: TorchInferenceDataset,
        trainer: Trainer | None = None,
        batch_size: int | None = None,
        verbose: bool | None = None,
        n_jobs: int = 1,
        roll_size: int | None = None,
        num_samples: int = 1,
        dataloader_kwargs: dict[str, Any] | None = None,
        mc_dropout: bool = False,
        predict_likelihood_parameters: bool = False,
        random_state: int | None = None,
        values_only: bool = False,
    ) -> Any:
        """As in Darts. ``n_jobs`` and ``dataloader_kwargs`` are not needed, and have no effect."""
        ForecastingModel.predict(self, n, num_samples)
        horizon = self.output_chunk_length
        request = Request(
            n,
            horizon if roll_size is None else check_count("roll_size", roll_size, most=horizon),
            check_count("num_samples", num_samples),
            predict_likelihood_parameters,
            mc_dropout,
        )
        if request.parameters and not isinstance(self.network.output, Quantiles):
            self._sanity_check_predict_likelihood_parameters(n, request.roll_size, num_samples)
        if not isinstance(dataset, InferenceSet):
            self._verify_inference_dataset_type(dataset)
            self._validate_predict_ds_output(self.train_sample, dataset[0])
            dataset = adapt_inference_set(Reader(self._facts, learn=False), self._shape, n, dataset)

        is_random = mc_dropout or (self.likelihood is not None and not request.parameters)
        with self._seeded(random_state) if is_random else nullcontext():
            forecasts = self._forecast(dataset, request, trainer, batch_size, verbose)
        if values_only:
            return dataset.as_values(forecasts)
        rename = self.likelihood.component_names if request.parameters else None
        return dataset.as_series(forecasts, rename)

    def forecast_values(
        self,
        n: int,
        series: Sequence[TimeSeries],
        past_covariates: Sequence[TimeSeries] | None = None,
        future_covariates: Sequence[TimeSeries] | None = None,
    ) -> Array:
        """Points, or the likelihood's parameters, as an array (series, n, variates, parameters)."""
        setup = self._setup_for_predict_from_dataset(
            n, series, past_covariates, future_covariates, show_warnings=False
        )
        setup["predict_likelihood_parameters"] = self.likelihood is not None
        values, _, _ = self.predict_from_dataset(**setup, values_only=True)
        return values.reshape(len(values), n, self.network.n_variates, -1)

    @contextmanager
    def _seeded(self, random_state: int | None) -> Iterator[None]:
        with _ONE_AT_A_TIME, torch.random.fork_rng():
            source = self._random_instance if random_state is None else random_state
            torch.manual_seed(check_random_state(source).randint(MAX_TORCH_SEED_VALUE))
            yield

    def _forecast(
        self,
        dataset: InferenceSet,
        request: Request,
        trainer: Trainer | None,
        batch_size: int | None,
        verbose: bool | None,
    ) -> Array:
        """(windows, n, columns, samples)."""
        windows = dataset.windows(request.roll_size)
        count = len(windows)
        full_size = max(1, inference_batch_size(windows) // request.num_samples)
        size = batch_size or full_size
        starts = range(0, count, size)
        batches = (windows[np.arange(start, min(start + size, count))] for start in starts)
        if trainer is None and not self._has_predict_hooks():
            gpu = self._gpu() if count >= BATCHES_WORTH_A_GPU * full_size else None
            results = map(torch.inference_mode()(self.model.forecaster(request, gpu)), batches)
        else:
            results = self._through_trainer(batches, request, trainer, size, verbose)

        # Filled in place, since a backtest's forecasts can be most of the memory in use.
        forecasts = None
        for start, result in zip(starts, results, strict=True):
            values = result.permute(1, 2, 3, 0).numpy()
            if forecasts is None:
                forecasts = np.empty((count, *values.shape[1:]), values.dtype)
            forecasts[start : start + size] = values
        assert forecasts is not None
        return forecasts

    def _has_predict_hooks(self) -> bool:
        callbacks = self.trainer_params.get("callbacks", [])
        return any(is_overridden(hook, one) for one in callbacks for hook in _PREDICT_HOOKS)

    def _gpu(self) -> torch.device | None:
        """The GPU that the trainer's settings name if this machine has it, or else torch's own."""
        arguments = self._trainer_arguments()
        if arguments["accelerator"] == "cpu" or not torch.cuda.is_available():
            return None
        present = [[index] for index in range(torch.cuda.device_count())]
        devices: Any = arguments.get("devices")
        return torch.device("cuda", devices[0]) if devices in present else torch.device("cuda")

    def _through_trainer(
        self,
        batches: Iterator[Batch],
        request: Request,
        trainer: Trainer | None,
        batch_size: int,
        verbose: bool | None,
    ) -> Any:
        n, roll_size, num_samples, parameters, mc_dropout = request
        with _ONE_AT_A_TIME, quiet_lightning():
            if trainer is None:
                arguments = self._trainer_arguments() | {"strategy": "auto", "num_nodes": 1}
                devices = arguments.get("devices")
                arguments["devices"] = devices[:1] if isinstance(devices, list) else 1
                arguments.setdefault("enable_progress_bar", bool(verbose or arguments["callbacks"]))
                trainer = self._init_trainer(arguments)
            module = self.model
            module.set_predict_parameters(
                n, num_samples, roll_size, batch_size, parameters, mc_dropout
            )
            # A plain iterator is not sharded, so every process forecasts every series.
            results: list[tuple[Tensor, None, None]] = trainer.predict(module, batches)  # type: ignore[assignment]
        return (result for result, _, _ in results)
