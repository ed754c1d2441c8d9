"""Bring an estimator's state, or a Lightning checkpoint, from formats 1 to 7 to today's."""

import math
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from freeformer_forecast.clock import Clock
from freeformer_forecast.config import NetworkConfig, TrainingConfig
from freeformer_forecast.legacy import outputs
from freeformer_forecast.legacy.adapter import frozen_arguments
from freeformer_forecast.legacy.formats import LAST_FORMAT, lift
from freeformer_forecast.legacy.network import FreEformer

_KINDS = ("past_covariates", "future_covariates", "static_covariates")


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """One with no weights becomes an unfitted model of today."""
    state = dict(state)
    version, options = state.pop("format_version"), state["pl_module_params"]
    names = ("input_chunk_length", "output_chunk_length", "recipe", "torch_compile")
    state["settings"] = {
        **asdict(NetworkConfig()),
        **asdict(TrainingConfig()),
        **_form(options),
        **{name: options[name] for name in names},
        "n_epochs": state["n_epochs"],
        "batch_size": state.pop("_given_batch_size"),
        "calendar": state.pop("_calendar"),
    }
    state["time_zone"], state["pl_module_params"] = None, _module_options(options)
    if state["weights"] is not None:
        weights = {name: torch.tensor(weight) for name, weight in state["weights"].items()}
        state["weights"] = _lifted(state["pl_module_params"], weights, version)
    return state


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> None:
    """In place. A run keeps its weights, and starts its search and its optimiser afresh."""
    options = checkpoint["hyper_parameters"] = _module_options(checkpoint["hyper_parameters"])
    version = checkpoint.pop("format_version", 1)
    checkpoint["state_dict"] = _lifted(options, checkpoint["state_dict"], version)
    checkpoint.pop("loops", None)
    checkpoint.update(epoch=0, global_step=0, callbacks={}, optimizer_states=[], lr_schedulers=[])


def upgrade_forecaster(forecaster: Any) -> None:
    """Without `quantiles` this tag was off, and it would stay off after a new fit."""
    forecaster.set_tags(**{"capability:pred_int": True})


def _form(options: dict[str, Any]) -> dict[str, Any]:
    basis = options["form"]["basis"]
    return {**options["form"], "basis": basis if isinstance(basis, str) else basis.tolist()}


def _module_options(options: dict[str, Any]) -> dict[str, Any]:
    known, blueprint, clock = options["facts"], {}, None
    if shapes := options.get("train_sample_shape"):
        cycles = None
        if known["clock"] and known["frequencies"]:
            (unit, step), frequencies = known["clock"], known["frequencies"]
            cycles = {"unit": unit, "step": step, "frequencies": frequencies}
            clock = asdict(Clock(unit, step))
        lengths = ("input_chunk_length", "output_chunk_length", "output_chunk_shift")
        blueprint = {
            "format": LAST_FORMAT,
            "n_variates": shapes["past_target"][-1],
            **{name: options[name] for name in lengths},
            **_form(options),
            **{f"n_{kind}": shapes[kind][-1] if shapes[kind] else 0 for kind in _KINDS},
            "cycles": cycles,
            "learn_gaps": known["has_gaps"] and options["form"]["additions"],
            "pretrained": False,
            "point": "median",
            "bounds": None,
        }
    facts = {
        "blueprint": blueprint,
        "columns": known["columns"],
        "clock": clock,
        # The file does not say which rows it was trained on, so any may have been.
        "seen": {"time": math.inf, "step": math.inf},
        "summary": None,
    }
    kept = {name: value for name, value in options.items() if name not in ("form", "recipe")}
    return kept | {"facts": facts}


def _lifted(options: dict[str, Any], weights: dict[str, Tensor], version: int) -> dict[str, Tensor]:
    likelihood, readout = options.get("likelihood"), outputs.Output()
    if hasattr(likelihood, "quantiles"):
        readout = outputs.Quantiles(options["likelihood"].quantiles)
    elif likelihood is not None:
        readout = getattr(outputs, type(likelihood).__name__.removesuffix("Likelihood"))()
    with torch.random.fork_rng(devices=[]):
        network = FreEformer(**frozen_arguments(options["facts"]["blueprint"]), output=readout)
    prefix = "network."
    own = {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}
    # The others are those of the user's loss.
    others = {name: weight for name, weight in weights.items() if not name.startswith(prefix)}
    return others | {prefix + name: w for name, w in lift(network, own, version).items()}
