"""Carry a Darts model through `training.fit`."""

import copy
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from darts.logging import get_logger
from darts.utils.data import TorchTrainingDataset
from pytorch_lightning import Trainer

from freeformer_forecast.clock import Clock
from freeformer_forecast.config import NetworkConfig, TrainingConfig, check_count
from freeformer_forecast.darts import checkpoints, private, trainers
from freeformer_forecast.darts.columns import listed
from freeformer_forecast.darts.console import quiet_lightning
from freeformer_forecast.darts.facts import Facts, no_facts
from freeformer_forecast.darts.likelihoods import output_for
from freeformer_forecast.darts.loading import PlanData, loader_options
from freeformer_forecast.darts.module import FreEformerModule, float32_by_default
from freeformer_forecast.darts.search import WeightSelection, averages_weights, search
from freeformer_forecast.darts.tables import Reader
from freeformer_forecast.darts.training_data import (
    COVARIATES,
    SampleBatches,
    Sampling,
    Source,
    TrainingSet,
    common_clock,
    cut_windows,
    facts_after,
    read_covariates,
    read_targets,
    require_unlearned_values,
)
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.outputs import Counts
from freeformer_forecast.training import fitting
from freeformer_forecast.training.descent import Selection
from freeformer_forecast.training.estimation import Estimator
from freeformer_forecast.training.loss import DIVERGED, seeks_the_mean
from freeformer_forecast.training.plan import Plan, resolve_fit, resolve_network
from freeformer_forecast.training.windows import Shape, Table, Windows

logger = get_logger(__name__)

UNTIL_THE_TRAINER_STOPS = -1
# For one of Darts' datasets alone, whose samples overlap so that none can be held out.
EPOCHS_WITHOUT_VALIDATION = 3


@contextmanager
def restored(model: Any, *, always: bool = False) -> Iterator[None]:
    """Put the model back on an error or Ctrl-C. Training works on a copy of its module."""
    before, seeds = dict(vars(model)), private.generator(model).get_state()
    before |= {name: dict(before[name]) for name in ("pl_module_params", "trainer_params")}
    interrupt_handler = signal.getsignal(signal.SIGINT)
    try:
        with quiet_lightning(), float32_by_default():
            yield
    except BaseException as error:
        always = True
        if not (isinstance(error, SystemExit) and isinstance(error.__context__, KeyboardInterrupt)):
            raise
        # On Ctrl-C, Lightning exits and leaves further Ctrl-C ignored.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, interrupt_handler)
        raise KeyboardInterrupt from None
    finally:
        if always:
            model.__dict__ = before
            private.generator(model).set_state(seeds)


def facts_of(model: Any) -> Facts:
    return no_facts() if model.model is None else model.model.facts


def _blueprint(
    model: Any, tables: list[Table], clock: Clock | None, **overrides: Any
) -> dict[str, Any]:
    """A new network's, for this data."""
    if tables[0].weight is not None:
        tables = [
            replace(one, target=np.where(one.weight == 0, np.nan, one.target)) for one in tables
        ]
    if seeks_the_mean(model.pl_module_params["loss_fn"]):
        overrides["point"] = "mean"
    arguments = resolve_network(
        tables,
        NetworkConfig.pick(model.settings | overrides),
        clock,
        shift=model.output_chunk_shift,
        calendar=model.settings["calendar"],
    )
    return FreEformer(**arguments).blueprint()


def _shape(blueprint: dict[str, Any]) -> Shape:
    names = ("input_chunk_length", "output_chunk_shift", "output_chunk_length")
    return Shape(*(blueprint[name] for name in names))


def _encoded(model: Any, sources: list[Source]) -> list[Source]:
    """With the covariates of new encoders, which learn their scaling from the first source."""
    model.encoders = model.initialize_encoders()
    if not model.encoders.encoding_available:
        return sources
    encoded = [copy.copy(source) for source in sources]
    for one in encoded:
        one.past_covariates, one.future_covariates = model.generate_fit_encodings(
            one.series, one.past_covariates, one.future_covariates
        )
    return encoded


def _check_inputs(blueprint: dict[str, Any], table: Table, prefix: str) -> None:
    for kind in (*COVARIATES, "static_covariates"):
        values = getattr(table, kind)
        given, expected = 0 if values is None else values.shape[-1], blueprint[f"n_{kind}"]
        if given != expected:
            raise ValueError(
                f"The model is trained on {expected} columns of `{kind}`, and `{prefix}{kind}` has "
                f"{given}. Pass the same covariates each time, or train a new model."
            )


def _clock_to_train_on(reader: Reader, sources: list[Source]) -> Clock | None:
    clock = common_clock(reader, sources)
    if not reader.facts["blueprint"] or clock == reader.clock:
        return clock
    if reader.clock is not None:
        logger.warning(
            "These series have other time steps than those on which the model learned its "
            "calendar cycles, so it does without the cycles from now on."
        )
    return None


def read_sets(
    model: Any, sources: list[Source], stride: int, max_samples: int | None
) -> tuple[Source, list[TrainingSet]]:
    """The first source with its encodings, and a set for each: training, and any validation."""
    check_count("stride", stride)
    if max_samples is not None:
        check_count("max_samples_per_ts", max_samples)
    reader, first = Reader(facts_of(model), model.time_zone, learn=True), sources[0].series[0]
    blueprint, clock = reader.facts["blueprint"], _clock_to_train_on(reader, sources)
    has_static = model.considers_static_covariates and first.static_covariates is not None
    if use_static := bool(blueprint["n_static_covariates"] if blueprint else has_static):
        private.check_static_covariates(model, first)

    encoded, parts = _encoded(model, sources), []
    for source in encoded:
        parts.append(read_targets(reader, source, clock, use_static=use_static))
        read_covariates(
            reader, source, parts[-1], model.output_chunk_shift + model.output_chunk_length
        )
    width = reader.matchers["series"].width
    if parts[0][0].target.shape[1] != width:
        new = reader.matchers["series"].names[parts[0][0].target.shape[1] :]
        raise ValueError(f"`val_series` has the columns {listed(new)}, which `series` lacks.")
    require_unlearned_values(reader, parts[0])
    if blueprint and (new := list(reader.matchers["series"].new)):
        logger.warning(
            f"The columns {listed(new)} are new to the model, which now learns them too."
        )

    blueprint = (blueprint or _blueprint(model, parts[0], clock)) | {"n_variates": width}
    shape, facts = _shape(blueprint), facts_after(reader, sources[0], blueprint, clock)
    if shape.lookback != model.input_chunk_length:
        # Encoders need the look-back, though only when they forecast.
        model.pl_module_params["input_chunk_length"] = shape.lookback
        _encoded(model, sources[:1])
    sets = []
    for source, tables in zip(encoded, parts, strict=True):
        _check_inputs(blueprint, tables[0], source.prefix)
        if facts["clock"] is None:
            for table in tables:
                table.position = np.full(len(table.target), np.nan)
        context = model.min_input_chunk_length if source.prefix else 0
        sampling = Sampling(shape, not blueprint["additions"], stride, max_samples, context)
        sets.append(TrainingSet(cut_windows(source, tables, sampling), facts))
    return encoded[0], sets


def _adapted(model: Any, dataset: TorchTrainingDataset, facts: Facts, prefix: str) -> TrainingSet:
    """Any of Darts' datasets as one of ours. Those have no names and no time stamps."""
    private.check_training_dataset(dataset)
    if isinstance(dataset, TrainingSet):
        return dataset
    if not len(dataset):
        raise ValueError(f"`{prefix or 'train_'}dataset` has no samples. Pass longer series.")
    sample, blueprint = dataset[0], facts["blueprint"]
    lengths = {
        "input_chunk_length": model.settings["input_chunk_length"] or len(sample.past_target),
        "output_chunk_length": model.output_chunk_length,
        "output_chunk_shift": model.output_chunk_shift,
    }
    samples = SampleBatches(dataset, _shape(blueprint or lengths))
    windows = samples.held()
    blueprint = blueprint or _blueprint(model, list(windows.tables), None, **lengths)
    _check_inputs(blueprint, windows.tables[0], prefix)
    if windows.n_variates != blueprint["n_variates"]:
        raise ValueError(
            f"The dataset has {windows.n_variates} target columns, and the model "
            f"{blueprint['n_variates']}. Pass series to `fit`, which matches columns by name."
        )
    windows.position = np.full(len(windows.target), np.nan)
    return TrainingSet(windows, facts | {"blueprint": blueprint, "summary": None}, samples)


def _check_counts(model: Any, training: TrainingSet) -> None:
    is_counts = isinstance(output_for(model.likelihood), Counts)
    if is_counts and (negative := (training.windows.target < 0).any(0)).any():
        names = next(iter(training.facts["columns"]["series"]), range(len(negative)))
        raise ValueError(
            f"{type(model.likelihood).__name__} is for counts, and column "
            f"{names[int(np.argmax(negative))]!r} has negative values. Pass the counts "
            "unscaled, or use QuantileRegression."
        )


def _module_to_train(model: Any, training: TrainingSet, trainer: Trainer | None) -> Any:
    """A new module or a copy of the model's. Until the fit ends, its rows count as unseen."""
    facts: Any = training.facts | {"seen": facts_of(model)["seen"]}
    lookback = training.windows.shape.lookback
    model.pl_module_params |= {"facts": facts, "input_chunk_length": lookback}
    private.adopt_sample(model, training[0])
    if model.model is None:
        return private.new_module(model, trainer)
    module = copy.deepcopy(model.model).cpu()
    module.adopt(facts)
    module.train_sample_shape = model.train_sample.sample_shapes()
    module.hparams["train_sample_shape"] = module.train_sample_shape
    model.pl_module_params["train_sample_shape"] = module.train_sample_shape
    private.freeze(model, module)
    return module


class Run(NamedTuple):
    """One call of `fit_from_dataset`, checked and ready."""

    module: FreEformerModule
    training: TrainingSet
    validation: Windows | None
    config: TrainingConfig
    options: dict[str, Any]
    """For the DataLoader."""
    epochs: int | None
    """As the user gave them."""
    new_trainer: Any
    """From a number of epochs."""

    def lightning(self, plan: Plan) -> tuple[Trainer, PlanData]:
        if (samples := self.training.samples) is not None:
            plan = replace(plan, training=samples)  # type: ignore[arg-type]
            if self.epochs is not None:
                plan = replace(plan, steps_per_epoch=-(-len(samples) // plan.batch_size))
            elif plan.held_out is None and self.config.effort != "quick":
                plan = replace(plan, epochs=max(plan.epochs, EPOCHS_WITHOUT_VALIDATION))
        epochs = plan.epochs if self.epochs is None else self.epochs
        is_frozen = not any(weight.requires_grad for weight in self.module.parameters())
        return self.new_trainer(0 if is_frozen else epochs), PlanData(plan, self.options)


def prepare(
    model: Any,
    train_dataset: TorchTrainingDataset,
    val_dataset: TorchTrainingDataset | None,
    trainer: Trainer | None,
    verbose: bool | None,
    epochs: int,
    dataloader_kwargs: dict[str, Any] | None,
) -> Run:
    options, settings = loader_options(dataloader_kwargs), model.trainer_params
    training = _adapted(model, train_dataset, facts_of(model), "")
    validation = None
    if val_dataset is not None:
        validation = _adapted(model, val_dataset, training.facts, "val_").windows
    _check_counts(model, training)
    # Left unset, Darts would give float64 data a float64 network.
    settings["precision"] = trainers.checked_precision(settings, trainer)
    given = epochs or settings.get("max_epochs") or model.n_epochs
    if trainer is not None or (given is None and settings.get("max_steps", -1) > 0):
        given = UNTIL_THE_TRAINER_STOPS
    choices = {
        # With any count, an epoch is a whole pass and the plan does not stop early.
        "n_epochs": given and max(given, 1),
        "batch_size": options.get("batch_size", model.settings["batch_size"]),
    }
    config = TrainingConfig.pick(model.settings | choices)
    module = _module_to_train(model, training, trainer)

    def new_trainer(count: int) -> Trainer:
        return trainer or trainers.for_training(settings, count, verbose)

    return Run(module, training, validation, config, options, given, new_trainer)


def for_tuner(run: Run, is_first: bool) -> dict[str, Any]:
    """What Lightning's tuner needs: the fit up to the start of its search, on whole windows."""
    network = run.module.network
    plan = resolve_fit(network, run.training.windows, run.validation, run.config, seed=0)
    if is_first:
        Estimator(network, plan.covariate_epochs).fit(plan.training, plan.held_out, is_first=True)
    trainer, data = run._replace(epochs=UNTIL_THE_TRAINER_STOPS).lightning(plan)
    return {"trainer": trainer, "model": run.module, "datamodule": data}


def train(model: Any, run: Run, *, resumes: bool, load_best: bool) -> None:
    """``resumes`` says to take up the checkpoint that the model was loaded from."""
    module, facts, is_first = run.module, run.training.facts, model.model is None
    trainer: Any = None
    searched: Any = None
    paths: checkpoints.Paths = {"last": [], "best": []}

    # The estimates would start some weights afresh, even those that the user froze or averaged.
    frozen = (
        [] if is_first else [one for one in module.named_parameters() if not one[1].requires_grad]
    )
    kept = {name: weight.clone() for name, weight in frozen}

    def lightning_search(plan: Plan) -> Selection:
        nonlocal trainer, paths, searched
        trainer, data = run.lightning(searched := plan)
        if not any(weight.requires_grad for weight in module.parameters()):
            return Selection(module.network, plan, module.network.tuning)
        checkpoints.forget_earlier_runs(trainer)
        resume_from = model.load_ckpt_path if resumes else None
        # A user who gives a number of epochs or steps has asked for other weights than the first.
        callback = WeightSelection(plan, may_keep_start=run.epochs is None, load_best=load_best)
        selection, paths = search(trainer, module, data, callback, resume_from)
        if averages_weights(trainer):
            kept.update((name, w.detach().clone()) for name, w in module.named_parameters())
        return selection

    names = [name for kind in COVARIATES for one in facts["columns"][kind][:1] for name in one]
    summary = fitting.fit(
        module.network,
        run.training.windows,
        run.validation,
        run.config,
        is_first=is_first,
        criterion=module.criterion,
        search=lightning_search,
        make_optimiser=lambda: module.new_optimiser(searched),
        clock=Clock(**facts["clock"]) if facts["clock"] else None,
        covariate_names=names or None,
    )
    module.load_state_dict(kept, strict=False)
    facts = facts | {"summary": summary and asdict(summary)}  # type: ignore[assignment]
    if trainer.world_size > 1 and torch.distributed.is_initialized():
        # Each process has estimated and refitted on its own.
        weights, facts = trainer.strategy.broadcast((module.state_dict(), facts))
        module.load_state_dict(weights)
    if not all(weight.isfinite().all() for weight in module.parameters()):
        raise ValueError(DIVERGED)
    module.eval().adopt(facts)
    if trainer.is_global_zero:
        checkpoints.finish(paths, module)
    trainer.datamodule = None
    model.model, model.trainer, model.load_ckpt_path = module, trainer, None
    model.pl_module_params["facts"] = facts
    private.mark_fitted(model)
