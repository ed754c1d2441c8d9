"""Training, through Darts' hooks."""

import copy
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, Self

import numpy as np
from darts import TimeSeries
from darts.utils.data import TorchTrainingDataset
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar

from freeformer_forecast.darts.base import ModelBase
from freeformer_forecast.darts.console import TrainingBar, quiet_lightning
from freeformer_forecast.darts.likelihoods import output_for
from freeformer_forecast.darts.module import FreEformerModule
from freeformer_forecast.darts.tables import Reader, no_facts, require_series
from freeformer_forecast.darts.training_data import SampleBatches, TrainingSet, read_training_set
from freeformer_forecast.nn.calendar import Cycles
from freeformer_forecast.nn.outputs import Poisson, Spread
from freeformer_forecast.training.calibration import calibrate
from freeformer_forecast.training.cycles import clock_of, find_cycles
from freeformer_forecast.training.hedging import first_hedge
from freeformer_forecast.training.intervals import widen_intervals
from freeformer_forecast.training.loading import PlanData
from freeformer_forecast.training.loss import DIVERGED, treats_columns_alike
from freeformer_forecast.training.plan import Plan, make_plan
from freeformer_forecast.training.priming import prime
from freeformer_forecast.training.selection import WeightSelection
from freeformer_forecast.training.windows import Windows, fixed_sample

SUMMARY_SAMPLES = 1_024
UNTIL_THE_TRAINER_STOPS = -1


class Fitting(ModelBase):
    _calendar: bool
    _reading_validation = False
    _in_fit = False

    @wraps(ModelBase.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Self:
        require_series(args, kwargs)
        with self._all_or_nothing():
            return super().fit(*args, **kwargs)

    @wraps(ModelBase.fit_from_dataset)
    def fit_from_dataset(self, *args: Any, **kwargs: Any) -> Self:
        with nullcontext() if self._in_fit else self._all_or_nothing():
            return super().fit_from_dataset(*args, **kwargs)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Put the model back as it was if training fails or is interrupted."""
        before = self.__dict__ | {
            "pl_module_params": dict(self.pl_module_params),
            "trainer_params": dict(self.trainer_params),
            "_random_instance": copy.deepcopy(self._random_instance),
        }
        columns = copy.deepcopy(self._facts["columns"])
        weights = None if self.model is None else copy.deepcopy(self.model.state_dict())
        interrupt_handler = signal.getsignal(signal.SIGINT)
        self._in_fit = True
        try:
            with quiet_lightning():
                yield
        except BaseException as error:
            self.__dict__ = before
            self._facts["columns"] = columns
            if weights is not None:
                self.model.cpu().load_state_dict(weights)
                self.model.on_fit_end()
            if not (
                isinstance(error, SystemExit) and isinstance(error.__context__, KeyboardInterrupt)
            ):
                raise
            # On Ctrl-C, Lightning exits and leaves further Ctrl-C ignored.
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, interrupt_handler)
            raise KeyboardInterrupt from None
        finally:
            self.__dict__.pop("_in_fit", None)

    def _setup_for_fit_from_dataset(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super()._setup_for_fit_from_dataset(*args, **kwargs)
        finally:
            self.__dict__.pop("_reading_validation", None)

    def _build_train_dataset(
        self,
        series: Sequence[TimeSeries],
        past_covariates: Sequence[TimeSeries] | None,
        future_covariates: Sequence[TimeSeries] | None,
        sample_weight: Sequence[TimeSeries] | str | None,
        max_samples_per_ts: int | None,
        stride: int = 1,
    ) -> TrainingSet:
        # Darts reads the training series and then the validation series through this one hook.
        is_validation, self._reading_validation = self._reading_validation, True
        if self.model is None and not is_validation:
            self.pl_module_params["facts"] = no_facts()
            if self._calendar and (clock := clock_of(series[0].freq)):
                self._facts["clock"] = (clock.unit, clock.step)
        return read_training_set(
            Reader(self._facts, learn=True),
            self._shape,
            series,
            past_covariates,
            future_covariates,
            sample_weight,
            use_static=self.uses_static_covariates,
            stride=stride,
            max_samples=max_samples_per_ts,
            prefix="val_" if is_validation else "",
        )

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
        self._verify_train_dataset_type(train_dataset)
        options = dataloader_kwargs or {}
        training = self._batches(train_dataset)
        summary = training if isinstance(training, Windows) else self._summary(training)
        is_new = self.model is None
        self._plan: Plan = make_plan(
            training,
            None if val_dataset is None else self._batches(val_dataset),
            summary,
            epochs=self._given_epochs(trainer, epochs),
            batch_size=options.get("batch_size", self._given_batch_size),
            may_hedge=self._may_hedge(),
            may_subset=self._may_subset(),
        )
        if is_new:
            self._learn_facts(summary)
        else:
            # Detached, it draws no warning from Darts against training further.
            self.model.cpu().trainer = None
        try:
            setup = super()._setup_for_train(
                train_dataset, val_dataset, trainer, verbose, epochs, None, load_best
            )
        finally:
            plan = self.__dict__.pop("_plan")
        module = setup["model"]
        self._check_trainable(module, setup["trainer"], summary)
        if is_new or self._requires_training:
            calibrate(module.network, summary, first=is_new)
        if is_new and plan.stretches:
            module.network.hedge = first_hedge(module.network)
        module.selection = WeightSelection(module.network, plan, module.recipe)
        data = PlanData(plan, module.selection, options)
        if is_new:
            windows = plan.training if isinstance(plan.training, Windows) else summary
            module.selection.final_start = prime(module.network, windows, plan, data.shock_share)
        return setup | {"datamodule": data}

    def _may_hedge(self) -> bool:
        return self.pl_module_params["form"]["additions"] and output_for(self.likelihood).may_hedge

    def _may_subset(self) -> bool:
        options = self.pl_module_params
        is_ours = options["form"]["additions"] and options["recipe"] != "paper"
        # Outside a fit, `scale_batch_size` has to try whole windows, as a given batch size takes.
        return self._in_fit and is_ours and treats_columns_alike(options["loss_fn"])

    def _batches(self, dataset: TorchTrainingDataset) -> Windows | SampleBatches:
        if isinstance(dataset, TrainingSet):
            return dataset.windows
        return SampleBatches(dataset, self._shape)

    @staticmethod
    def _summary(samples: SampleBatches) -> Windows:
        return samples.windows(np.sort(fixed_sample(samples, SUMMARY_SAMPLES)))

    def _given_epochs(self, trainer: Trainer | None, epochs: int) -> int | None:
        if trainer is not None:
            return UNTIL_THE_TRAINER_STOPS
        given = epochs or self.trainer_params.get("max_epochs") or self.n_epochs
        if given is None and self.trainer_params.get("max_steps", -1) > 0:
            return UNTIL_THE_TRAINER_STOPS
        return given

    def _learn_facts(self, summary: Windows) -> None:
        facts = self._facts
        if summary.position is None or facts["clock"] is None:
            cycles = None
        else:
            cycles = find_cycles(summary.tables, Cycles(*facts["clock"]))
        facts["clock"] = None if cycles is None else facts["clock"]
        facts["frequencies"] = () if cycles is None else cycles.frequencies
        facts["has_gaps"] = bool(np.isnan(summary.target).any())

    @staticmethod
    def _check_trainable(module: FreEformerModule, trainer: Trainer, summary: Windows) -> None:
        if trainer.precision in ("16-true", "bf16-true"):
            raise ValueError(
                f"`precision` {trainer.precision!r} would round the data itself to 16 bits. "
                "Use 'bf16-mixed' or '16-mixed'."
            )
        negative = isinstance(module.network.output, Poisson) and (summary.target < 0).any(0)
        if np.any(negative):
            names = next(iter(module.facts["columns"]["series"]), range(summary.n_variates))
            raise ValueError(
                f"{type(module.likelihood).__name__} is for counts, and column "
                f"{names[int(np.argmax(negative))]!r} has negative values. Pass the counts "
                "unscaled, or use QuantileRegression."
            )

    def _setup_trainer(
        self,
        trainer: Trainer | None,
        model: FreEformerModule,
        verbose: bool | None = None,
        epochs: int = 0,
    ) -> Trainer:
        if trainer is not None:
            return trainer
        arguments = self._trainer_arguments()
        if not any(isinstance(callback, ProgressBar) for callback in arguments["callbacks"]):
            if arguments.get("enable_progress_bar", True) if verbose is None else verbose:
                arguments["callbacks"] = [*arguments["callbacks"], TrainingBar()]
            arguments["enable_progress_bar"] = False
        plan: Plan | None = self.__dict__.get("_plan")
        # An automatic plan validates the starting weights too, as a candidate.
        arguments.setdefault("num_sanity_val_steps", -1 if plan and plan.is_automatic else 0)
        return self._init_trainer(arguments, plan.epochs if plan else epochs)

    def _train(
        self,
        trainer: Trainer,
        model: FreEformerModule,
        datamodule: PlanData,
        load_best: bool = False,
    ) -> None:
        if self._requires_training and isinstance(model.network.output, Spread):
            model.network.output.widening.fill_(1)
        try:
            super()._train(trainer, model, datamodule, load_best)
        finally:
            # The user's trainer may go on to serve another model.
            kept = [c for c in trainer.callbacks if not isinstance(c, WeightSelection)]  # type: ignore[attr-defined]
            trainer.callbacks, model.selection = kept, None  # type: ignore[attr-defined]
        if not all(weight.isfinite().all() for weight in self.model.parameters()):
            raise ValueError(DIVERGED)
        self.model.eval().zero_grad()
        if self._requires_training:
            weights = datamodule.selection.weights_before_refit
            widen_intervals(self.model.cpu().network, datamodule.plan, weights)
