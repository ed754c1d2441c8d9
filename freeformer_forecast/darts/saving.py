"""Saving, loading and pickling, with the weights."""

import copy
import copyreg
import io
import os
import zipfile
from pathlib import Path
from typing import Any

import pytorch_lightning
import torch
from darts.models.forecasting import torch_forecasting_model as darts_torch
from darts.utils.likelihood_models.base import LikelihoodType
from darts.utils.serialization import add_safe_globals
from darts.utils.serialization.torch import load_ckpt_safely, load_wrapper_safely

from freeformer_forecast.darts.base import ModelBase
from freeformer_forecast.darts.formats import FORMAT_VERSION, check_format
from freeformer_forecast.files import staged

# Python 3.11.2 pickles an enum through `getattr`, which Darts' safe loader refuses.
copyreg.pickle(LikelihoodType, lambda member: (LikelihoodType, (member.value,)))


def _checkpoint_of(path: Path) -> Path:
    return path.with_name(path.name + ".ckpt")


def _require_whole(path: Path) -> None:
    if not path.exists():
        raise ValueError(
            f"{path} is missing. A fitted model is saved as two files, NAME and NAME.ckpt: keep "
            "them together."
        )
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is truncated, or is no saved model. Copy or save it again.")


def _write(content: Any, path: Path) -> None:
    # Through memory, since torch reports a full disk as an obscure error of its own.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    path.write_bytes(buffer.getbuffer())


class Saving(ModelBase):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        add_safe_globals([cls])

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"format_version": FORMAT_VERSION, "weights": None}
        state.pop("_in_fit", None)
        state.pop("_plan", None)
        if self.model is not None:
            state["pl_module_params"] = self.pl_module_params | {"facts": self._facts}
            weights = self.model.state_dict().items()
            state["weights"] = {name: weight.cpu().numpy() for name, weight in weights}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        check_format(state.pop("format_version"))
        weights = state.pop("weights")
        super().__setstate__(state)
        if weights is not None:
            with torch.random.fork_rng(devices=[]):
                self.model = self._create_model(self.train_sample).eval()
            tensors = {name: torch.tensor(weight) for name, weight in weights.items()}
            self.model.to_dtype(tensors["network.head.weight"].dtype)
            self.model.load_state_dict(tensors)
            self._setup_finetuning(self.model)

    def save(self, path: str | os.PathLike[str] | None = None, clean: bool = False) -> None:
        """Write the model to ``path`` and its Lightning checkpoint to ``path`` + ".ckpt".

        Earlier files stay intact if this fails. After training on several processes, only the
        first writes. ``clean`` leaves out the training series and the trainer's settings.
        """
        if not self.is_first_process:
            return
        path = Path(self._default_save_path() + ".pt" if path is None else path)
        saved = self._clean() if clean else copy.copy(self)
        # A logger belongs to one run, and Darts' safe loader refuses it.
        saved.trainer_params = saved.trainer_params | {"logger": False}
        if "logger" in (arguments := saved.model_params.get("pl_trainer_kwargs") or {}):
            without_logger = {"pl_trainer_kwargs": arguments | {"logger": False}}
            saved._model_params = saved.model_params | without_logger
        with staged(path) as stand_in:
            _write(saved, stand_in)
            if self.model is not None:
                _write(self._checkpoint(), _checkpoint_of(stand_in))
        if self.model is None:
            _checkpoint_of(path).unlink(missing_ok=True)

    def _checkpoint(self) -> dict[str, Any]:
        """What Darts' own loaders read. Lightning would need a Trainer to make it."""
        checkpoint = {
            "pytorch-lightning_version": pytorch_lightning.__version__,
            "hyper_parameters": dict(self.model.hparams),
            "state_dict": {name: w.cpu() for name, w in self.model.state_dict().items()},
        }
        self.model.on_save_checkpoint(checkpoint)
        return checkpoint

    @staticmethod
    def load(
        path: str | os.PathLike[str],
        pl_trainer_kwargs: dict[str, Any] | None = None,
        trusted: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Open a saved model on the CPU, through Darts' restricted loader unless ``trusted``."""
        path = Path(path)
        if path.exists() or _checkpoint_of(path).exists():
            _require_whole(path)
        model = load_wrapper_safely(path, trusted=trusted, **kwargs | {"map_location": "cpu"})
        if not isinstance(model, Saving):
            raise TypeError(f"{path} holds a {type(model).__name__}. Use that class's `load`.")
        if model.model is not None:
            _require_whole(_checkpoint_of(path))
        if pl_trainer_kwargs is not None:
            model.trainer_params = dict(pl_trainer_kwargs)
            model.model_params["pl_trainer_kwargs"] = copy.deepcopy(pl_trainer_kwargs)
        return model

    def _load_from_checkpoint(self, file_path: str, trusted: bool = False, **kwargs: Any) -> Any:
        # Lightning would put the weights back on the GPU that trained them.
        options = {"map_location": "cpu"} | kwargs
        return super()._load_from_checkpoint(file_path, trusted, **options)

    def load_weights(self, path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """As in Darts: take the weights of a model that ``save`` wrote."""
        _require_whole(_checkpoint_of(Path(path)))
        super().load_weights(os.fspath(path), *args, **kwargs)

    def load_weights_from_checkpoint(
        self,
        model_name: str | None = None,
        work_dir: str | None = None,
        file_name: str | None = None,
        best: bool = True,
        **kwargs: Any,
    ) -> None:
        """As in Darts. The columns and cycles that the weights belong to come with them."""
        run = work_dir or darts_torch.DEFAULT_DARTS_FOLDER, model_name or self.model_name
        path = Path(file_name or darts_torch._get_checkpoint_fname(*run, best=best))
        if str(path).startswith(("last-", "best-")):
            path = darts_torch._get_checkpoint_folder(*run) / path
        trusted = kwargs.get("trusted", False)
        checkpoint = load_ckpt_safely(torch.load, path, trusted=trusted, map_location="cpu")
        before = dict(self.__dict__)
        facts = checkpoint["hyper_parameters"]["facts"]
        self.pl_module_params = self.pl_module_params | {"facts": facts}
        try:
            with torch.random.fork_rng(devices=[]):
                super().load_weights_from_checkpoint(
                    model_name, work_dir, file_name, best, **kwargs
                )
        except BaseException:
            self.__dict__ = before
            raise

    @property
    def _ckpt_skipped_params(self) -> list[str]:
        # The weights hold the basis itself, and the others only steer training.
        training_only = ["dropout", "recipe", "calendar", "torch_compile"]
        return [*super()._ckpt_skipped_params, "basis", *training_only]
