"""Lightning Trainers with this model's defaults."""

from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar

from freeformer_forecast.darts import private
from freeformer_forecast.darts.console import TrainingBar


def with_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        # Lightning would also pick Apple's GPU, which lacks the float64 that scaling needs.
        "accelerator": "auto" if torch.cuda.is_available() else "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "callbacks": [],
    }
    if not settings.keys() & {"strategy", "num_nodes"}:
        defaults["devices"] = 1
    return defaults | settings


def for_training(settings: dict[str, Any], epochs: int, verbose: bool | None) -> Trainer:
    arguments = with_defaults(settings)
    if not any(isinstance(callback, ProgressBar) for callback in arguments["callbacks"]):
        by_default = arguments.get("enable_progress_bar", not arguments.get("barebones"))
        if by_default if verbose is None else verbose:
            arguments["callbacks"] = [*arguments["callbacks"], TrainingBar()]
        arguments["enable_progress_bar"] = False
    return private.new_trainer(arguments, epochs)


def for_prediction(settings: dict[str, Any], verbose: bool | None) -> Trainer:
    arguments = with_defaults(settings) | {"strategy": "auto", "num_nodes": 1}
    devices = arguments.get("devices")
    arguments["devices"] = devices[:1] if isinstance(devices, list) else 1
    arguments.setdefault("enable_progress_bar", bool(verbose or arguments["callbacks"]))
    return private.new_trainer(arguments)


def named_gpu(settings: dict[str, Any]) -> torch.device | None:
    """The GPU that the settings name if this machine has it, or else torch's own."""
    arguments = with_defaults(settings)
    if arguments["accelerator"] == "cpu" or not torch.cuda.is_available():
        return None
    present = [[index] for index in range(torch.cuda.device_count())]
    devices: Any = arguments.get("devices")
    return torch.device("cuda", devices[0]) if devices in present else torch.device("cuda")
