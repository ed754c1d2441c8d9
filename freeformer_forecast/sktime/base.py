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

from freeformer_forecast.config import check_variates
from freeformer_forecast.darts import FreEformerModel, formats
from freeformer_forecast.files import staged
from freeformer_forecast.sktime import frames
from freeformer_forecast.sktime.panel import Panel
from freeformer_forecast.sktime.timeline import require_same_kind
from freeformer_forecast.training.windows import HISTORY_ROWS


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
        return self.model_.input_chunk_length + max(
            HISTORY_ROWS, 2 * self.model_.output_chunk_length
        )

    def _check_X_y(self, X: Any = None, y: Any = None, **options: Any) -> tuple[Any, ...]:
        if getattr(y, "ndim", 1) > 1:
            # sktime's own check of a very wide frame takes long, so the limit comes first.
            check_variates(y.shape[1])
        tidy_y = frames.numeric_targets(frames.in_time_order(y, "`y`"))
        tidy_X = frames.in_time_order(X, "`X`")
        inner_X, inner_y, *schemas = super()._check_X_y(X=tidy_X, y=tidy_y, **options)
        if self.is_fitted and not options:
            inner_X, inner_y = self._after_cutoff(X, inner_X), self._after_cutoff(y, inner_y)
        return inner_X, inner_y, *schemas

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
        horizon = self._fh if fh is None else check_fh(frames.without_arrow(fh))
        if horizon is None:
            return super()._check_fh(None, pred_int)
        first, cutoff = horizon.to_pandas()[:1], self.cutoff[0]
        if not horizon.is_relative:
            require_same_kind(first, self.cutoff, "`fh`")
            is_ahead = first[0] > cutoff
        else:
            is_ahead = first[0] > 0 if first.dtype.kind == "i" else cutoff + first[0] > cutoff
        if not is_ahead:
            raise NotImplementedError(
                f"{type(self).__name__} can not perform in-sample prediction: `fh` starts at "
                f"{first[0]}, and the cutoff is {cutoff}."
            )
        self._fh = horizon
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
            Path(name).replace(stand_in)
        return zipfile.ZipFile(archive)

    @classmethod
    def load_from_path(cls, serial: str | os.PathLike[str]) -> Any:
        try:
            return super().load_from_path(serial)
        except zipfile.BadZipFile as error:
            raise ValueError(f"{serial} is truncated, or is no saved forecaster.") from error

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"format_version": formats.FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        formats.check_format(self.__dict__.pop("format_version"))

    def __sklearn_is_fitted__(self) -> bool:
        return self.is_fitted

    def __sklearn_tags__(self) -> Tags:
        return Tags(estimator_type=None, target_tags=TargetTags(required=True))


def _is_sorted_series(data: Any) -> bool:
    is_pandas = isinstance(data, pd.Series | pd.DataFrame) and not frames.is_nested(data)
    return is_pandas and data.index.nlevels == 1 and data.index.is_monotonic_increasing
