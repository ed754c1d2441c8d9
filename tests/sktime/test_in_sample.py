"""Forecasts of rows that have been seen, and the tools that need their residuals."""

import numpy as np
import pandas as pd
import pytest
from sktime.forecasting.reconcile import ReconcilerForecaster
from synthetic import assert_same, forecaster, panel, ts, waves

from freeformer_forecast import FreEformerForecaster

Y, X = waves(), waves(206, "fp", seed=1, noise=1)


def test_each_row_is_forecast_one_step_ahead_from_the_earlier_ones():
    trained = forecaster(past_columns=["p"]).fit(Y, X)
    steps = [-196, -50, 0, 1, 4]
    forecast = trained.predict(steps)
    assert forecast.index.equals(X.index[np.add(steps, 199)])
    assert_same(forecast[-2:], trained.predict([1, 4]))
    for stamp in forecast.index[:3]:
        earlier = ts(Y[Y.index < stamp])
        expected = trained.model_.predict(1, earlier, ts(X[["p"]]), ts(X[["f"]]))
        assert_same(forecast.loc[[stamp]], expected.values(), 1e-5)


def test_residuals_show_a_spike_and_intervals_cover_the_rest():
    y = waves(1500, "y")["y"]
    y.iloc[100] += 3
    trained = FreEformerForecaster(effort="quick", verbose=False).fit(y)
    residuals = trained.predict_residuals()
    assert residuals.index.equals(y.index) and residuals.notna().all()
    assert residuals.abs().idxmax() == y.index[100] and residuals.abs().median() < 0.1
    assert_same(trained.predict_residuals(y[90:110]), residuals[90:110], 1e-5)
    low, high = trained.predict_interval(y.index[200:], coverage=0.8).to_numpy().T
    assert y[200:].between(low, high).mean() == pytest.approx(0.8, abs=0.07)


def test_each_instance_has_residuals_on_its_own_rows():
    y = panel({"early": Y[:120], "late": 100 * Y[80:]})
    trained = forecaster().fit(y)
    residuals = trained.predict_residuals()
    assert residuals.index.equals(y.index) and (residuals / y).abs().mean(axis=None) < 0.03
    assert_same(trained.predict_residuals(y.loc[["late"]]), residuals.loc["late"], 1e-3)
    forecast = trained.predict(Y.index[[78, 100]])
    assert forecast["a"].isna().tolist() == [False, False, True, False]


def test_mint_reconciles_with_a_shrunk_covariance():
    keys = [(store, item) for store in ("north", "south") for item in "abc"]
    items = {key: waves(60, "y", seed=seed) for seed, key in enumerate(keys)}
    y = pd.concat(items, names=["store", "item", "time"])
    reconciler = ReconcilerForecaster(forecaster(), method="mint_shrink").fit(y, fh=[1, 2])
    forecast = reconciler.predict()["y"].unstack()
    assert_same(forecast.loc["__total", "__total"], forecast.loc[keys].sum(), 1e-6)
    assert_same(forecast.loc[keys], np.tile([10, 10.5], (6, 1)), 0.4)
    unshrunk = reconciler.residuals_.unstack().T.cov().to_numpy()
    assert np.abs(reconciler.error_cov_matrix_.to_numpy()).sum() < 0.999 * np.abs(unshrunk).sum()
