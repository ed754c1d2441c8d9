import copy
import gc
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from sktime.split import ExpandingWindowSplitter
from synthetic import assert_same, forecaster, ts, waves

Y = waves(1500)


@pytest.fixture
def trained():
    return forecaster().fit(Y[:200], fh=range(1, 7))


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
    trained.update(Y[200:], update_params=False)
    with pytest.raises(ValueError, match="Pass the 24 rows"):
        trained.update(Y[99:100], update_params=False)
    forecast = trained.update(Y[76:100], update_params=False).predict()
    assert_same(forecast, trained.model_.predict(6, ts(Y[:100])).values())


def test_a_long_silent_sensor_keeps_its_last_level(trained):
    y = Y + 500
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
        (Y[200:210].drop(columns="b"), r"missing: \['b'\]"),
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
    with pytest.raises(ValueError, match="needs at least 30"):
        trained.fit(Y["a"][:10])
    assert trained.predict().equals(before)


def test_a_thousand_rounds_do_not_grow_memory():
    y, X = waves(2200), waves(2210, "x", seed=1)
    trained = forecaster().fit(y[:1100], X[:1100], fh=[1, 2])

    def rounds(rows):
        for row in rows:
            trained.update(y[row : row + 1], X[row : row + 1], update_params=False)
            trained.predict(X=X[row + 1 : row + 3])
        gc.collect()
        return len(pickle.dumps(trained)), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = rounds(range(1100, 1200)), rounds(range(1200, 2200))
    finally:
        tracemalloc.stop()
    assert late[0] - early[0] < 100 and late[1] - early[1] < 200_000


def test_update_predict_takes_missing_rows_as_missing_values(trained):
    y, cv = Y[200:206], ExpandingWindowSplitter(1, 1)
    without_row = y.drop(y.index[2])
    pair = (
        trained.update_predict(x, cv, update_params=False)
        for x in (without_row, without_row.reindex(y.index))
    )
    pd.testing.assert_frame_equal(*pair)
