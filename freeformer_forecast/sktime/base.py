"""Where sktime's base class would lose state, or refuse or misread an index that we support."""

import copy
import os
import zipfile
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import Tags, TargetTags
from sktime.forecasting.base import BaseForecaster, ForecastingHorizon
from sktime.forecasting.base._base import _format_moving_cutoff_predictions
from sktime.utils.validation.forecasting import check_fh

from freeformer_forecast import legacy
from freeformer_forecast.config import check_variates
from freeformer_forecast.darts import FreEformerModel
from freeformer_forecast.files import require_intact, sealed, staged
from freeformer_forecast.sktime import frames
from freeformer_forecast.sktime.panel import Panel
from freeformer_forecast.sktime.timeline import require_same_kind
from freeformer_forecast.training.windows import HISTORY_ROWS
from freeformer_forecast.version import FORMAT_VERSION, check_format

FRAMES = ["pd.DataFrame", "pd-multiindex", "pd_multiindex_hier"]
# What an update keeps, for later updates to train on: rows of one series, and values in all.
KEPT_ROWS = 2**16
KEPT_CELLS = 2**20


def _all_or_nothing(method: Callable[..., Any]) -> Callable[..., Any]:
    """sktime resets the forecaster, or moves its cutoff, before the data has been checked."""

    @wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        before = self.__dict__ | {"_converter_store_y": copy.copy(self._converter_store_y)}
        try:
            return method(self, *args, **kwargs)
        except BaseException:
            self.__dict__ = before
            raise

    return guarded


class CarefulForecaster(BaseForecaster):
    model_: FreEformerModel
    _panel: Panel
    _fh: ForecastingHorizon | None
    _converter_store_y: dict[str, Any]

    fit = _all_or_nothing(BaseForecaster.fit)
    fit_predict = _all_or_nothing(BaseForecaster.fit_predict)
    pretrain = _all_or_nothing(BaseForecaster.pretrain)
    update_predict_single = _all_or_nothing(BaseForecaster.update_predict_single)

    @_all_or_nothing
    @wraps(BaseForecaster.update)
    def update(self, y: Any, X: Any = None, update_params: bool = True) -> Any:
        # `evaluate` passes the whole history each time, and only its end can matter.
        if (
            self.is_fitted
            and not update_params
            and not self.get_config()["remember_data"]
            and _is_sorted_series(y)
            and len(y) > self._kept_rows
        ):
            y = y.iloc[-self._kept_rows :] if y.iloc[-1:].notna().to_numpy().all() else y
            if _is_sorted_series(X) and X.index.dtype == y.index.dtype:
                X = X.loc[y.index[0] :]
        return super().update(y, X, update_params)

    @property
    def _kept_rows(self) -> int:
        """Of each instance after an update: its share of the budget, and what a forecast reads."""
        model, panel = self.model_, self._panel
        width = len(panel.columns) + len(panel.features.columns)
        least = model.input_chunk_length + max(HISTORY_ROWS, 2 * model.output_chunk_length)
        return max(least, min(KEPT_ROWS, KEPT_CELLS // (len(panel.histories) * width)))

    @wraps(BaseForecaster.predict)
    def predict(self, fh: Any = None, X: Any = None) -> Any:
        self.check_is_fitted()
        if self._y_metadata["mtype"] not in (*FRAMES, "pd.Series"):
            return super().predict(fh, X)
        # There is nothing to convert, which sktime finds out by looking into every cell.
        inner_X, _ = self._check_X(X)
        return self._predict(self._check_fh(fh), inner_X)

    def _check_X_y(self, X: Any = None, y: Any = None, **options: Any) -> tuple[Any, ...]:
        """Apart, so that one ``X`` may serve a panel.

        sktime's own check tries every format on every cell, so plain frames get only ours.
        """
        if getattr(y, "ndim", 1) > 1:
            check_variates(y.shape[1])
        inner_y = frames.numeric_targets(frames.in_time_order(y, "`y`"))
        inner_X = frames.in_time_order(X, "`X`")
        if frames.is_plain(inner_y):
            self._y_metadata = _metadata(inner_y)
            self._y_mtype_last_seen, self._converter_store_y = self._y_metadata["mtype"], {}
        else:
            inner_y = super()._check_X_y(y=inner_y, **options)[1]
        if frames.is_plain(inner_X):
            inner_X = inner_X.to_frame() if inner_X.ndim == 1 else inner_X
        else:
            inner_X = super()._check_X_y(X=inner_X)[0]
        if self.is_fitted and not options:
            inner_X, inner_y = self._after_cutoff(X, inner_X), self._after_cutoff(y, inner_y)
        return inner_X, inner_y, None, None

    def _after_cutoff(self, given: Any, converted: Any) -> Any:
        """An array has no stamps: once fitted, its rows are those that follow the cutoff."""
        if not isinstance(given, np.ndarray):
            return converted
        timeline, index = self._panel.timeline, converted.index
        cutoff = timeline.to_plain(self.cutoff, "The cutoff")[0]
        is_panel = isinstance(index, pd.MultiIndex)
        length = len(index.levels[-1] if is_panel else index)
        stamps = timeline.from_plain(timeline.starting(cutoff, length + 1)[1:])
        return converted.set_axis(index.set_levels(stamps, level=-1) if is_panel else stamps)

    def _predict_moving_cutoff(
        self,
        y: Any,
        cv: Any,
        X: Any = None,
        update_params: bool = True,
        reset_forecaster: bool = True,
    ) -> Any:
        """sktime's loop begins by shifting a stamp, which not every calendar allows."""
        y = y.set_axis(frames.without_arrow(y.index))
        # The splitter counts rows as steps, so the missing ones have to be there.
        if y.index.nlevels == 1:
            timeline = self._panel.timeline
            plain = timeline.to_plain(y.index, "`y`")
            grid = timeline.between(plain[0], plain[-1], len(plain), "`y`")
            timeline.rows_in(grid, plain, "`y`")
            y = y.reindex(timeline.from_plain(grid))
        forecaster = copy.deepcopy(self) if reset_forecaster else self
        forecasts, cutoffs = [], []
        for rows, _ in cv.split(y):
            forecasts.append(
                forecaster.update_predict_single(y.iloc[rows], cv.get_fh(), X, update_params)
            )
            cutoffs.append(forecaster.cutoff)
        return _format_moving_cutoff_predictions(forecasts, cutoffs)

    def _set_cutoff_from_y(self, y: pd.Series | pd.DataFrame) -> None:
        times = frames.times_of(y.index)
        last = times.argmax() if y.index.nlevels > 1 else len(times) - 1
        self._cutoff = times[last : last + 1]

    def _check_fh(self, fh: Any, pred_int: bool = False) -> ForecastingHorizon | None:
        """sktime converts through periods, which have no holidays, zones or integer steps."""
        self._fh = self._horizon(fh)
        return self._fh

    def _horizon(self, fh: Any) -> ForecastingHorizon | None:
        """The given one or else the last, which it does not replace."""
        horizon = self._fh if fh is None else check_fh(frames.without_arrow(fh))
        if horizon is None:
            return super()._check_fh(None)
        if not horizon.is_relative:
            require_same_kind(horizon.to_pandas(), self.cutoff, "`fh`")
        return horizon

    def save(
        self, path: str | os.PathLike[str] | None = None, serialization_format: str = "pickle"
    ) -> Any:
        """As in sktime, to ``path`` + ".zip". An earlier file stays intact if this fails.

        After training on several processes, only the first writes.
        """
        if path is None:
            return super().save(None, serialization_format)
        if self.is_fitted and not self.model_.is_first_process:
            return None
        archive = Path(os.fspath(path).removesuffix(".zip") + ".zip")
        with staged(archive) as stand_in:
            with super().save(stand_in.with_name("unnamed"), serialization_format) as written:
                name = written.filename
            stand_in.write_bytes(sealed(Path(name).read_bytes()))
            Path(name).unlink()
        return zipfile.ZipFile(archive)

    @classmethod
    def load_from_path(cls, serial: str | os.PathLike[str]) -> Any:
        require_intact(Path(serial))
        return super().load_from_path(serial)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A parameter that came after the file was saved has its default.
        self.__dict__.update(self.get_param_defaults() | state)
        check_format(version := self.__dict__.pop("format_version"))
        if version <= legacy.LAST_FORMAT:
            legacy.upgrade_forecaster(self)

    def __sklearn_is_fitted__(self) -> bool:
        return self.is_fitted

    def __sklearn_tags__(self) -> Tags:
        return Tags(estimator_type=None, target_tags=TargetTags(required=True))


def _is_sorted_series(data: Any) -> bool:
    return frames.is_plain(data) and data.index.nlevels == 1 and data.index.is_monotonic_increasing


def _metadata(y: pd.Series | pd.DataFrame) -> dict[str, Any]:
    """What sktime's check would record."""
    depth = min(y.index.nlevels, 3) - 1
    names = y.columns.tolist() if y.ndim == 2 else [0 if y.name is None else y.name]
    return {
        "mtype": FRAMES[depth] if y.ndim == 2 else "pd.Series",
        "scitype": ["Series", "Panel", "Hierarchical"][depth],
        "n_features": len(names),
        "feature_names": names,
    }
