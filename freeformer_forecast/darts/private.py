"""Every use of a private name of Darts. tests/darts/test_private.py pins their signatures.

`FreEformerModel` overrides the hooks in ``OVERRIDDEN``. Other code goes through the functions.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from darts import TimeSeries
from darts.models.forecasting import torch_forecasting_model as darts_torch
from darts.models.forecasting.torch_forecasting_model import TorchForecastingModel
from darts.utils.data.utils import _process_sample_weight
from pytorch_lightning import Trainer

OVERRIDDEN = (
    "_build_inference_dataset",
    "_create_model",
    "_load_from_checkpoint",
    "_model_encoder_settings",
    "_setup_for_fit_from_dataset",
    "_setup_for_predict_from_dataset",
    "_setup_for_train",
    "_verify_dtypes",
)


def stamps(series: TimeSeries) -> Any:
    """The time index itself. Darts' public property copies it."""
    return series._time_index


def labelled_like(model: TimeSeries, times: Any, values: Any) -> TimeSeries:
    """Darts' constructor would check every label again, which takes longer than the forecast."""
    series = TimeSeries.__new__(TimeSeries)
    state = vars(series)
    state.update(vars(model))
    state.pop("_start_time", None)
    state.pop("_end_time", None)
    series._time_index, series._values, series._attrs = times, values, dict(model._attrs)
    return series


def weight_series(weight: Any, series: Sequence[TimeSeries]) -> Sequence[TimeSeries] | None:
    """Turns "linear" and "exponential" into series."""
    return _process_sample_weight(weight, series)


def has_prior(likelihood: Any) -> bool:
    return any(prior is not None for prior in likelihood._prior_params or ())


def generator(model: Any) -> np.random.RandomState:
    """The source of the model's seeds."""
    return model._random_instance


def consider_static_covariates(model: Any, considers: bool) -> None:
    model._considers_static_covariates = considers


def check_static_covariates(model: Any, series: TimeSeries) -> None:
    model._verify_static_covariates(series.static_covariates)


def check_training_dataset(dataset: Any) -> None:
    TorchForecastingModel._verify_train_dataset_type(dataset)


def check_inference_dataset(model: Any, dataset: Any) -> None:
    model._verify_inference_dataset_type(dataset)
    model._validate_predict_ds_output(model.train_sample, dataset[0])


def check_parameter_request(model: Any, n: int, roll_size: int, num_samples: int) -> None:
    model._sanity_check_predict_likelihood_parameters(n, roll_size, num_samples)


def adopt_sample(model: Any, sample: Any) -> None:
    """Tell Darts the shapes of the inputs, and so which covariates the model uses."""
    model.train_sample, model.output_dim = sample, sample.future_target.shape[1]
    model._update_covariates_use()


def new_module(model: Any, trainer: Trainer | None) -> Any:
    """With ``save_checkpoints``, this also writes the file that checkpoints are loaded into."""
    return model._init_model(trainer)


def blank_module(model: Any) -> Any:
    """One to load weights into."""
    module = model._create_model(model.train_sample)
    model._module_name, model._module_path = type(module).__name__, type(module).__module__
    return module


def adopt_encoders(model: Any, source: Any, as_fitted: bool) -> None:
    model.encoders, model.add_encoders = model._load_encoders(source, as_fitted)


def to_save(model: Any, clean: bool) -> Any:
    """A shallow copy with no logger, which belongs to one run and which the safe loader refuses."""
    saved = object.__new__(type(model))
    vars(saved).update(vars(model._clean() if clean else model))
    saved.trainer_params = saved.trainer_params | {"logger": False}
    if "logger" in (arguments := saved.model_params.get("pl_trainer_kwargs") or {}):
        without_logger = {"pl_trainer_kwargs": arguments | {"logger": False}}
        saved._model_params = saved.model_params | without_logger
    return saved


def save_path(model: Any, path: Any, suffix: str) -> Path:
    return Path(model._default_save_path() + suffix if path is None else path)


def run_files(work_dir: str | None, name: str) -> tuple[Path, Path]:
    """The model of a run with ``save_checkpoints``, and the folder of its checkpoints."""
    run = work_dir or darts_torch.DEFAULT_DARTS_FOLDER, name
    model = Path(darts_torch._get_runs_folder(*run), darts_torch.INIT_MODEL_NAME)
    return model, Path(darts_torch._get_checkpoint_folder(*run))


def checkpoint_name(work_dir: str | None, name: str, best: bool) -> str:
    return darts_torch._get_checkpoint_fname(
        work_dir or darts_torch.DEFAULT_DARTS_FOLDER, name, best
    )


def freeze(model: Any, module: Any) -> None:
    """Apply ``enable_finetuning``."""
    model._setup_finetuning(module)


def mark_fitted(model: Any) -> None:
    model._fit_called = True


def new_trainer(arguments: dict[str, Any], epochs: int | None = None) -> Trainer:
    """One that reads checkpoints through Darts' restricted loader."""
    return TorchForecastingModel._init_trainer(arguments, epochs)


def unseeded_predict(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Without Darts' wrapper, which reseeds torch for every thread even if nothing is drawn."""
    return TorchForecastingModel.predict.__wrapped__(model, *args, **kwargs)
