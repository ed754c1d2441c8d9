"""Give a run's checkpoints what the fit works out after Lightning has written them."""

from pathlib import Path
from typing import Any

import torch
from darts.logging import get_logger
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint

from freeformer_forecast.darts.saving import write
from freeformer_forecast.files import staged
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.training.calibration import calibrate
from freeformer_forecast.training.held_out import forecast_held_out
from freeformer_forecast.training.plan import Plan

logger = get_logger(__name__)

Paths = dict[str, list[str]]
"""Of the "last" and the "best" checkpoints."""

_CALIBRATION = ("network.calibration.", "network.columns.loadings", "network.columns.dispersion")


def _savers(trainer: Any) -> list[ModelCheckpoint]:
    savers = [one for one in trainer.checkpoint_callbacks if isinstance(one, ModelCheckpoint)]
    return [] if trainer.fast_dev_run else savers


def forget_earlier_runs(trainer: Trainer) -> None:
    """Darts keeps its callbacks from fit to fit, and one fit's losses say nothing of the next's."""
    for saver in _savers(trainer):
        saver.best_k_models, saver.best_model_path, saver.last_model_path = {}, "", ""
        saver.best_model_score, saver._last_global_step_saved = None, 0


def paths_of_run(trainer: Trainer) -> Paths:
    """A run that took no step has saved nothing, so it saves now."""
    paths: Paths = {"last": [], "best": []}
    for saver in _savers(trainer):
        if saver.save_top_k and not saver.best_model_path:
            saver.best_model_path = saver.format_checkpoint_name(dict(trainer.callback_metrics))
            trainer.save_checkpoint(saver.best_model_path)
        paths["best" if saver.monitor else "last"].append(saver.best_model_path)
        paths["last"].append(saver.last_model_path)
    return {kind: [path for path in found if path] for kind, found in paths.items()}


def load_best(trainer: Trainer, module: Any) -> None:
    """Take the weights of the monitored checkpoint, for the rest of the fit to start from."""
    saver = next((one for one in _savers(trainer) if one.monitor and one.best_model_path), None)
    if saver is None:
        logger.warning(
            "`load_best` is ignored: no checkpoint was monitored. Set `save_checkpoints=True`."
        )
        return
    state = torch.load(saver.best_model_path, "cpu", weights_only=False)["state_dict"]
    module.load_state_dict({name: state[name] for name, _ in module.named_parameters()}, False)


def calibrate_provisionally(network: FreEformer, plan: Plan) -> None:
    """As the fit will after its search, in case this run never gets there."""
    if plan.held_out is not None and len(unseen := plan.held_out.subset(plan.held_out.unseen())):
        forecasts = forecast_held_out(network, unseen)
        calibrate(network, forecasts, unseen, unseen.target, unseen)


def finish(paths: Paths, module: Any) -> None:
    """The last ones become the fitted model. The best keep their weights, with its calibration."""
    state = module.state_dict()
    calibration = {name: value for name, value in state.items() if name.startswith(_CALIBRATION)}
    for kind, update in (("best", calibration), ("last", state)):
        for path in filter(Path.exists, map(Path, paths[kind])):
            # This run wrote the file, so it is trusted.
            checkpoint = torch.load(path, "cpu", weights_only=False)
            checkpoint["state_dict"].update(update)
            checkpoint["hyper_parameters"]["facts"] = module.facts
            checkpoint.get("callbacks", {}).pop("WeightSelection", None)
            with staged(path) as stand_in:
                write(checkpoint, stand_in)
