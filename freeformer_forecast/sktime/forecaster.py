"""The public sktime forecaster. It translates for a Darts model, which does all the training."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import replace
from inspect import signature
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from darts.utils.likelihood_models import QuantileRegression
from numpy.typing import ArrayLike
from sktime.forecasting.base import ForecastingHorizon

from freeformer_forecast.config import Bounds, NetworkConfig, TrainingConfig
from freeformer_forecast.darts import FreEformerModel
from freeformer_forecast.sktime.base import FRAMES
from freeformer_forecast.sktime.features import Features
from freeformer_forecast.sktime.horizon import steps_of
from freeformer_forecast.sktime.panel import Panel
from freeformer_forecast.sktime.prediction import Prediction
from freeformer_forecast.sktime.series import for_darts
from freeformer_forecast.training.summary import Summary

if TYPE_CHECKING:
    from freeformer_forecast.diagnostics import AttentionReport

_NOT_FOR_DARTS = ("quantiles", "past_columns", "verbose")


class FreEformerForecaster(Prediction):
    """FreEformer: a Transformer over each variate's spectrum, as an sktime forecaster.

    It needs no settings. A panel or a hierarchy trains one global model. ``X`` holds what is
    known about the future, and one that is indexed by time alone serves every instance.

    Every model has intervals, joint sample paths (`predict_samples`) and in-sample forecasts,
    which are one step ahead from the earlier rows. A series' first row has none before it, and
    stands for its own forecast. The columns forecast are those of the latest ``y``, so an
    `update` may drop some or add some.

    The parameters not listed here are ``FreEformerModel``'s, with the same defaults.

    Parameters
    ----------
    input_chunk_length : int, optional
        Steps that the model looks back. By default, `fit` chooses from the data's periods.
    output_chunk_length : int, optional
        Steps that it forecasts at once. By default, the largest step of the ``fh`` given to
        ``fit``, or else a quarter of ``input_chunk_length``, or else 24.
    effort : {"quick", "standard", "thorough"}, default="standard"
        How long to train.
    pretrained : bool, default=True
        Start from the weights that ship with the package, and not from random ones.
    point : {"median", "mean"}, default="median"
        What `predict` gives. Use the mean for forecasts that are added up, such as sales.
    bounds : "auto", None or (low, high), default="auto"
        Limits on every forecast. By default, a series that was never negative stays so.
    likelihood : Darts likelihood, optional
        The distribution of quantiles and samples, such as ``NegativeBinomialLikelihood()`` for
        whole counts. By default, the model's own.
    quantiles : list of float, optional
        The levels that ``model_`` gives in Darts and ONNX. Here, any level works without it.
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
    >>> forecaster = FreEformerForecaster(verbose=False)
    >>> forecaster.fit(load_airline(), fh=range(1, 13)).predict().shape
    (12,)
    >>> forecaster.predict_interval(coverage=0.8).shape
    (12, 2)
    """

    _tags = {  # noqa: RUF012
        "authors": "freeformer_forecast contributors",
        "maintainers": "freeformer_forecast contributors",
        "category": ["deep_learning"],
        "y_inner_mtype": [*FRAMES, "pd.Series"],
        "X_inner_mtype": FRAMES,
        "X-y-must-have-same-index": False,
        "requires-fh-in-fit": False,
        "capability:multivariate": True,
        "capability:exogenous": True,
        "capability:categorical_in_X": True,
        "capability:missing_values": True,
        "capability:insample": True,
        "capability:pred_int": True,
        "capability:pred_int:insample": True,
        "capability:update": True,
        "capability:pretrain": True,
        "capability:random_state": True,
        "property:randomness": "derandomized",
    }

    def __init__(
        self,
        input_chunk_length: int | None = NetworkConfig.input_chunk_length,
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
        pretrained: bool = NetworkConfig.pretrained,
        point: str = NetworkConfig.point,
        bounds: Bounds = NetworkConfig.bounds,
        effort: str = TrainingConfig.effort,
        n_epochs: int | None = TrainingConfig.n_epochs,
        batch_size: int | None = TrainingConfig.batch_size,
        recipe: str = TrainingConfig.recipe,
        calendar: bool = TrainingConfig.calendar,
        torch_compile: bool = TrainingConfig.torch_compile,
        likelihood: Any = None,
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

    def _new_model(self, panel: Panel, fh: ForecastingHorizon | None) -> FreEformerModel:
        options = {name: getattr(self, name) for name in _PARAMETERS if name not in _NOT_FOR_DARTS}
        if self.output_chunk_length is None and fh is not None:
            furthest = max(int(steps[-1]) for steps in steps_of(panel, fh))
            options["output_chunk_length"] = furthest if furthest > 0 else None
        if self.quantiles is not None:
            if self.likelihood is not None:
                raise ValueError("Set `likelihood` or `quantiles`, not both. Neither is needed.")
            options["likelihood"] = QuantileRegression(_symmetric(self.quantiles))
        return FreEformerModel(**options, time_zone=panel.timeline.zone_name)

    def _train(self, model: FreEformerModel, panel: Panel, columns: Any = slice(None)) -> None:
        """A model that has weights keeps them if there are too few rows to learn from."""
        if model.model_created:
            horizon, lookback = model.output_chunk_length, model.input_chunk_length
            # An automatic look-back may be as long as the whole series.
            is_padded = self.input_chunk_length is None and self.additions
            needed = horizon + (min(lookback, 2 * horizon) if is_padded else lookback)
            if all(len(history.targets.times) < needed for history in panel.histories.values()):
                return
        model.fit(*for_darts(panel, columns), verbose=None if self.verbose else False)

    def _trained_on(self, y: Any, X: Any, fh: Any) -> tuple[FreEformerModel, Panel]:
        if hasattr(self, "pretrained_model_"):
            panel = Panel.start(pd.DataFrame(y), X, self.pretrained_features_)
            model = copy.deepcopy(self.pretrained_model_)
            model.time_zone = model.model_params["time_zone"] = panel.timeline.zone_name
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
        self.model_, self._panel = self._trained_on(y, X, fh)
        self.output_chunk_length_ = self.model_.output_chunk_length
        self._follow(y)

    def _update(self, y: Any, X: Any = None, update_params: bool = True) -> None:
        panel = self._panel.merge(pd.DataFrame(y), X)
        panel.require_windows(self.model_.input_chunk_length, self._panel)
        self._panel = panel
        self._follow(y)
        if update_params:
            self._train(self.model_, panel, panel.with_values(self._columns()[0]))
        if not self.get_config()["remember_data"]:
            self._panel = panel.tail(self._kept_rows)

    def _follow(self, y: pd.Series | pd.DataFrame) -> None:
        """Forecasts take the columns and types of the latest ``y``."""
        timeline, self._like = self._panel.timeline, y.iloc[:0].copy()
        # A period carries its frequency already.
        if not isinstance(self._cutoff, pd.PeriodIndex):
            self._cutoff = timeline.cutoff(timeline.to_plain(self._cutoff, "`y`")[0])

    def summary(self) -> Summary:
        """What the last training found and chose, and its error on held-out rows.

        Returns
        -------
        Summary
            It prints as a table. Covariates have the names of the columns of ``X``, and a
            categorical one counts as used if any of its categories is.
        """
        self.check_is_fitted()
        summary, sources = self.model_.summary(), self._panel.features.sources()
        used = {sources[str(name)] for name in summary.covariates_used}
        columns = self._panel.features.columns.tolist()
        return replace(
            summary,
            covariates_used=[name for name in columns if name in used],
            covariates_ignored=[name for name in columns if name not in used],
        )

    def explain_attention(self, y: Any = None, X: Any = None) -> AttentionReport:
        """The attention matrices, their ranks, and which variates lead which.

        Parameters
        ----------
        y, X : optional
            The data whose windows to look at, as for `fit`. By default, the kept rows.
        """
        self.check_is_fitted()
        panel, columns = self._panel, self._columns()[0]
        if y is not None:
            checker = copy.copy(self)
            checker._converter_store_y = {}
            X, y, *_ = checker._check_X_y(X=X, y=y)
            panel = Panel.start(pd.DataFrame(y), X, panel.features, panel.timeline)
            columns = slice(None)
        return self.model_.explain_attention(*for_darts(panel, columns))

    @classmethod
    def get_test_params(cls, parameter_set: str = "default") -> list[dict[str, Any]]:
        """Settings for sktime's estimator checks: the default, and a quick one with lengths."""
        silent = {"random_state": 0, "verbose": False}
        lengths = {"input_chunk_length": 3, "output_chunk_length": 2}
        return [silent, silent | lengths | {"effort": "quick", "quantiles": [0.1, 0.9]}]


def _symmetric(quantiles: Sequence[float]) -> list[float]:
    """With the median and each level's mirror image, which Darts requires."""
    given = np.ravel(quantiles).astype(float)
    if not ((given > 0) & (given < 1)).all() or (given == 0.5).all():
        raise ValueError(
            "`quantiles` must lie between 0 and 1, with at least one besides 0.5, as in "
            f"[0.1, 0.5, 0.9]. Got {quantiles!r}."
        )
    return np.unique(np.concatenate([given, 1 - given, [0.5]]).round(10)).tolist()


_PARAMETERS = list(signature(FreEformerForecaster.__init__).parameters)[1:]
