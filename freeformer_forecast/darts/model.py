"""The public Darts model."""

import os
from collections.abc import Sequence
from dataclasses import fields
from difflib import get_close_matches
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from darts import TimeSeries
from darts.models.forecasting.forecasting_model import ForecastingModel
from darts.models.forecasting.pl_forecasting_module import PLForecastingModule
from darts.models.forecasting.torch_forecasting_model import (
    MixedCovariatesTorchModel,
    TorchForecastingModel,
)
from darts.typing import TimeSeriesLike
from darts.utils.data import TorchInferenceDataset, TorchTrainingDataset
from darts.utils.serialization import add_safe_globals
from darts.utils.torch import random_method
from darts.utils.ts_utils import get_single_series
from numpy.typing import ArrayLike
from pytorch_lightning import Trainer

from freeformer_forecast.clock import Clock
from freeformer_forecast.config import (
    MAX_FORECAST_STEPS,
    Bounds,
    NetworkConfig,
    TrainingConfig,
    check_count,
)
from freeformer_forecast.darts import explaining, fitting, prediction, private, saving
from freeformer_forecast.darts.columns import ENCODER_PREFIX
from freeformer_forecast.darts.facts import no_facts
from freeformer_forecast.darts.inference_data import (
    InferenceSet,
    adapt_inference_set,
    check_whole_windows,
    read_inference_set,
    stacked,
)
from freeformer_forecast.darts.likelihoods import output_for
from freeformer_forecast.darts.module import FreEformerModule, Request
from freeformer_forecast.darts.tables import Reader, as_list, one_each, require_series
from freeformer_forecast.darts.training_data import COVARIATES, Source
from freeformer_forecast.files import require_intact
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.training import Summary
from freeformer_forecast.training.windows import Array, Shape

if TYPE_CHECKING:
    from freeformer_forecast.diagnostics import AttentionReport

# Darts' SHAP explainer needs a number where the batch size is automatic.
NOMINAL_BATCH_SIZE = 256
# With an automatic look-back, backtests start after this many rows, before a fit as after it.
LEAST_HISTORY = 8

_MODEL_OPTIONS = signature(TorchForecastingModel.__init__).parameters.keys() - {"self"}
_MODULE_OPTIONS = signature(PLForecastingModule.__init__).parameters.keys() - {
    "self",
    "train_sample_shape",
}


class FreEformerModel(MixedCovariatesTorchModel):
    """FreEformer: a Transformer over each variate's spectrum, as a Darts model.

    It needs no scaler, look-back, validation series or epoch count, and takes NaN for missing
    values. ``predict(n)`` gives a point forecast, and ``predict(n, num_samples=500)`` joint paths.

    Parameters
    ----------
    input_chunk_length
        Steps that the model looks back. By default `fit` chooses. Shorter series are padded.
    output_chunk_length
        Steps that it forecasts at once; a longer forecast rolls forward. By default a quarter of
        a given look-back, or else 24.
    output_chunk_shift
        Steps between the look-back's end and the forecast's start.
    d_model, n_heads, n_layers, d_ff
        The spectral encoders' token width, attention heads, blocks and feed-forward width.
    embed_size
        The length of the learned vector that extends each value.
    dropout
        The dropout rate.
    basis
        "fourier", a polynomial basis, a wavelet's name, or an invertible matrix.
    attention
        "enhanced" adds a learned term for each pair of variates to "softmax" attention.
    branches
        Whether the real and imaginary parts have "separate" encoders, a "shared" one, or form
        "joint" tokens.
    additions
        False leaves only the published network, which needs whole windows of data.
    pretrained
        Start from the weights that come with the package, and not from random ones.
    point
        The point forecast: the "median", or the "mean", which suits totals and sparse demand.
    bounds
        A lowest and a highest value such as (0, None), or None. With "auto", a series that has
        never been negative is not forecast below zero.
    n_epochs, batch_size
        By default both follow from the data's size. A given epoch is a pass over all windows.
    effort
        "quick" takes no gradient step from the pretrained weights, and "thorough" several times
        as many as "standard".
    recipe
        "auto", or "paper" for the published optimiser and schedule.
    calendar
        Learn daily, weekly and yearly cycles from the time stamps, where the data shows them.
    time_zone
        A name such as "Europe/Berlin", so that cycles follow its wall clock. Darts has no zones:
        give steps below a day in UTC, and longer steps and business hours in local time.
    torch_compile
        Train through ``torch.compile``.
    use_static_covariates
        Use the series' static covariates, if they have any.
    random_state
        The seed for weights, batches and samples.
    **kwargs
        Darts' other options, such as ``likelihood``, ``loss_fn``, ``optimizer_cls``,
        ``lr_scheduler_cls``, ``add_encoders`` and ``pl_trainer_kwargs``.
    """

    model: Any
    pl_module_params: dict[str, Any]
    trainer_params: dict[str, Any]

    def __init__(
        self,
        input_chunk_length: int | None = NetworkConfig.input_chunk_length,
        output_chunk_length: int | None = NetworkConfig.output_chunk_length,
        output_chunk_shift: int = 0,
        *,
        d_model: int = NetworkConfig.d_model,
        n_heads: int = NetworkConfig.n_heads,
        n_layers: int = NetworkConfig.n_layers,
        d_ff: int | None = NetworkConfig.d_ff,
        embed_size: int = NetworkConfig.embed_size,
        dropout: float = NetworkConfig.dropout,
        basis: str | ArrayLike = NetworkConfig.basis,
        attention: str = NetworkConfig.attention,
        branches: str = NetworkConfig.branches,
        additions: bool = NetworkConfig.additions,
        pretrained: bool = NetworkConfig.pretrained,
        point: str = NetworkConfig.point,
        bounds: Bounds = NetworkConfig.bounds,
        n_epochs: int | None = TrainingConfig.n_epochs,
        batch_size: int | None = TrainingConfig.batch_size,
        effort: str = TrainingConfig.effort,
        recipe: str = TrainingConfig.recipe,
        calendar: bool = TrainingConfig.calendar,
        time_zone: str | None = None,
        torch_compile: bool = TrainingConfig.torch_compile,
        use_static_covariates: bool = True,
        random_state: int | None = None,
        **kwargs: Any,
    ) -> None:
        network, training = NetworkConfig.pick(locals()), TrainingConfig.pick(locals())
        _check_option_names(kwargs)
        output_for(kwargs.get("likelihood"))
        self.time_zone = _checked_zone(time_zone)
        self.settings = {
            field.name: getattr(config, field.name)
            for config in (network, training)
            for field in fields(config)
        }
        super().__init__(
            n_epochs=training.n_epochs,
            batch_size=training.batch_size,
            random_state=random_state,
            **{name: kwargs[name] for name in kwargs.keys() & _MODEL_OPTIONS},
        )
        private.consider_static_covariates(self, use_static_covariates)
        self.pl_module_params = {
            "loss_fn": None,
            "optimizer_cls": None,
            **{name: kwargs[name] for name in kwargs.keys() & _MODULE_OPTIONS},
            # The network has a RevIN of its own.
            "use_reversible_instance_norm": False,
            "input_chunk_length": network.input_chunk_length,
            "output_chunk_length": network.horizon,
            "output_chunk_shift": check_count("output_chunk_shift", output_chunk_shift, least=0),
            "facts": no_facts(),
            "torch_compile": training.torch_compile,
        }

    @property
    def network(self) -> FreEformer:
        """The fitted torch network."""
        self._require_fitted()
        network: FreEformer = self.model.network
        return network

    @property
    def is_first_process(self) -> bool:
        """False only in the other processes of a distributed fit."""
        return self.trainer is None or self.trainer.is_global_zero

    @property
    def supports_static_covariates(self) -> bool:
        return True

    @property
    def batch_size(self) -> int:
        size: int = self.settings["batch_size"] or NOMINAL_BATCH_SIZE
        return size

    @batch_size.setter
    def batch_size(self, size: int | None) -> None:
        self.settings = self.settings | {"batch_size": size}

    @property
    def min_input_chunk_length(self) -> int:
        """The rows that backtests leave before their first forecast."""
        lookback: int | None = self.input_chunk_length
        if lookback and (self.settings["input_chunk_length"] or not self.settings["additions"]):
            return lookback
        return min(lookback or LEAST_HISTORY, LEAST_HISTORY)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments."""
        return dict(self.model_params)

    def set_params(self, **params: Any) -> Self:
        """Change constructor arguments. The model is then unfitted."""
        if params:
            self.__dict__ = type(self)(**self.get_params() | params).__dict__
        return self

    def __sklearn_clone__(self) -> Self:
        clone: Self = self.untrained_model()
        return clone

    # Training

    @wraps(TorchForecastingModel.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Self:
        with fitting.restored(self):
            super().fit(*args, **kwargs)
        return self

    @random_method
    def fit_from_dataset(
        self,
        train_dataset: TorchTrainingDataset,
        val_dataset: TorchTrainingDataset | None = None,
        trainer: Trainer | None = None,
        verbose: bool | None = None,
        epochs: int = 0,
        dataloader_kwargs: dict[str, Any] | None = None,
        load_best: bool = False,
    ) -> Self:
        """As in Darts. Its datasets have no time stamps, so the model learns no calendar cycles."""
        if self.enable_finetuning is False and self.model is not None:
            return self
        # A finished run's checkpoint is a fitted model, unless the user extends its epochs.
        resumes = bool(epochs) or fitting.facts_of(self)["summary"] is None
        with fitting.restored(self):
            run = fitting.prepare(
                self, train_dataset, val_dataset, trainer, verbose, epochs, dataloader_kwargs
            )
            fitting.train(self, run, resumes=resumes, load_best=load_best)
        return self

    @wraps(TorchForecastingModel.lr_find)
    def lr_find(self, *args: Any, **kwargs: Any) -> Any:
        with fitting.restored(self, always=True):
            return super().lr_find(*args, **kwargs)

    @wraps(TorchForecastingModel.scale_batch_size)
    def scale_batch_size(self, *args: Any, **kwargs: Any) -> Any:
        with fitting.restored(self, always=True):
            size, settings = super().scale_batch_size(*args, **kwargs), self.settings
        self.settings = settings
        return size

    def summary(self) -> Summary:
        """What the last `fit` found and chose, and its held-out error beside seasonal naive's."""
        if (found := fitting.facts_of(self)["summary"]) is None:
            raise ValueError(
                "The model has no summary. Call `fit` first. Fit it again from the start, with "
                "`untrained_model()`, if it comes from a release before 0.8."
            )
        return Summary(**found)

    # Forecasting

    @wraps(TorchForecastingModel.predict)
    def predict(self, n: int, series: Any = None, *args: Any, **kwargs: Any) -> Any:
        require_series("series", series)
        return private.unseeded_predict(self, n, series, *args, **kwargs)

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
        request = Request.from_darts(
            n,
            horizon if roll_size is None else check_count("roll_size", roll_size, most=horizon),
            check_count("num_samples", num_samples),
            predict_likelihood_parameters,
            mc_dropout,
            self.likelihood,
        )
        if request.parameters:
            private.check_parameter_request(self, n, horizon, num_samples)
        if not isinstance(dataset, InferenceSet):
            private.check_inference_dataset(self, dataset)
            dataset = adapt_inference_set(self._reader(), self._shape(), n, dataset)
        shares = prediction.forecast(
            self, dataset, request, random_state, trainer, batch_size, verbose
        )
        if request.parameters:
            shares = [share.reshape(*share.shape[:2], -1, 1) for share in shares]
        if values_only:
            return dataset.as_values(shares)
        rename = self.likelihood.component_names if request.parameters else None
        return dataset.as_series(shares, rename)

    def forecast_values(
        self,
        n: int,
        series: TimeSeriesLike,
        past_covariates: TimeSeriesLike | None = None,
        future_covariates: TimeSeriesLike | None = None,
        *,
        levels: Sequence[float] | None = None,
        num_samples: int | None = None,
        random_state: int | None = None,
        origins: Sequence[range] | None = None,
    ) -> Array:
        """Forecast as an array (series, n, variates, 1 or levels or samples): points by default.

        Parameters
        ----------
        n, series, past_covariates, future_covariates, random_state
            As for `predict`.
        levels
            Give the quantiles at these levels, from 0 to 1.
        num_samples
            Give this many joint paths.
        origins
            For each series, how many of its rows precede each of its forecasts, in place of one
            from its end. The first axis then has all the forecasts, series by series.
        """
        levels = () if levels is None else tuple(map(float, levels))
        paths = 0 if num_samples is None else check_count("num_samples", num_samples)
        if (levels and paths) or not all(0 <= level <= 1 for level in levels):
            raise ValueError("Give either `levels` from 0 to 1, or `num_samples`.")
        dataset = self._windows_for(n, series, past_covariates, future_covariates, origins)
        request = Request(n, self.output_chunk_length, paths, levels)
        return stacked(prediction.forecast(self, dataset, request, random_state))

    @wraps(TorchForecastingModel.historical_forecasts)
    def historical_forecasts(self, *args: Any, **kwargs: Any) -> Any:
        backtest = super().historical_forecasts
        given = signature(backtest).bind(*args, **kwargs).arguments
        if not isinstance(series := given["series"], TimeSeries):
            for kind in given.keys() & COVARIATES:
                given[kind] = one_each(kind, given[kind], len(as_list("series", series)))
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
        return backtest(**given)

    def generate_predict_encodings(self, n: int, *args: Any, **kwargs: Any) -> Any:
        return super().generate_predict_encodings(self._reach(n), *args, **kwargs)

    def generate_fit_predict_encodings(self, n: int, *args: Any, **kwargs: Any) -> Any:
        return super().generate_fit_predict_encodings(self._reach(n), *args, **kwargs)

    # Explaining

    def explain_forecast(
        self,
        n: int,
        series: TimeSeriesLike | None = None,
        past_covariates: TimeSeriesLike | None = None,
        future_covariates: TimeSeriesLike | None = None,
    ) -> Any:
        """The point forecast as named parts that add up to it, in the data's units.

        The arguments are those of `predict`. Returns a `ForecastReport`, with ``parts`` and
        ``plot()``, or a list of them for a list of series.
        """
        reports = explaining.forecasts(
            self.network,
            self._reader(),
            self._windows_for(n, series, past_covariates, future_covariates),
        )
        return reports[0] if series is None or isinstance(series, TimeSeries) else reports

    def explain_attention(
        self,
        series: TimeSeriesLike | None = None,
        past_covariates: TimeSeriesLike | None = None,
        future_covariates: TimeSeriesLike | None = None,
    ) -> AttentionReport:
        """The attention matrices and each variate's leaders, for the window that ends ``series``.

        Several series give the mean of their matrices.
        """
        # Attention sees only the look-back, so the covariates need not reach further.
        dataset = self._windows_for(1, series, past_covariates, future_covariates, reaches=False)
        return explaining.attention(self.network, self._reader(), dataset)

    # Saving and exporting

    def save(self, path: str | os.PathLike[str] | None = None, clean: bool = False) -> None:
        """Write the model to ``path`` and its Lightning checkpoint to ``path`` + ".ckpt".

        Earlier files stay intact if this fails. After training on several processes, only the
        first writes. ``clean`` leaves out the training series and the trainer's settings.
        """
        if self.is_first_process:
            saving.save(self, private.save_path(self, path, ".pt"), clean)

    @staticmethod
    def load(
        path: str | os.PathLike[str],
        pl_trainer_kwargs: dict[str, Any] | None = None,
        trusted: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Open a saved model on the CPU, through Darts' restricted loader unless ``trusted``.

        Files of every earlier release open. A damaged or mismatched file raises a ValueError.
        """
        return saving.load(FreEformerModel, Path(path), pl_trainer_kwargs, trusted, **kwargs)

    @staticmethod
    @wraps(TorchForecastingModel.load_from_checkpoint)
    def load_from_checkpoint(
        model_name: str, work_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if (wrapper := private.run_files(work_dir, model_name)[0]).exists():
            require_intact(wrapper)
        return TorchForecastingModel.load_from_checkpoint(model_name, work_dir, *args, **kwargs)

    def load_weights(
        self,
        path: str | os.PathLike[str],
        load_encoders: bool = True,
        skip_checks: bool = False,
        trusted: bool = False,
        **kwargs: Any,
    ) -> None:
        """Take the weights that `save` wrote to ``path``, with their columns and cycles.

        This model needs the saved one's size and form. The other arguments are as in Darts.
        """
        kwargs |= {"load_encoders": load_encoders, "skip_checks": skip_checks, "trusted": trusted}
        saving.load_weights(self, saving.checkpoint_of(Path(path)), Path(path), **kwargs)

    def load_weights_from_checkpoint(
        self,
        model_name: str | None = None,
        work_dir: str | None = None,
        file_name: str | None = None,
        best: bool = True,
        **kwargs: Any,
    ) -> None:
        """As `load_weights`, from a run with ``save_checkpoints``. The arguments are Darts'."""
        run = work_dir, model_name or self.model_name
        path = Path(file_name or private.checkpoint_name(*run, best))
        wrapper, folder = private.run_files(*run)
        if str(path).startswith(("last-", "best-")):
            saving.load_weights(self, folder / path, wrapper, **kwargs)
        else:
            saving.load_weights(self, path, path.with_suffix(""), **kwargs)

    def to_onnx(self, path: str | os.PathLike[str] | None = None, **kwargs: Any) -> None:
        """Export for any batch size, with raw values in and out, and NaN for missing ones.

        The graph has those of these inputs that the model uses, in the training data's precision:

        - ``past_target`` (batch, rows, variates), with any number of rows. Those before the
          look-back tell a series' sign, and the level of a flat or empty window.
        - ``past_covariates`` (batch, look-back, columns).
        - ``future_covariates`` (batch, look-back + horizon, columns).
        - ``static_covariates`` (batch, 1 or variates, columns).
        - ``last_time`` (batch,), int64: the last row's time in seconds since 1970.

        Its output ``forecast`` is (batch, horizon, variates), with a last axis if the likelihood
        has several parameters. The metadata holds ``columns`` and ``input_chunk_length``.

        Parameters
        ----------
        path
            The file to write.
        **kwargs
            For ``torch.onnx.export``, such as ``external_data`` or an ``opset_version`` from 18.
        """
        from freeformer_forecast.darts import exporting

        exporting.to_onnx(self, private.save_path(self, path, ".onnx"), **kwargs)

    def __getstate__(self) -> Any:
        return saving.state_of(self)

    def __setstate__(self, state: Any) -> None:
        saving.restore(self, state)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        add_safe_globals([cls])

    def _require_fitted(self) -> None:
        if self.model is None:
            raise ValueError("The model has not been fitted. Call `fit` first.")

    def _reader(self) -> Reader:
        return Reader(self.model.facts, self.time_zone, learn=False)

    def _shape(self) -> Shape:
        return Shape(self.input_chunk_length, self.output_chunk_shift, self.output_chunk_length)

    def _reach(self, n: int) -> int:
        """Encodings cover whole passes, so that ``n`` does not change what the last one sees."""
        horizon: int = self.output_chunk_length
        return int(self.output_chunk_shift + -(-n // horizon) * horizon)

    def _windows_for(
        self,
        n: int,
        series: Any,
        past: Any,
        future: Any,
        origins: Sequence[range] | None = None,
        reaches: bool = True,
    ) -> InferenceSet:
        """From arguments as `predict` takes them, with the training series as their defaults."""
        self._require_fitted()
        if (
            series := as_list("series", self.training_series if series is None else series)
        ) is None:
            raise ValueError("Pass `series`: the model holds no single training series.")
        kept = self.past_covariate_series, self.future_covariate_series
        past, future = (
            one_each(kind, own if given is None else given, len(series))
            for kind, given, own in zip(COVARIATES, (past, future), kept, strict=True)
        )
        if self.encoders is not None and self.encoders.encoding_available:
            encode = (
                self.generate_fit_predict_encodings if origins else self.generate_predict_encodings
            )
            past, future = encode(n, series, past, future)
        return self._read_windows(n, series, [past, future], origins, reaches)

    def _read_windows(
        self,
        n: int,
        series: Sequence[TimeSeries],
        covariates: list[Any],
        origins: Sequence[range] | None,
        reaches: bool = True,
    ) -> InferenceSet:
        uses = self.uses_past_covariates, self.uses_future_covariates
        for kind, given, used in zip(COVARIATES, covariates, uses, strict=True):
            if (given is not None) != used:
                mend = ("with", "Pass them") if used else ("without", "Leave them out")
                raise ValueError(f"The model was trained {mend[0]} `{kind}`. {mend[1]}.")
        if not self.settings["additions"]:
            check_whole_windows([len(one) for one in series], self.input_chunk_length)
        return read_inference_set(
            self._reader(),
            self._shape(),
            check_count("n", n, most=MAX_FORECAST_STEPS),
            series,
            covariates,
            origins or [range(len(one), len(one) + 1) for one in series],
            use_static=self.uses_static_covariates,
            least_history=self.min_input_chunk_length,
            needs_future=reaches,
        )

    # Darts' hooks, which `private.OVERRIDDEN` lists

    def _create_model(self, train_sample: Any) -> FreEformerModule:
        return FreEformerModule(**self.pl_module_params)

    def _load_from_checkpoint(self, file_path: str, trusted: bool = False, **kwargs: Any) -> Any:
        return saving.module_from_checkpoint(self, Path(file_path), trusted, **kwargs)

    def _verify_dtypes(self, ds_output: Any) -> None:
        """Any mix of precisions works, so Darts' warning does not apply."""

    @property
    def _model_encoder_settings(self) -> tuple[Any, ...]:
        # With a horizon of 1, past encodings reach the last training window. See `_reach`.
        return self.input_chunk_length or 1, 1, True, True, None, None

    def _setup_for_fit_from_dataset(
        self,
        series: TimeSeriesLike,
        past_covariates: TimeSeriesLike | None = None,
        future_covariates: TimeSeriesLike | None = None,
        sample_weight: TimeSeriesLike | str | None = None,
        stride: int = 1,
        val_series: TimeSeriesLike | None = None,
        val_past_covariates: TimeSeriesLike | None = None,
        val_future_covariates: TimeSeriesLike | None = None,
        val_sample_weight: TimeSeriesLike | str | None = None,
        max_samples_per_ts: int | None = None,
        **others: Any,
    ) -> tuple[Any, dict[str, Any]]:
        sources = [Source("", series, past_covariates, future_covariates, sample_weight)]
        if val_series is not None:
            companions = val_past_covariates, val_future_covariates, val_sample_weight
            sources.append(Source("val_", val_series, *companions))
        first, sets = fitting.read_sets(self, sources, stride, max_samples_per_ts)
        datasets = dict(zip(("train_dataset", "val_dataset"), sets, strict=False))
        return (first.series, first.past_covariates, first.future_covariates), datasets | others

    def _setup_for_train(
        self,
        train_dataset: TorchTrainingDataset,
        val_dataset: TorchTrainingDataset | None = None,
        trainer: Trainer | None = None,
        verbose: bool | None = None,
        epochs: int = 0,
        dataloader_kwargs: dict[str, Any] | None = None,
        load_best: bool = False,
    ) -> dict[str, Any]:
        """Only `lr_find` and `scale_batch_size` come here."""
        run = fitting.prepare(
            self, train_dataset, val_dataset, trainer, verbose, epochs, dataloader_kwargs
        )
        return fitting.for_tuner(run, is_first=self.model is None)

    def _setup_for_predict_from_dataset(
        self,
        n: int,
        series: Any = None,
        past_covariates: Any = None,
        future_covariates: Any = None,
        **others: Any,
    ) -> Any:
        count = 1 if series is None else len(as_list("series", series))
        past, future = map(
            one_each, COVARIATES, (past_covariates, future_covariates), [count] * 2, strict=True
        )
        return super()._setup_for_predict_from_dataset(n, series, past, future, **others)

    def _build_inference_dataset(
        self,
        n: int,
        series: Sequence[TimeSeries],
        past_covariates: Sequence[TimeSeries] | None,
        future_covariates: Sequence[TimeSeries] | None,
        stride: int = 0,
        bounds: Array | None = None,
    ) -> InferenceSet:
        ends = [] if bounds is None else bounds.tolist()
        origins = [range(first, last + 1, stride or 1) for first, last in ends]
        return self._read_windows(n, series, [past_covariates, future_covariates], origins)


# The second is how pickle's default protocol rebuilds an array. Darts 0.48 does not list it,
# so its ensembles could not be loaded.
add_safe_globals([FreEformerModel, np.zeros(1).__reduce_ex__(5)[0]])


def _checked_zone(zone: Any) -> str | None:
    if not isinstance(zone, str | None):
        raise TypeError(f"`time_zone` must be a name such as 'Europe/Berlin', got {zone!r}.")
    return Clock("days", 1, zone).zone


def _check_option_names(options: dict[str, Any]) -> None:
    if unknown := sorted(options.keys() - _MODEL_OPTIONS - _MODULE_OPTIONS):
        own = signature(FreEformerModel.__init__).parameters.keys() - {"self", "kwargs"}
        allowed = sorted(own | _MODEL_OPTIONS | _MODULE_OPTIONS)
        hint = "".join(
            f" Did you mean `{name}`?" for name in get_close_matches(unknown[0], allowed, 1)
        )
        raise ValueError(f"FreEformerModel has no argument {unknown}.{hint} It takes {allowed}.")
