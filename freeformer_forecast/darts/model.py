"""The public Darts model."""

import os
from dataclasses import fields
from difflib import get_close_matches
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from darts.models.forecasting.pl_forecasting_module import PLForecastingModule
from darts.models.forecasting.torch_forecasting_model import TorchForecastingModel
from darts.typing import TimeSeriesLike
from darts.utils.ts_utils import series2seq
from numpy.typing import ArrayLike

from freeformer_forecast.config import NetworkConfig, TrainingConfig, check_count
from freeformer_forecast.darts.fitting import Fitting
from freeformer_forecast.darts.likelihoods import output_for
from freeformer_forecast.darts.prediction import Prediction
from freeformer_forecast.darts.saving import Saving
from freeformer_forecast.darts.tables import no_facts
from freeformer_forecast.training.windows import Batch

if TYPE_CHECKING:
    from freeformer_forecast.diagnostics import AttentionReport

_MODEL_OPTIONS = signature(TorchForecastingModel.__init__).parameters.keys() - {"self"}
_MODULE_OPTIONS = signature(PLForecastingModule.__init__).parameters.keys() - {
    "self",
    "train_sample_shape",
}


class FreEformerModel(Fitting, Prediction, Saving):
    """FreEformer: a Transformer over each variate's spectrum, as a Darts model.

    It needs no scaler, validation series or epoch count, and takes NaN for missing values.
    docs/reference.md describes every parameter.

    Parameters
    ----------
    input_chunk_length
        Steps that the model looks back.
    output_chunk_length
        Steps that it forecasts at once. By default, a quarter of the look-back.
    output_chunk_shift
        Steps between the look-back's end and the forecast's start.
    d_model, n_heads, n_layers, d_ff, embed_size, dropout
        The network's size.
    basis, attention, branches, additions
        The network's form.
    n_epochs, batch_size
        By default, both follow from the data's size.
    recipe
        "auto", or "paper" for the published optimiser and schedule.
    calendar
        Learn daily, weekly and yearly cycles from the time stamps, where the data shows them.
    torch_compile
        Train through ``torch.compile``.
    use_static_covariates
        Use the series' static covariates, if they have any.
    random_state
        The seed for weights, batches and samples.
    **kwargs
        Darts' other options, such as ``likelihood``, ``loss_fn``, ``optimizer_cls``,
        ``lr_scheduler_cls``, ``add_encoders`` and ``pl_trainer_kwargs``.
    """

    def __init__(
        self,
        input_chunk_length: int,
        output_chunk_length: int | None = NetworkConfig.output_chunk_length,
        output_chunk_shift: int = 0,
        *,
        d_model: int = NetworkConfig.d_model,
        n_heads: int = NetworkConfig.n_heads,
        n_layers: int = NetworkConfig.n_layers,
        d_ff: int | None = NetworkConfig.d_ff,
        embed_size: int = NetworkConfig.embed_size,
        dropout: float = NetworkConfig.dropout,
        basis: str | ArrayLike = NetworkConfig.basis,
        attention: str = NetworkConfig.attention,
        branches: str = NetworkConfig.branches,
        additions: bool = NetworkConfig.additions,
        n_epochs: int | None = TrainingConfig.n_epochs,
        batch_size: int | None = TrainingConfig.batch_size,
        recipe: str = TrainingConfig.recipe,
        calendar: bool = TrainingConfig.calendar,
        torch_compile: bool = TrainingConfig.torch_compile,
        use_static_covariates: bool = True,
        random_state: int | None = None,
        **kwargs: Any,
    ) -> None:
        network, training = NetworkConfig.pick(locals()), TrainingConfig.pick(locals())
        _check_option_names(kwargs)
        output_for(kwargs.get("likelihood"))
        super().__init__(
            n_epochs=training.n_epochs,
            batch_size=training.batch_size,
            random_state=random_state,
            **{name: kwargs[name] for name in kwargs.keys() & _MODEL_OPTIONS},
        )
        self._considers_static_covariates = use_static_covariates
        self._calendar = training.calendar
        form = {field.name: getattr(network, field.name) for field in fields(network)}
        if not isinstance(basis, str):
            # Darts' safe loader takes a tensor in a checkpoint, and no array.
            form["basis"] = torch.tensor(np.array(basis, dtype=np.float64))
        del form["output_chunk_length"]
        self.pl_module_params = {
            "loss_fn": None,
            "optimizer_cls": None,
            **{name: kwargs[name] for name in kwargs.keys() & _MODULE_OPTIONS},
            # The network has a RevIN of its own.
            "use_reversible_instance_norm": False,
            "input_chunk_length": form.pop("input_chunk_length"),
            "output_chunk_length": network.horizon,
            "output_chunk_shift": check_count("output_chunk_shift", output_chunk_shift, least=0),
            "form": form,
            "facts": no_facts(),
            "recipe": training.recipe,
            "torch_compile": training.torch_compile,
        }

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments."""
        return dict(self.model_params)

    def set_params(self, **params: Any) -> Self:
        """Change constructor arguments. The model is then unfitted."""
        if params:
            self.__dict__ = type(self)(**self.get_params() | params).__dict__
        return self

    def __sklearn_clone__(self) -> Self:
        return self.untrained_model()

    def explain_attention(
        self,
        series: TimeSeriesLike | None = None,
        past_covariates: TimeSeriesLike | None = None,
        future_covariates: TimeSeriesLike | None = None,
    ) -> "AttentionReport":
        """The attention matrices and their ranks, for the window that ends ``series``.

        Several series give the mean of their matrices.
        """
        from freeformer_forecast.diagnostics import explain

        network = self.network
        if future_covariates is None and self.future_covariate_series is not None:
            future_covariates = [self.future_covariate_series] * len(series2seq(series) or [None])
        if future_covariates is not None:
            # Attention sees only the look-back, so the covariates need not reach further.
            future_covariates = [
                one.append_values(np.full((self.output_chunk_shift + 1, *one.shape[1:]), np.nan))
                for one in series2seq(future_covariates)
            ]
        setup = self._setup_for_predict_from_dataset(1, series, past_covariates, future_covariates)
        windows, first = setup["dataset"].windows(network.horizon), setup["dataset"].recipients[0]
        names = first.schema["columns"]
        inputs = windows[np.arange(len(windows))].to(network.head.weight.device).inputs
        return explain(network, inputs, names[first.order or slice(None)]).ordered(names)

    def to_onnx(self, path: str | os.PathLike[str] | None = None, **kwargs: Any) -> None:
        """Export for any batch size, with raw values in and out. See docs/production.md."""
        from freeformer_forecast.export import export_onnx

        network, sample = self.network, self.train_sample
        arrays = {name: getattr(sample, name) for name in Batch._fields[:4]}
        if sample.future_covariates is not None:
            parts = [sample.historic_future_covariates, sample.future_covariates]
            arrays["future_covariates"] = np.concatenate(parts)
        dtype = torch.from_numpy(sample.past_target).dtype
        example = {
            name: torch.zeros(1, *x.shape, dtype=dtype)
            for name, x in arrays.items()
            if x is not None
        }
        columns = {kind: layouts[0] for kind, layouts in self._facts["columns"].items() if layouts}
        path = Path(self._default_save_path() + ".onnx" if path is None else path)
        export_onnx(network, path, example, columns, **kwargs)


def _check_option_names(options: dict[str, Any]) -> None:
    if unknown := sorted(options.keys() - _MODEL_OPTIONS - _MODULE_OPTIONS):
        own = signature(FreEformerModel.__init__).parameters.keys() - {"self", "kwargs"}
        allowed = sorted(own | _MODEL_OPTIONS | _MODULE_OPTIONS)
        hint = "".join(
            f" Did you mean `{name}`?" for name in get_close_matches(unknown[0], allowed, 1)
        )
        raise ValueError(f"FreEformerModel has no argument {unknown}.{hint} It takes {allowed}.")
