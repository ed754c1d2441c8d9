"""The Lightning module that Darts trains."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from darts.logging import get_logger
from darts.models.forecasting.pl_forecasting_module import PLForecastingModule
from darts.utils.data.torch_datasets.utils import PLModuleInput, PLModuleOutput
from pytorch_lightning import Callback
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import MetricCollection

from freeformer_forecast.darts.console import TrainingBar
from freeformer_forecast.darts.formats import FORMAT_VERSION, migrate_checkpoint
from freeformer_forecast.darts.likelihoods import as_darts_output, output_for
from freeformer_forecast.darts.rolling import Request, forecast
from freeformer_forecast.darts.tables import Facts
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.calendar import Cycles
from freeformer_forecast.training import optimisation
from freeformer_forecast.training.loss import batch_loss, check_not_diverged
from freeformer_forecast.training.replay import Replayer, can_replay
from freeformer_forecast.training.selection import WeightSelection
from freeformer_forecast.training.subsets import forecast_parameters
from freeformer_forecast.training.windows import Batch, fixed_sample

logger = get_logger(__name__)

# Logging goes through Lightning's bookkeeping, so a small network does not do it every step.
LOG_EVERY = 10
MEASURED_WINDOWS = 16


def _as_batch(inputs: Any) -> Batch:
    """From one of Darts' batches, which carry no time stamps."""
    future = inputs.future_covariates
    if future is not None:
        future = torch.cat([inputs.historic_future_covariates, future], 1)
    return Batch(inputs.past_target, inputs.past_covariates, future, inputs.static_covariates)


class FreEformerModule(PLForecastingModule):
    """Holds the plain network as ``network``, and trains it on our batches."""

    def __init__(
        self, form: dict[str, Any], facts: Facts, recipe: str, torch_compile: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.facts, self.recipe, self.torch_compile = facts, recipe, torch_compile
        self.selection: WeightSelection | None = None
        widths = {
            name: shape[-1] if shape else 0 for name, shape in self.train_sample_shape.items()
        }
        clock, frequencies = facts["clock"], facts["frequencies"]
        self.network = FreEformer(
            self.n_targets,
            self.input_chunk_length,
            self.output_chunk_length,
            **form,
            n_past_covariates=widths["past_covariates"],
            n_future_covariates=widths["future_covariates"],
            n_static_covariates=widths["static_covariates"],
            output_chunk_shift=self.output_chunk_shift,
            cycles=Cycles(*clock, frequencies) if clock and frequencies else None,
            learn_gaps=facts["has_gaps"] and form["additions"],
            output=output_for(self.likelihood),
        )
        self._compiled: Callable[..., Tensor] | None = None
        self._replayer: Replayer | None = None
        self._warned_of_calendar = False
        self._has_own_optimiser = kwargs["optimizer_cls"] is None
        self.optimizer_cls = kwargs["optimizer_cls"] or self._default_optimiser

    def forward(self, x_in: PLModuleInput) -> PLModuleOutput:
        parameters = self.network.parameters_of(*_as_batch(x_in).inputs)
        return PLModuleOutput(as_darts_output(self.likelihood, parameters))

    def on_train_start(self) -> None:
        # A model that has forecast is in evaluation mode, and Lightning leaves modes alone.
        self.train()
        self._compiled = torch.compile(forecast_parameters) if self.torch_compile else None
        is_plain = not self.torch_compile and self.train_criterion is None
        if is_plain and can_replay(self.trainer, self.network, (WeightSelection, TrainingBar)):
            self._replayer = Replayer(self.network)

    def on_fit_end(self) -> None:
        super().on_fit_end()
        self._compiled = self._replayer = self.selection = None

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if self._replayer and (recording := self._replayer.step(batch)):
            parameters, loss = recording.parameters, recording.loss
        else:
            parameters = (self._compiled or forecast_parameters)(self.network, batch)
            loss = self._loss(parameters, batch, self.train_criterion)
        if batch.variates is None:
            self._measure(parameters, batch, self.train_metrics)
        elif batch_idx == 0 and len(self.train_metrics):
            self._measure_whole_windows()
        if batch_idx % LOG_EVERY == 0 or self.trainer.is_last_batch or self.trainer.loggers:
            check_not_diverged(loss, self.network.output.point(parameters), batch)
            self.log("train_loss", loss, batch_size=len(parameters), prog_bar=True)
        return loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._replayer and self._replayer.latest:
            self._replayer.latest.hand_over_gradients()
        else:
            super().backward(loss, *args, **kwargs)

    def validation_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss_of = partial(self._loss, batch=batch, criterion=self.val_criterion)
        if self.selection and self.selection.is_choosing_hedge:
            parameters = self.selection.hedges.validate(batch, loss_of)
        else:
            parameters = self.network.parameters_of(*batch.inputs)
        loss = loss_of(parameters)
        self._measure(parameters, batch, self.val_metrics)
        self.log("val_loss", loss, batch_size=len(parameters), prog_bar=True, sync_dist=True)
        return loss

    def _loss(self, parameters: Tensor, batch: Batch, criterion: Any) -> Tensor:
        criterion = None if self.likelihood else criterion
        return batch_loss(self.network.output, parameters, batch, criterion)

    def _measure(self, parameters: Tensor, batch: Batch, metrics: MetricCollection) -> None:
        if len(metrics) and batch.future_target is not None:
            complete = ~batch.future_target.isnan().any(-1)
            point = self.network.output.point(parameters)
            metrics.update(point[complete], batch.future_target[complete])

    @torch.no_grad()
    def _measure_whole_windows(self) -> None:
        """A metric may keep a score for each variate, so it gets a sample that has them all."""
        assert self.selection is not None
        windows = self.selection.plan.training
        batch = windows[fixed_sample(windows, MEASURED_WINDOWS)].to(self.device)
        # Without dropout, no random number is used up, so a metric changes no weight.
        self._measure(self.network.eval().parameters_of(*batch.inputs), batch, self.train_metrics)
        self.network.train()

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if gradient_clip_val is not None:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif self.likelihood is not None:
            optimisation.clip_gradients(self.network)

    def configure_callbacks(self) -> list[Callback]:
        return [] if self.selection is None else [self.selection]

    def _default_optimiser(self, params: Any, **options: Any) -> Optimizer:
        # Lightning cannot clip a fused optimiser's gradients under mixed precision.
        fused = "mixed" not in self.trainer.precision
        assert self.selection is not None
        return optimisation.default_optimiser(
            self.network, self.recipe, options, self.selection.plan, fused=fused
        )

    def configure_optimizers(self) -> Any:
        configured = super().configure_optimizers()
        rate_is_ours = self._has_own_optimiser and "lr" not in self.optimizer_kwargs
        if self.lr_scheduler_cls is not None or not (rate_is_ours or self.recipe == "paper"):
            return configured
        selection = self.selection
        assert selection is not None
        schedule = optimisation.default_schedule(
            configured, self.recipe, lambda: selection.rate_factor
        )
        return {"optimizer": configured, "lr_scheduler": schedule}

    def forecaster(
        self, request: Request, gpu: torch.device | None = None
    ) -> Callable[[Batch], Tensor]:
        """A function from windows to forecasts, which changes nothing that threads share."""
        if self.network.training:
            self.eval()
        network = self.network
        if request.mc_dropout or gpu is not None:
            network = copy.deepcopy(network).to(gpu).train(request.mc_dropout)
        device = network.head.weight.device
        return lambda batch: forecast(network, self.likelihood, batch.to(device), request).cpu()

    def predict_step(
        self, batch: Any, batch_idx: int, dataloader_idx: int | None = None
    ) -> tuple[Tensor, Any, Any]:
        request = Request(
            self.pred_n,
            self.pred_roll_size,
            self.pred_num_samples,
            self.predict_likelihood_parameters,
            self.pred_mc_dropout,
        )
        if isinstance(batch, Batch):
            return self.forecaster(request)(batch), None, None
        if self.network.calendar is not None and not self._warned_of_calendar:
            self._warned_of_calendar = True
            logger.warning(
                "These windows have no time stamps, so their forecasts leave out the calendar "
                "cycles. For SHAP values that add up to `predict`, train with `calendar=False`."
            )
        return self.forecaster(request)(_as_batch(batch)), batch.series_schema, batch.pred_time

    @property
    def supports_probabilistic_prediction(self) -> bool:
        return self.likelihood is not None or self.network.config.dropout > 0

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["format_version"] = FORMAT_VERSION

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate_checkpoint(checkpoint)
        super().on_load_checkpoint(checkpoint)
        if self._trainer is None:
            self.train_criterion = copy.deepcopy(self.criterion)
            self.val_criterion = copy.deepcopy(self.criterion)

    def to_dtype(self, dtype: torch.dtype) -> None:
        # A cast to float32 would also round the statistics that are kept in float64.
        if dtype != torch.float32:
            super().to_dtype(dtype)
