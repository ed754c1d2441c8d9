"""The Lightning module that Darts trains."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from darts.logging import get_logger
from darts.models.forecasting.pl_forecasting_module import PLForecastingModule
from darts.utils.data.torch_datasets.utils import PLModuleInput, PLModuleOutput
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import MetricCollection

from freeformer_forecast.darts import saving
from freeformer_forecast.darts.facts import Facts
from freeformer_forecast.darts.likelihoods import as_darts_output, as_darts_parameters, output_for
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.forecast import Forecast, normal_scores
from freeformer_forecast.nn.inputs import Inputs
from freeformer_forecast.nn.rolling import roll
from freeformer_forecast.nn.sampling import sample_paths
from freeformer_forecast.training.descent import default_optimiser, default_schedule
from freeformer_forecast.training.loss import check_not_diverged, losses
from freeformer_forecast.training.plan import Plan
from freeformer_forecast.training.windows import Batch, fixed_sample

logger = get_logger(__name__)

# Logging goes through Lightning's bookkeeping, so a small network does not do it every step.
LOG_EVERY = 10
MEASURED_WINDOWS = 16


class Request(NamedTuple):
    """What to forecast: the point, unless one of the next three fields is set."""

    n: int
    roll_size: int
    paths: int = 0
    levels: tuple[float, ...] = ()
    parameters: bool = False
    """The likelihood's."""
    mc_dropout: bool = False

    @classmethod
    def from_darts(
        cls,
        n: int,
        roll_size: int,
        samples: int,
        parameters: bool,
        mc_dropout: bool,
        likelihood: Any,
    ) -> Request:
        """As everywhere in Darts, a likelihood gives a sample even if only one is asked for."""
        is_drawn = not parameters and (samples > 1 or likelihood is not None)
        return cls(n, roll_size, samples * is_drawn, (), parameters, mc_dropout)


@contextmanager
def float32_by_default() -> Iterator[None]:
    """The network and its fit choose their own precisions, whatever the program's default."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(default)


@cache
def _compiled(function: Any) -> Any:
    return torch.compile(function)


def _as_inputs(batch: Any) -> Inputs:
    """From one of Darts' batches, which carry no time stamps."""
    past, future = batch.past_covariates, batch.future_covariates
    if future is not None:
        future = torch.cat([batch.historic_future_covariates, future], 1)
    if getattr(batch, "future_past_covariates", None) is not None:
        past = torch.cat([past, batch.future_past_covariates], 1)
    return Inputs(batch.past_target, past, future, batch.static_covariates)


class FreEformerModule(PLForecastingModule):
    """Holds the plain network as ``network``, and what training fixed as ``facts``."""

    @float32_by_default()
    def __init__(self, facts: Facts, torch_compile: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.torch_compile = torch_compile
        self.network: FreEformer = saving.network_of(
            facts["blueprint"], output_for(self.likelihood)
        )
        self._warned_of_calendar = False

    @property
    def facts(self) -> Facts:
        # Among the hyper-parameters, every checkpoint has them.
        facts: Facts = self.hparams["facts"]
        return facts

    def adopt(self, facts: Facts) -> None:
        """Take new facts, and a neutral row for each column that they add."""
        if extra := facts["blueprint"]["n_variates"] - self.network.n_variates:
            self.network = self.network.with_more_variates(extra)
        self.hparams["facts"], self.n_targets = facts, self.network.n_variates

    def forward(self, x_in: PLModuleInput) -> PLModuleOutput:
        parameters = self.network.output.parameters(self.network.decompose(_as_inputs(x_in)))
        return PLModuleOutput(as_darts_output(self.likelihood, parameters.transpose(1, 2)))

    def on_train_start(self) -> None:
        # A model that has forecast is in evaluation mode, and Lightning leaves modes alone.
        self.train()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        decompose = type(self.network).decompose
        forecast = (_compiled(decompose) if self.torch_compile else decompose)(
            self.network, batch.inputs
        )
        point_loss, spread_loss = losses(forecast, batch, self.criterion)
        if batch.inputs.variates is None:
            self._measure(forecast, batch, self.train_metrics)
        elif batch_idx == 0 and len(self.train_metrics):
            self._measure_whole_windows()
        if batch_idx % LOG_EVERY == 0 or self.trainer.is_last_batch or self.trainer.loggers:
            check_not_diverged(point_loss, forecast, batch)
            self._log_loss("train_loss", point_loss, batch)
        return (point_loss + spread_loss()) * self._share_of(batch)

    def _share_of(self, batch: Batch) -> float:
        """The processes' gradients are averaged, and their parts of a batch can differ in size."""
        trainer = self.trainer
        whole = max(trainer.datamodule.batch_size, trainer.world_size)
        return float(len(batch.inputs.past_target) * trainer.world_size / whole)

    def validation_step(self, batch: Batch, batch_idx: int) -> Tensor:
        forecast = self.network.decompose(batch.inputs)
        loss, _ = losses(forecast, batch, self.criterion)
        self._measure(forecast, batch, self.val_metrics)
        self._log_loss("val_loss", loss, batch, sync_dist=True)
        return loss

    def _log_loss(self, name: str, loss: Tensor, batch: Batch, **options: Any) -> None:
        if not self.trainer.barebones:
            self.log(name, loss, batch_size=len(batch.inputs.past_target), prog_bar=True, **options)

    def _measure(self, forecast: Forecast, batch: Batch, metrics: MetricCollection) -> None:
        if len(metrics) and batch.future_target is not None:
            point = forecast.point().detach().mT
            if (complete := ~(batch.future_target - point).isnan().any(-1)).any():
                metrics.update(point[complete], batch.future_target[complete])

    @torch.no_grad()
    def _measure_whole_windows(self) -> None:
        """A metric may keep a score for each variate, so it gets a sample that has them all."""
        windows = self.trainer.datamodule.plan.training
        batch = windows[fixed_sample(len(windows), MEASURED_WINDOWS)].to(self.device)
        # Without dropout, no random number is used up, so a metric changes no weight.
        self._measure(self.network.eval().decompose(batch.inputs), batch, self.train_metrics)
        self.network.train()

    def new_optimiser(self, plan: Plan, **defaults: Any) -> Optimizer:
        """``defaults`` are for ours, where the user gave no class."""
        if self.optimizer_cls is None:
            return default_optimiser(self.network, plan, **defaults | self.optimizer_kwargs)
        trained = [weight for weight in self.network.parameters() if weight.requires_grad]
        optimiser: Optimizer = self.optimizer_cls(trained, **self.optimizer_kwargs)
        return optimiser

    def configure_optimizers(self) -> Any:
        plan = self.trainer.datamodule.plan
        try:
            # Lightning cannot clip a fused optimiser's gradients under mixed precision.
            optimiser = self.new_optimiser(plan, fused="mixed" not in self.trainer.precision)
            if self.lr_scheduler_cls is not None:
                return {"optimizer": optimiser, "lr_scheduler": self._users_schedule(optimiser)}
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Check `optimizer_kwargs` and `lr_scheduler_kwargs` against their classes: {error}"
            ) from error
        if not plan.is_paper and (self.optimizer_cls or "lr" in self.optimizer_kwargs):
            return optimiser
        schedule = {"scheduler": default_schedule(optimiser, plan), "interval": "step"}
        return {"optimizer": optimiser, "lr_scheduler": schedule}

    def _users_schedule(self, optimiser: Optimizer) -> dict[str, Any]:
        """As in Darts, ``lr_scheduler_kwargs`` may hold Lightning's settings too."""
        options = dict(self.lr_scheduler_kwargs)
        names = options.keys() & {"monitor", "interval", "frequency", "strict", "name"}
        settings = {"monitor": "val_loss"} | {name: options.pop(name) for name in names}
        return settings | {"scheduler": self.lr_scheduler_cls(optimiser, **options)}

    def forecaster(self, request: Request, gpu: torch.device | None = None) -> Any:
        """From inputs to `read_out`'s values. It changes nothing that threads share."""
        if self.network.training:
            self.eval()
        network = self.network
        if request.mc_dropout or gpu is not None:
            network = copy.deepcopy(network).to(gpu).train(request.mc_dropout)
        device = network.head.weight.device

        def forecast(inputs: Inputs) -> Tensor:
            batch = Batch(inputs).to(device)
            if not request.mc_dropout or request.paths < 2:
                return self.read_out(network, batch.inputs, request).cpu()
            # Each path gets a pass, and so a dropout mask, of its own.
            count = len(inputs.past_target)
            batch = batch.map(
                lambda x: x.repeat_interleave(request.paths, 0) if len(x) == count else x
            )
            paths = self.read_out(network, batch.inputs, request._replace(paths=1))
            return paths[..., 0].unflatten(0, (count, -1)).movedim(1, -1).cpu()

        return forecast

    def read_out(self, network: FreEformer, inputs: Inputs, request: Request) -> Tensor:
        """(batch, n, variates, 1 or paths or levels or parameters)."""
        forecast, output = roll(network, inputs, request.n, request.roll_size), network.output
        if request.paths:
            values = sample_paths(network, forecast, inputs.variates, request.paths)
        elif request.levels:
            values = output.at_scores(forecast, normal_scores(request.levels).to(forecast.low))
        elif request.parameters:
            values = as_darts_parameters(self.likelihood, output.parameters(forecast))
        else:
            values = forecast.point().unsqueeze(-1)
        return values.transpose(1, 2)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int | None = None) -> Any:
        """Takes our own batch with its request, or one of Darts', as its SHAP explainer passes."""
        if isinstance(batch, dict):
            return self.forecaster(Request(*batch["request"]))(batch["inputs"])
        if self.facts["clock"] is not None and not self._warned_of_calendar:
            self._warned_of_calendar = True
            logger.warning(
                "These windows have no time stamps, so their forecasts leave out the calendar "
                "cycles. For SHAP values that add up to `predict`, train with `calendar=False`."
            )
        request = Request.from_darts(
            self.pred_n,
            self.pred_roll_size,
            self.pred_num_samples,
            self.predict_likelihood_parameters,
            self.pred_mc_dropout,
            self.likelihood,
        )
        values = self.forecaster(request)(_as_inputs(batch))
        values = values.flatten(2)[None] if request.parameters else values.movedim(-1, 0)
        return values, batch.series_schema, batch.pred_time

    @property
    def supports_probabilistic_prediction(self) -> bool:
        return True

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        saving.label_checkpoint(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saving.upgrade_checkpoint(checkpoint)
        super().on_load_checkpoint(checkpoint)

    def to_dtype(self, dtype: torch.dtype) -> None:
        # A cast to float32 would also round the statistics that are kept in float64.
        if dtype != torch.float32:
            super().to_dtype(dtype)
