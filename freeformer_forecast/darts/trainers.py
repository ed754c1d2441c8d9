"""Lightning Trainers with this model's defaults."""

from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar

from freeformer_forecast.darts import private
from freeformer_forecast.darts.console import TrainingBar


def checked_precision(settings: dict[str, Any], trainer: Trainer | None = None) -> Any:
    """The network is float32, and scales float64 data in float64, so "64-true" adds nothing."""
    precision = trainer.precision if trainer else settings.get("precision") or "32-true"
    if precision in ("16-true", "bf16-true"):
        raise ValueError(
            f"`precision` {precision!r} would round the data itself to 16 bits. "
            "Use 'bf16-mixed' or '16-mixed'."
        )
    if trainer and precision == "64-true":
        raise ValueError(
            "The network runs in float32, and keeps the precision of float64 data by itself. "
            "Leave `precision` out of the Trainer."
        )
    return "32-true" if str(precision).startswith("64") else precision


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
    return defaults | settings | {"precision": checked_precision(settings)}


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
