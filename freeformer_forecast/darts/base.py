"""What the model's training, forecasting and saving share."""

from typing import Any

import torch
from darts.models.forecasting.torch_forecasting_model import MixedCovariatesTorchModel
from darts.utils.data.torch_datasets.utils import TorchTrainingSample
from pytorch_lightning import Trainer

from freeformer_forecast.darts.module import FreEformerModule
from freeformer_forecast.darts.tables import Facts
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.training.windows import Shape

# Darts' SHAP explainer needs a number where the batch size is automatic.
NOMINAL_BATCH_SIZE = 256


class ModelBase(MixedCovariatesTorchModel):
    model: Any
    pl_module_params: dict[str, Any]
    trainer_params: dict[str, Any]

    @property
    def network(self) -> FreEformer:
        """The fitted torch network."""
        if self.model is None:
            raise ValueError("The model has not been fitted. Call `fit` first.")
        return self.model.network

    @property
    def is_first_process(self) -> bool:
        """False only in the other processes of a distributed fit."""
        return self.trainer is None or self.trainer.is_global_zero

    @property
    def supports_static_covariates(self) -> bool:
        return True

    @property
    def batch_size(self) -> int:
        return self._given_batch_size or NOMINAL_BATCH_SIZE

    @batch_size.setter
    def batch_size(self, size: int | None) -> None:
        self._given_batch_size = size

    @property
    def _facts(self) -> Facts:
        return self.pl_module_params["facts"] if self.model is None else self.model.facts

    @property
    def _shape(self) -> Shape:
        return Shape(self.input_chunk_length, self.output_chunk_shift, self.output_chunk_length)

    def _create_model(self, train_sample: TorchTrainingSample) -> FreEformerModule:
        return FreEformerModule(**self.pl_module_params)

    def _init_model(self, trainer: Trainer | None = None) -> FreEformerModule:
        # Darts would give float64 data a float64 network.
        self.trainer_params.setdefault("precision", "32-true")
        return super()._init_model(trainer)

    def _verify_dtypes(self, ds_output: Any) -> None:
        """Any mix of precisions works, so Darts' warning does not apply."""

    def _trainer_arguments(self) -> dict[str, Any]:
        defaults: dict[str, Any] = {
            # Lightning would also pick Apple's GPU, which lacks the float64 that scaling needs.
            "accelerator": "auto" if torch.cuda.is_available() else "cpu",
            "logger": False,
            "enable_checkpointing": False,
            "enable_model_summary": False,
            "callbacks": [],
        }
        if not self.trainer_params.keys() & {"strategy", "num_nodes"}:
            defaults["devices"] = 1
        return defaults | self.trainer_params
