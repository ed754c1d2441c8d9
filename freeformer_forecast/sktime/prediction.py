"""Points, quantiles, paths and explanations, on the user's own index and columns."""

from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sktime.forecasting.base import ForecastingHorizon

from freeformer_forecast.config import check_count
from freeformer_forecast.sktime import frames
from freeformer_forecast.sktime.base import CarefulForecaster
from freeformer_forecast.sktime.distribution import LEVELS, QuantileDistribution
from freeformer_forecast.sktime.horizon import Steps, index_at, steps_of, steps_of_rows
from freeformer_forecast.sktime.in_sample import in_sample
from freeformer_forecast.sktime.panel import Panel
from freeformer_forecast.sktime.series import DartsInputs, for_darts
from freeformer_forecast.training.windows import Array

if TYPE_CHECKING:
    from freeformer_forecast.diagnostics import ForecastReport

PATHS_FOR_CORRELATIONS = 1_000


class Prediction(CarefulForecaster):
    additions: bool
    random_state: int | None
    _like: pd.Series | pd.DataFrame
    """The latest ``y``, without its rows."""

    def _names(self) -> pd.Index:
        return self._like.columns if self._like.ndim == 2 else self._like.to_frame().columns

    def _get_varnames(self) -> list[Hashable]:
        return list(self._names())

    def _columns(self) -> tuple[Any, Any]:
        """Which of the panel's columns to forecast, and the way from their order to the user's."""
        places = self._panel.places_of(self._names())
        if isinstance(places, slice):
            return places, places
        return np.sort(places), places.argsort().argsort()

    def _readable(self) -> Panel:
        """Darts refuses a series that is shorter than the published network's look-back."""
        return self._panel if self.additions else self._panel.padded(self.model_.input_chunk_length)

    def _inputs(self, panel: Panel, X: Any, steps: Steps, n: int, rows: int | None) -> DartsInputs:
        """The network reads the future covariates of a whole pass, however few steps are wanted."""
        reach = n + -n % self.model_.output_chunk_length
        return for_darts(panel, self._columns()[0], X=X, steps=steps, rows=rows, reach=reach)

    def _values(self, steps: Steps, X: Any, **readout: Any) -> Array:
        """(rows, columns, 1 or levels or samples), by ``forecast_values``' ``readout``."""
        panel, model, wanted = self._readable(), self.model_, np.concatenate(steps)
        columns, order = self._columns()
        owners = np.repeat(np.arange(len(steps)), list(map(len, steps)))
        n, is_ahead = int(wanted.max()), wanted > 0
        rows = model.input_chunk_length if is_ahead.all() else None
        inputs, parts = self._inputs(panel, X, steps, max(n, 1), rows), []
        if is_ahead.any():
            forecasts = model.forecast_values(n, *inputs, **readout)
            parts.append(forecasts[owners[is_ahead], wanted[is_ahead] - 1])
        if not is_ahead.all():
            parts.append(in_sample(model, panel, columns, inputs, steps, **readout))
            parts = [np.concatenate(parts)[np.argsort(~is_ahead, kind="stable").argsort()]]
        return parts[0][:, order]

    def _like_y(self, values: Array, index: pd.Index) -> pd.Series | pd.DataFrame:
        """(rows, columns) with the labels of ``y``, and float32 where it has that type."""
        like = self._like
        if like.ndim == 1:
            dtype = np.float32 if like.dtype == np.float32 else np.float64
            return pd.Series(values[:, 0], index, dtype, like.name)
        frame = pd.DataFrame(values, index, like.columns, copy=False)
        is_single = np.array([dtype == np.float32 for dtype in like.dtypes])
        if values.dtype == np.float32 or not is_single.any():
            return frame
        return frame.astype(dict.fromkeys(like.columns[is_single], np.float32))

    def _points(self, steps: Steps, X: Any) -> pd.Series | pd.DataFrame:
        return self._like_y(self._values(steps, X)[..., 0], index_at(self._panel, steps))

    def _predict(self, fh: ForecastingHorizon, X: Any) -> pd.Series | pd.DataFrame:
        return self._points(steps_of(self._panel, fh), X)

    def _predict_quantiles(
        self, fh: ForecastingHorizon, X: Any, alpha: list[float]
    ) -> pd.DataFrame:
        steps = steps_of(self._panel, fh)
        values = self._values(steps, X, levels=alpha)
        columns = self._get_columns(method="predict_quantiles", alpha=alpha)
        return pd.DataFrame(values.reshape(len(values), -1), index_at(self._panel, steps), columns)

    def _predict_proba(
        self, fh: ForecastingHorizon, X: Any, marginal: bool = True
    ) -> QuantileDistribution:
        if not marginal:
            raise NotImplementedError("For the joint distribution, use `predict_samples`.")
        steps = steps_of(self._panel, fh)
        values = self._values(steps, X, levels=LEVELS.tolist())
        return QuantileDistribution(values, index_at(self._panel, steps), self._names())

    def _predict_var(self, fh: ForecastingHorizon, X: Any, cov: bool = False) -> pd.DataFrame:
        variances = self._predict_proba(fh, X).var()
        if not cov:
            return variances
        # For each instance and column, the paths' correlations at the exact deviations.
        steps = _ahead(steps_of(self._panel, fh), "Covariances")
        paths = self._paths(steps, X, PATHS_FOR_CORRELATIONS, self.random_state)
        moves = paths - paths.mean(-1, keepdims=True)
        sizes = np.linalg.norm(moves, axis=-1, keepdims=True)
        moves = moves / np.where(sizes > 0, sizes, 1) * np.sqrt(variances.to_numpy())[..., None]
        moves = moves.reshape(len(steps), -1, *moves.shape[1:])
        values = np.einsum("iscp,itcp->isct", moves, moves).reshape(len(paths), -1)
        labels = fh.to_pandas() if self._panel.level_names else variances.index
        columns = pd.MultiIndex.from_product([variances.columns, labels])
        return pd.DataFrame(values, variances.index, columns)

    def _paths(self, steps: Steps, X: Any, count: int, random_state: int | None) -> Array:
        # Always a seed, since Darts would otherwise advance the model's own generator.
        seed = (
            int(np.random.default_rng().integers(2**31)) if random_state is None else random_state
        )
        return self._values(steps, X, num_samples=count, random_state=seed)

    def predict_samples(
        self, fh: Any = None, X: Any = None, n_samples: int = 100, random_state: int | None = None
    ) -> pd.DataFrame:
        """Draw paths whose steps and columns move together, as the held-out errors did.

        Add them up for the distribution of a total, such as the demand over a lead time.

        Parameters
        ----------
        fh, X : optional
            As for `predict`. The steps must lie after the cutoff.
        n_samples : int, default=100
            How many paths.
        random_state : int, optional
            The seed. By default, the forecaster's own. With neither, each call draws anew.

        Returns
        -------
        pandas.DataFrame
            The columns of ``y``. The index has a first level "sample", and then `predict`'s.
        """
        self.check_is_fitted()
        count = check_count("n_samples", n_samples)
        steps = _ahead(steps_of(self._panel, self._horizon(fh)), "Sample paths")
        seed = self.random_state if random_state is None else random_state
        paths = np.moveaxis(self._paths(steps, self._check_X(X)[0], count, seed), -1, 0)
        index = frames.repeated(index_at(self._panel, steps), count, "sample")
        return pd.DataFrame(self._like_y(paths.reshape(len(index), -1), index))

    def predict_residuals(self, y: Any = None, X: Any = None) -> Any:
        """``y`` minus its forecasts, which up to the cutoff are one step ahead.

        Parameters
        ----------
        y : optional
            A series or a panel, as for `fit`. By default, the rows that the forecaster holds:
            all those of `fit`, and the most recent ones after updates.
        X : optional
            As for `predict`. It is needed only for rows after the cutoff.
        """
        self.check_is_fitted()
        if y is not None and not frames.is_plain(y):
            return super().predict_residuals(y, X)
        panel, X = self._panel, self._check_X(X)[0]
        if y is None:
            kept = [history.targets.values for history in panel.histories.values()]
            steps = [np.arange(1 - len(values), 1) for values in kept]
            forecast = self._points(steps, X)
            actual = np.concatenate(kept)[:, panel.places_of(self._names())]
        else:
            given = pd.DataFrame(frames.numeric_targets(frames.in_time_order(y, "`y`")))
            forecast = self._points(steps_of_rows(panel, given), X).reindex(given.index)
            actual = frames.by_name(given, self._names(), "`y`").to_numpy()
        return self._like_y(actual - forecast.to_numpy().reshape(actual.shape), forecast.index)

    def explain_forecast(
        self, fh: Any = None, X: Any = None, *, instance: Hashable = None
    ) -> ForecastReport:
        """Split the point forecast into its level, cycles, covariates and other variates.

        Parameters
        ----------
        fh, X : optional
            As for `predict`. The steps must lie after the cutoff.
        instance : optional
            Which series of a panel, such as ``"north"`` or ``("north", "milk")``.

        Returns
        -------
        ForecastReport
            Its ``parts`` have a row for each step and the columns (variate, part), and add up to
            the forecast. A categorical column of ``X`` is one part. ``plot()`` draws them.
        """
        self.check_is_fitted()
        panel = self._readable().only(instance)
        steps = _ahead(steps_of(panel, self._horizon(fh)), "Explanations")
        n, lookback = int(steps[0][-1]), self.model_.input_chunk_length
        inputs = self._inputs(panel, self._check_X(X)[0], steps, n, lookback)
        report = self.model_.explain_forecast(n, *(kind and kind[0] for kind in inputs))

        def times(wanted: Array) -> pd.Index:
            return frames.times_of(index_at(panel, [wanted]))

        sources, order = panel.features.sources(), self._columns()[1]
        by_part = report.parts.to_numpy().reshape(n, len(report.history.columns), -1)
        own = report.parts.columns.get_level_values("part")[: by_part.shape[-1]]
        codes, names = own.map(lambda name: sources.get(name, name)).factorize()
        parts = by_part[steps[0] - 1][:, order] @ np.eye(len(names))[codes]
        labels = [self._names().to_flat_index(), names]
        columns = pd.MultiIndex.from_product(labels, names=report.parts.columns.names)
        history = report.history.to_numpy()[:, order]
        return replace(
            report,
            parts=pd.DataFrame(parts.reshape(len(parts), -1), times(steps[0]), columns),
            history=pd.DataFrame(history, times(np.arange(1 - len(history), 1)), self._names()),
        )


def _ahead(steps: Steps, what: str) -> Steps:
    if (first := min(int(one[0]) for one in steps)) < 1:
        raise ValueError(f"{what} are for steps after the cutoff, and `fh` has step {first}.")
    return steps
