import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sktime.split import ExpandingWindowSplitter
from synthetic import assert_same, events, forecaster, ts, waves

from freeformer_forecast import FreEformerForecaster
from freeformer_forecast.sktime.base import KEPT_ROWS

Y, LONG = waves(1500), waves(KEPT_ROWS + 1000)


@pytest.fixture(scope="module")
def original():
    return forecaster().fit(Y[:200], fh=range(1, 7))


@pytest.fixture
def trained(original):
    return copy.deepcopy(original)


def weights(trained):
    return torch.nn.utils.parameters_to_vector(trained.model_.network.parameters())


@pytest.mark.parametrize(
    ("start", "stop"), [(200, 201), (0, 1500), (190, 230), (100, 150), (149, 150)]
)
def test_an_update_forecasts_from_the_window_at_the_new_cutoff(trained, start, stop):
    before = weights(trained)
    forecast = trained.update(Y[start:stop], update_params=False).predict()
    assert torch.equal(weights(trained), before) and trained.cutoff[0] == Y.index[stop - 1]
    assert forecast.index[0] == Y.index[stop - 1] + Y.index.freq
    assert_same(forecast, trained.model_.predict(6, ts(Y[:stop])).values())


def test_skipped_rows_are_missing_values(trained):
    forecast = trained.update(Y[205:210], update_params=False).predict()
    with_gap = Y[:210].copy()
    with_gap[200:205] = np.nan
    assert_same(forecast, trained.model_.predict(6, ts(with_gap)).values())


def test_moving_back_beyond_the_kept_rows_asks_for_a_whole_window(trained):
    trained.update(LONG[200:], update_params=False)
    with pytest.raises(ValueError, match="remember_data"):
        trained.predict(Y.index[:1])
    with pytest.raises(ValueError, match="Pass the 24 rows"):
        trained.update(Y[99:100], update_params=False)
    forecast = trained.update(Y[76:100], update_params=False).predict(6)
    assert_same(forecast, trained.model_.predict(6, ts(Y[:100])).values())


def test_a_long_silent_sensor_keeps_its_last_level(trained):
    y = LONG + 500
    y.iloc[300:, 0] = np.nan
    assert_same(trained.update(y, update_params=False).predict()["a"], 510, 2)


def test_training_in_an_update_continues_from_the_weights(trained):
    expected = copy.deepcopy(trained.model_).fit(ts(Y[:260]), verbose=False).predict(6)
    assert_same(trained.update(Y[200:260]).predict(), expected.values())


def test_an_array_holds_the_rows_after_the_cutoff():
    values = Y.to_numpy()
    trained = forecaster().fit(values[:200]).update(values[200:205], update_params=False)
    assert_same(
        trained.predict(6), trained.model_.predict(6, ts(pd.DataFrame(values[:205]))).values()
    )


def test_update_predict_equals_darts_backtest():
    y = Y["a"][:230]
    trained = forecaster().fit(y[:200])
    forecasts = trained.update_predict(y[200:], ExpandingWindowSplitter(1, 1), update_params=False)
    backtest = trained.model_.historical_forecasts(
        ts(y.to_frame()), start=y.index[201], retrain=False
    )
    assert isinstance(forecasts, pd.Series) and trained.cutoff[0] == y.index[199]
    assert_same(forecasts, backtest.values()[:, 0], 1e-5)


def test_reordered_columns_are_matched_and_returned_in_that_order(trained):
    expected = copy.deepcopy(trained).update(Y[200:210], update_params=False).predict()
    order = ["c", "a", "b"]
    assert trained.update(Y[200:210][order], update_params=False).predict().equals(expected[order])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (Y[200:210].set_axis(list("xyz"), axis=1), r"\['x', 'y', 'z'\]"),
        (Y[200:210].assign(c=np.inf), "'c'.*inf at"),
        (Y[200:210].shift(freq="5min"), "off its regular grid"),
        (Y[200:210].tz_localize("UTC"), "with a zone"),
    ],
)
def test_a_refused_update_leaves_the_forecaster_as_it_was(trained, y, message):
    before = trained.predict()
    for call in (trained.update, trained.update_predict_single):
        with pytest.raises(ValueError, match=message):
            call(y)
        assert trained.predict().equals(before) and trained.cutoff[0] == Y.index[199]


def test_a_refused_fit_leaves_the_forecaster_as_it_was(trained):
    before = trained.predict()
    with pytest.raises(ValueError, match="no value at all"):
        trained.fit(Y[:50].assign(b=np.nan))
    assert trained.predict().equals(before)


@pytest.mark.parametrize("shape", [lambda y: y, lambda y: pd.concat({"one": y, "two": y})])
def test_endless_updates_do_not_grow_memory(shape):
    X = waves(5 * KEPT_ROWS, "x", freq="min")
    y = waves(5 * KEPT_ROWS, "y", freq="min", seed=1)
    trained, sizes = forecaster().fit(shape(y[:100]), X[:100]), []
    for start in range(100, len(y) - KEPT_ROWS, KEPT_ROWS):
        rows = slice(start, start + KEPT_ROWS)
        trained.update(shape(y[rows]), X[rows], update_params=False)
        sizes.append(len(pickle.dumps(trained)))
    assert sizes[-1] - sizes[-2] < 100


def test_training_updates_keep_what_older_rows_taught():
    y, X = events(3300, share=0.02)
    y[1200:3290] -= 5 * X[1200:3290].to_numpy()
    X[1200:3290] = 0
    X.iloc[3292] = 1
    trained = FreEformerForecaster(random_state=0, verbose=False).fit(y[:1200], X, fh=[1, 2, 3])
    trained.update(y[1200:3000], update_params=False).update(y[3000:3290])
    assert np.diff(trained.predict()["y"])[-1] == pytest.approx(5.4, abs=0.6)


def test_a_dropped_or_empty_column_blocks_no_other(trained):
    forecast = trained.update(Y[200:260][["c", "a"]], update_params=False).predict()
    assert_same(forecast, trained.model_.predict(6, ts(Y[:260][["c", "a"]])).values(), 1e-6)
    for rows, update_params in ((slice(260, 320), False), (slice(320, 380), True)):
        forecast = trained.update(Y[rows].assign(b=np.nan), update_params=update_params).predict()
        assert_same(forecast[["a", "c"]], Y[rows.stop :][:6][["a", "c"]], 0.5)
        assert_same(forecast["b"], 11, 1.5)


def test_a_new_column_is_named_forecast_and_then_learned(trained):
    y = Y.assign(new=100 * Y["a"].shift(3, fill_value=10))
    with pytest.warns(UserWarning, match=r"\['new'\]") as caught:
        forecast = trained.update(y[200:260], update_params=False).predict()
    assert len(caught) == 1 and trained.model_.network.n_variates == 3
    np.testing.assert_allclose(forecast, y[260:266], rtol=0.05)
    forecast = trained.update(y[260:400].drop(columns="b")).predict()
    assert trained.model_.network.n_variates == 4
    np.testing.assert_allclose(forecast, y[400:406].drop(columns="b"), rtol=0.05)


def test_update_predict_takes_missing_rows_as_missing_values(trained):
    y, cv = Y[200:206], ExpandingWindowSplitter(1, 1)
    without_row = y.drop(y.index[2])
    pair = (
        trained.update_predict(x, cv, update_params=False)
        for x in (without_row, without_row.reindex(y.index))
    )
    pd.testing.assert_frame_equal(*pair)
