"""Saving, loading and pickling, with the weights.

NAME holds the whole model. NAME.ckpt repeats the weights as the Lightning checkpoint that Darts'
own loaders look for, and names the checksum of the NAME that it was saved with.
"""

import copy
import copyreg
import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning
import torch
from darts.models.forecasting.torch_forecasting_model import TorchForecastingModel
from darts.utils.data.torch_datasets.utils import TorchTrainingSample
from darts.utils.likelihood_models.base import LikelihoodType
from darts.utils.serialization.torch import load_wrapper_safely
from torch import Tensor

from freeformer_forecast import legacy
from freeformer_forecast.darts import formats, private
from freeformer_forecast.files import require_intact, sealed, staged
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.outputs import Output
from freeformer_forecast.training.loss import seeks_the_mean
from freeformer_forecast.version import FORMAT_VERSION, __version__, check_format

# Python 3.11.2 pickles an enum through `getattr`, which Darts' safe loader refuses.
copyreg.pickle(LikelihoodType, lambda member: (LikelihoodType, (member.value,)))

# A model that takes weights has to agree with them on these, unless it leaves one to `fit`.
_FORM = ("d_model", "n_heads", "n_layers", "embed_size", "attention", "branches", "additions")
# On these it keeps its own choice.
_CHOICES = ("dropout", "point", "bounds")


def _is_old(saved: Any) -> bool:
    # The first format had no number.
    check_format(version := saved.get("format_version", 1))
    return bool(version <= legacy.LAST_FORMAT)


def network_of(blueprint: dict[str, Any], output: Output) -> Any:
    if "format" in blueprint:
        return legacy.OldNetwork(blueprint, output)
    return FreEformer.from_blueprint(blueprint, output)


def _module_with(model: Any, weights: dict[str, Tensor], strict: bool = True) -> Any:
    """Built without the package's starting weights, which a later release may change."""
    options, facts = model.pl_module_params, model.pl_module_params["facts"]
    blueprint = facts["blueprint"]
    blank = facts | {"blueprint": blueprint | {"pretrained": False}}
    model.pl_module_params = options | {"facts": blank}
    with torch.random.fork_rng(devices=[]):
        module = private.blank_module(model).eval()
    model.pl_module_params = options
    module.adopt(facts)
    module.network.config = replace(module.network.config, pretrained=blueprint["pretrained"])
    try:
        module.to_dtype(weights["network.head.weight"].dtype)
        module.load_state_dict(weights, strict)
    except (KeyError, RuntimeError) as error:
        raise ValueError(
            f"The saved weights do not fit the model. Restore the file, or fit again. {error}"
        ) from error
    private.freeze(model, module)
    return module


# Pickling


def state_of(model: Any) -> formats.Content:
    state = TorchForecastingModel.__getstate__(model) | {"weights": None}
    if not model.add_encoders:
        # Even empty ones hold objects of pandas.
        state["encoders"] = None
    if model.model is not None:
        state["pl_module_params"] = model.pl_module_params | {"facts": model.model.facts}
        state["weights"] = dict(model.model.state_dict())
    return formats.pack(state)


def restore(model: Any, content: Any) -> None:
    state = legacy.upgrade_state(content) if _is_old(content) else formats.unpack(content)
    weights = state.pop("weights")
    TorchForecastingModel.__setstate__(model, state)
    model.encoders = model.encoders or model.initialize_encoders(default=True)
    if weights is not None:
        model.model = _module_with(model, weights)


# Checkpoints


def label_checkpoint(checkpoint: dict[str, Any]) -> None:
    checkpoint.update(format_version=FORMAT_VERSION, freeformer_version=__version__)


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> None:
    if _is_old(checkpoint):
        legacy.upgrade_checkpoint(checkpoint)
        label_checkpoint(checkpoint)


def _checkpoint(module: Any) -> dict[str, Any]:
    """Lightning would need a Trainer to make it."""
    checkpoint = {
        "pytorch-lightning_version": pytorch_lightning.__version__,
        "hyper_parameters": dict(module.hparams),
        "state_dict": {name: weight.cpu() for name, weight in module.state_dict().items()},
    }
    module.on_save_checkpoint(checkpoint)
    return checkpoint


def checkpoint_of(path: Path) -> Path:
    return path.with_name(path.name + ".ckpt")


def _seal_of(path: Path) -> str | None:
    if not path.exists():
        raise ValueError(
            f"{path} is missing. A fitted model is saved as two files, NAME and NAME.ckpt: keep "
            "them together."
        )
    return require_intact(path)


def _open(path: Path, trusted: bool, **options: Any) -> Any:
    """On the CPU. Darts' loader for checkpoints would refuse a numpy number among the options."""
    return load_wrapper_safely(path, trusted=trusted, **options | {"map_location": "cpu"})


def _read_checkpoint(path: Path, trusted: bool, **options: Any) -> dict[str, Any]:
    """If ``save`` wrote a model beside it, the two have to be from the same save."""
    _seal_of(path)
    checkpoint: dict[str, Any] = _open(path, trusted, **options)
    wrapper = path.with_suffix("")
    if wrapper.is_file() and checkpoint.get("saved_with") != _seal_of(wrapper):
        raise ValueError(f"{wrapper} and {path} are from different saves. Copy or save both again.")
    upgrade_checkpoint(checkpoint)
    return checkpoint


def module_from_checkpoint(model: Any, path: Path, trusted: bool, **options: Any) -> Any:
    """For Darts' own loaders, which have opened the model's file already."""
    checkpoint = _read_checkpoint(path, trusted, **options)
    _adopt_shapes(model, checkpoint["hyper_parameters"], model.train_sample)
    return _module_with(model, checkpoint["state_dict"])


def _adopt_shapes(model: Any, saved: dict[str, Any], sample: Any) -> None:
    """Take what a checkpoint's fit fixed. ``sample`` tells the training data's precision."""
    names = ("facts", "input_chunk_length", "train_sample_shape")
    model.pl_module_params = model.pl_module_params | {name: saved[name] for name in names}
    dtype = np.float32 if sample is None else sample.past_target.dtype
    shapes = saved["train_sample_shape"].items()
    arrays = {name: np.zeros(shape, dtype) for name, shape in shapes if shape}
    private.adopt_sample(model, TorchTrainingSample(**arrays))


# Files


def write(content: Any, path: Path, **options: Any) -> None:
    # Through memory, since torch reports a full disk as an obscure error of its own.
    buffer = io.BytesIO()
    torch.save(content, buffer, **options)
    path.write_bytes(sealed(buffer.getvalue()))


def save(model: Any, path: Path, clean: bool) -> None:
    saved = private.to_save(model, clean)
    with staged(path) as stand_in:
        # Earlier protocols store bytes as text, at half again their size.
        write(saved, stand_in, pickle_protocol=4)
        if model.model is not None:
            checkpoint = _checkpoint(model.model) | {"saved_with": require_intact(stand_in)}
            write(checkpoint, checkpoint_of(stand_in))
    if model.model is None:
        checkpoint_of(path).unlink(missing_ok=True)


def _open_model(path: Path, trusted: bool, **options: Any) -> Any:
    if path.exists() or checkpoint_of(path).exists():
        _seal_of(path)
    return _open(path, trusted, **options)


def load(
    kind: type, path: Path, trainer_options: dict[str, Any] | None, trusted: bool, **options: Any
) -> Any:
    model = _open_model(path, trusted, **options)
    if not isinstance(model, kind):
        raise TypeError(f"{path} holds a {type(model).__name__}. Use that class's `load`.")
    opened: Any = model
    if opened.model is not None:
        _read_checkpoint(checkpoint_of(path), trusted)
    if trainer_options is not None:
        opened.trainer_params = dict(trainer_options)
        opened.model_params["pl_trainer_kwargs"] = copy.deepcopy(trainer_options)
    return opened


def load_weights(
    model: Any,
    path: Path,
    wrapper: Path,
    *,
    strict: bool = True,
    load_encoders: bool = True,
    skip_checks: bool = False,
    trusted: bool = False,
    **options: Any,
) -> None:
    """From the checkpoint at ``path``, with the encoders of the model at ``wrapper``."""
    if skip_checks and load_encoders:
        raise ValueError("`skip_checks=True` needs `load_encoders=False`.")
    checkpoint = _read_checkpoint(path, trusted, **options)
    saved = checkpoint["hyper_parameters"]
    facts = saved["facts"]
    _require_same_form(model, facts["blueprint"], saved.get("likelihood"), skip_checks)
    blueprint = facts["blueprint"] | {name: model.settings[name] for name in _CHOICES}
    if seeks_the_mean(model.pl_module_params["loss_fn"]) and model.settings["point"] == "median":
        blueprint["point"] = facts["blueprint"]["point"]
    blueprint["output_chunk_shift"] = model.output_chunk_shift
    saved["facts"] = facts | {"blueprint": blueprint}

    before = dict(vars(model))
    try:
        sample = None
        if not skip_checks:
            source = _open_model(wrapper, trusted, **options)
            private.adopt_encoders(model, source, load_encoders)
            model.time_zone, sample = model.time_zone or source.time_zone, source.train_sample
        _adopt_shapes(model, saved, sample)
        model.model, model.load_ckpt_path = (
            _module_with(model, checkpoint["state_dict"], strict),
            None,
        )
        private.mark_fitted(model)
        model.trainer_params = {"precision": "32-true"} | model.trainer_params
        if model.save_checkpoints:
            # The file that this run's checkpoints will be loaded into.
            model.save(private.run_files(model.work_dir, model.model_name)[0])
    except BaseException:
        model.__dict__ = before
        raise


def _require_same_form(
    model: Any, blueprint: dict[str, Any], likelihood: Any, skip_checks: bool
) -> None:
    own = {name: model.settings[name] for name in (*_FORM, "d_ff", "input_chunk_length")}
    own["output_chunk_length"] = model.output_chunk_length
    differences = [
        f"{name}={value!r} and not {blueprint[name]!r}"
        for name, value in own.items()
        if value not in (None, blueprint[name])
    ]
    if not skip_checks and model.likelihood != likelihood:
        differences.append(f"likelihood={model.likelihood} and not {likelihood}")
    if differences:
        raise ValueError(
            f"This model has {'; '.join(differences)}. Give it the arguments of the saved model."
        )
