"""The public sktime forecaster. It translates for a Darts model, which does all the training."""

import copy
from collections.abc import Hashable, Sequence
from inspect import signature
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from darts.utils.likelihood_models import QuantileRegression
from numpy.typing import ArrayLike
from sktime.forecasting.base import ForecastingHorizon

from freeformer_forecast.config import NetworkConfig, TrainingConfig
from freeformer_forecast.darts import FreEformerModel
from freeformer_forecast.sktime.base import CarefulForecaster
from freeformer_forecast.sktime.features import Features
from freeformer_forecast.sktime.panel import Panel
from freeformer_forecast.sktime.quantiles import at_levels, trained_levels
from freeformer_forecast.training.windows import Array

if TYPE_CHECKING:
    from freeformer_forecast.diagnostics import AttentionReport

_FRAMES = ["pd.DataFrame", "pd-multiindex", "pd_multiindex_hier"]
_NOT_FOR_DARTS = ("quantiles", "past_columns", "verbose")


class FreEformerForecaster(CarefulForecaster):
    """FreEformer: a Transformer over each variate's spectrum, as an sktime forecaster.

    A panel or a hierarchy trains one global model. ``X`` holds what is known about the future.
    The parameters not listed here are ``FreEformerModel``'s, with the same defaults, and
    docs/reference.md describes them all.

    Parameters
    ----------
    input_chunk_length : int
        Steps that the model looks back.
    output_chunk_length : int, optional
        Steps that it forecasts at once. By default, the largest step of the ``fh`` given to
        ``fit``, or else a quarter of the look-back.
    quantiles : list of float, optional
        Levels to learn, for ``predict_interval`` and ``predict_quantiles``.
    past_columns : list, optional
        The columns of ``X`` that are known only up to the cutoff.
    verbose : bool, default=True
        Show a progress bar while training.

    Attributes
    ----------
    model_ : FreEformerModel
        The fitted Darts model.
    output_chunk_length_ : int
        The horizon that it was trained for.

    Examples
    --------
    >>> from sktime.datasets import load_airline
    >>> from freeformer_forecast import FreEformerForecaster
    >>> forecaster = FreEformerForecaster(input_chunk_length=24, verbose=False)
    >>> forecaster.fit(load_airline(), fh=range(1, 13)).predict().shape
    (12,)
    """

    _tags = {  # noqa: RUF012
        "authors": "freeformer_forecast contributors",
        "maintainers": "freeformer_forecast contributors",
        "category": ["deep_learning"],
        "y_inner_mtype": [*_FRAMES, "pd.Series"],
        "X_inner_mtype": _FRAMES,
        "X-y-must-have-same-index": False,
        "requires-fh-in-fit": False,
        "capability:multivariate": True,
        "capability:exogenous": True,
        "capability:categorical_in_X": True,
        "capability:missing_values": True,
        "capability:insample": False,
        "capability:pred_int": True,
        "capability:pred_int:insample": False,
        "capability:update": True,
        "capability:pretrain": True,
        "capability:random_state": True,
        "property:randomness": "derandomized",
    }

    def __init__(
        self,
        input_chunk_length: int,
        output_chunk_length: int | None = NetworkConfig.output_chunk_length,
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
        quantiles: Sequence[float] | None = None,
        past_columns: Sequence[Hashable] | None = None,
        loss_fn: Any = None,
        optimizer_cls: Any = None,
        optimizer_kwargs: dict[str, Any] | None = None,
        lr_scheduler_cls: Any = None,
        lr_scheduler_kwargs: dict[str, Any] | None = None,
        pl_trainer_kwargs: dict[str, Any] | None = None,
        random_state: int | None = None,
        verbose: bool = True,
    ) -> None:
        arguments = locals()
        for name in _PARAMETERS:
            setattr(self, name, arguments[name])
        super().__init__()

    def __dynamic_tags__(self) -> None:
        self.set_tags(**{"capability:pred_int": self.quantiles is not None})

    def _new_model(self, panel: Panel, fh: ForecastingHorizon | None) -> FreEformerModel:
        options = {name: getattr(self, name) for name in _PARAMETERS if name not in _NOT_FOR_DARTS}
        if self.output_chunk_length is None and fh is not None:
            options["output_chunk_length"] = max(int(steps[-1]) for steps in panel.steps(fh))
        if self.quantiles is not None:
            options["likelihood"] = QuantileRegression(trained_levels(self.quantiles))
        return FreEformerModel(**options)

    def _train(self, model: FreEformerModel, panel: Panel) -> None:
        """A model that has weights keeps them if there is not yet a whole window to learn from."""
        longest = max(len(history.targets.times) for history in panel.histories.values())
        if (
            not model.model_created
            or longest >= model.input_chunk_length + model.output_chunk_length
        ):
            model.fit(*panel.for_darts(), verbose=None if self.verbose else False)

    def _trained_on(self, y: Any, X: Any, fh: Any) -> tuple[FreEformerModel, Panel]:
        if hasattr(self, "pretrained_model_"):
            panel = Panel.start(pd.DataFrame(y), X, self.pretrained_features_)
            model = copy.deepcopy(self.pretrained_model_)
        else:
            panel = Panel.start(pd.DataFrame(y), X, Features.learn(X, self.past_columns))
            model = self._new_model(panel, fh)
        self._train(model, panel)
        return model, panel

    def _pretrain(self, y: Any, X: Any = None, fh: Any = None) -> None:
        model, panel = self._trained_on(y, X, fh)
        self.pretrained_model_: FreEformerModel = model
        self.pretrained_features_: Features = panel.features

    def _fit(self, y: Any, X: Any, fh: Any) -> None:
        self.model_, panel = self._trained_on(y, X, fh)
        self.output_chunk_length_ = self.model_.output_chunk_length
        self._remember(panel.tail(self._kept_rows, self.input_chunk_length), y)

    def _update(self, y: Any, X: Any = None, update_params: bool = True) -> None:
        panel = self._panel.merge(pd.DataFrame(y), X)
        recent = panel.tail(self._kept_rows, self.input_chunk_length)
        if update_params:
            self._train(self.model_, panel)
        self._remember(recent, y)

    def _remember(self, panel: Panel, y: pd.Series | pd.DataFrame) -> None:
        self._panel, self._like = panel, y.iloc[:0].copy()
        self._cutoff = panel.timeline.cutoff(panel.timeline.to_plain(self._cutoff, "`y`")[0])

    def _forecast(self, fh: ForecastingHorizon, X: Any) -> tuple[pd.Index, Array]:
        """The index, and values (rows, columns in the latest order, 1 or quantiles)."""
        panel = self._panel
        steps = panel.steps(fh)
        inputs = panel.for_darts(self.input_chunk_length, steps, X)
        forecasts = self.model_.forecast_values(max(int(ahead[-1]) for ahead in steps), *inputs)
        values = np.concatenate(
            [one[ahead - 1] for one, ahead in zip(forecasts, steps, strict=True)]
        )
        if self._like.ndim == 2 and not self._like.columns.equals(panel.columns):
            order = panel.columns.get_indexer(self._like.columns)
            values = values[:, order] if (order >= 0).all() else values
        return panel.index_at(steps), values

    def _predict(self, fh: ForecastingHorizon, X: Any) -> pd.Series | pd.DataFrame:
        index, values = self._forecast(fh, X)
        medians, like = values[..., values.shape[-1] // 2], self._like
        if like.ndim == 1:
            dtype = np.float32 if like.dtype == np.float32 else np.float64
            return pd.Series(medians[:, 0], index, dtype, like.name)
        forecast = pd.DataFrame(medians, index, like.columns, copy=False)
        is_single = np.array([dtype == np.float32 for dtype in like.dtypes])
        if medians.dtype == np.float32 or not is_single.any():
            return forecast
        return forecast.astype(dict.fromkeys(like.columns[is_single], np.float32))

    def _predict_quantiles(
        self, fh: ForecastingHorizon, X: Any, alpha: list[float]
    ) -> pd.DataFrame:
        index, values = self._forecast(fh, X)
        values = at_levels(values, self.model_.likelihood.quantiles, alpha)
        columns = self._get_columns(method="predict_quantiles", alpha=alpha)
        return pd.DataFrame(values.reshape(len(index), -1), index, columns)

    def explain_attention(self, y: Any = None, X: Any = None) -> "AttentionReport":
        """The attention matrices and their ranks, for the windows in ``y`` or the recent ones."""
        self.check_is_fitted()
        panel = self._panel
        if y is not None:
            checker = copy.copy(self)
            checker._converter_store_y = {}
            X, y, *_ = checker._check_X_y(X=X, y=y)
            panel = Panel.start(pd.DataFrame(y), X, panel.features, panel.timeline)
        return self.model_.explain_attention(*panel.for_darts())

    @classmethod
    def get_test_params(cls, parameter_set: str = "default") -> list[dict[str, Any]]:
        """Small settings for sktime's estimator checks."""
        small = {"d_model": 4, "n_epochs": 1, "batch_size": 64, "random_state": 0, "verbose": False}
        return [
            small | {"input_chunk_length": 3},
            small | {"input_chunk_length": 2, "output_chunk_length": 2, "quantiles": [0.1, 0.9]},
        ]


_PARAMETERS = list(signature(FreEformerForecaster.__init__).parameters)[1:]
