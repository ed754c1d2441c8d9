from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from darts import TimeSeries
from darts.utils.data import SequentialTorchInferenceDataset
from darts.utils.data.torch_datasets.utils import PLModuleInput
from pytorch_lightning import Callback
from synthetic import assert_same, fitted, model, ts, waves


@pytest.fixture(scope="module")
def trained():
    # From random weights, so that training has moved every part.
    return fitted(pretrained=False)


def backtest(trained, frame, **options):
    settings = {"retrain": False, "last_points_only": False, "forecast_horizon": 9} | options
    return trained.historical_forecasts(ts(frame), **settings)


@pytest.mark.parametrize("stride", [1, 7])
def test_a_backtest_equals_predict_at_each_origin(trained, stride):
    frame = waves(110)
    frame.iloc[40:75, 0], frame.iloc[50:80, 1] = 3.0, np.nan
    forecasts = backtest(trained, frame, stride=stride, overlap_end=True)
    for forecast, origin in zip(forecasts, range(24, 111, stride), strict=True):
        expected = trained.predict(9, ts(frame[:origin]))
        assert forecast.time_index.equals(expected.time_index)
        assert_same(forecast, expected, 1e-4)
    last_points = backtest(trained, frame, stride=stride, overlap_end=True, last_points_only=True)
    assert list(last_points.time_index) == [forecast.end_time() for forecast in forecasts]
    assert_same(last_points.values(), [forecast.values()[-1] for forecast in forecasts])


def test_values_after_the_origin_do_not_reach_a_forecast(trained):
    frame = waves(150)
    frame.iloc[60:100, 0], frame.iloc[60:100, 1] = 3.0, np.nan
    changed = frame.copy()
    changed.iloc[100:] = 1e4 * waves(50, seed=3).to_numpy()
    assert backtest(trained, frame)[: 100 - 23] == backtest(trained, changed)[: 100 - 23]


def test_reordered_columns_are_matched_by_name(trained):
    order = ["c", "a", "b"]
    assert trained.predict(9, ts(waves()[order])) == trained.predict(9)[order]
    assert backtest(trained, waves()[order])[5] == backtest(trained, waves())[5][order]


def test_reordered_columns_train_the_same_weights():
    frames = [waves(), waves(seed=1)]
    plain = model().fit([ts(frame) for frame in frames], verbose=False)
    mixed = model().fit([ts(frames[0]), ts(frames[1][["b", "c", "a"]])], verbose=False)
    assert mixed.predict(6, ts(frames[0])) == plain.predict(6, ts(frames[0]))


def test_names_with_nothing_in_common_go_by_position(trained):
    forecast = trained.predict(6, ts(waves(columns="xyz")))
    assert list(forecast.components) == ["x", "y", "z"]
    assert_same(forecast, trained.predict(6))


def test_each_series_of_a_list_keeps_its_scale_even_a_new_one():
    sizes = [(206, 1e-3), (96, 1.0), (306, 1e6)]
    frames = [scale * waves(rows, "a", seed=rows) for rows, scale in sizes]
    trained = model().fit([ts(frame[:-6]) for frame in frames], verbose=False)
    frames.append(1e9 * waves(56, "a"))
    forecasts = trained.predict(6, [ts(frame[:-6]) for frame in frames])
    for forecast, frame in zip(forecasts, frames, strict=True):
        assert forecast.time_index.equals(frame.index[-6:])
        np.testing.assert_allclose(forecast.values(), frame[-6:], rtol=0.04)


def test_an_integer_index_and_the_labels_carry_over():
    series = TimeSeries(
        pd.RangeIndex(10, 310, 5),
        waves(60).to_numpy(),
        components=list("abc"),
        hierarchy={"a": "c", "b": "c"},
        metadata={"site": 1},
        static_covariates=pd.Series({"size": 2.0}),
    )
    trained = model().fit(series, verbose=False)
    forecast = trained.predict(3)
    assert list(forecast.time_index) == [310, 315, 320]
    assert (forecast.hierarchy, forecast.metadata) == (series.hierarchy, series.metadata)
    assert forecast.static_covariates.equals(series.static_covariates)

    options = {"forecast_horizon": 3, "retrain": False, "last_points_only": False}
    *_, earlier, last = trained.historical_forecasts(series, overlap_end=True, **options)
    built = forecast.with_values(last.values())
    assert last == built and last._attrs is not earlier._attrs
    assert {name: repr(value) for name, value in vars(last).items()} == {
        name: repr(value) for name, value in vars(built).items()
    }


def test_a_smaller_roll_feeds_forecasts_back_sooner(trained):
    series = ts(waves())
    first = trained.predict(2, series)
    expected = first.append(trained.predict(2, series.append(first)))
    assert_same(trained.predict(4, series, roll_size=2), expected, 1e-6)


def test_threads_get_the_same_forecasts_as_one(trained):
    def forecast(number):
        options = (
            {"mc_dropout": True, "num_samples": 3, "random_state": number} if number % 2 else {}
        )
        return trained.predict(1 + number % 13, ts(waves(40 + number)), **options)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(forecast, range(32))) == list(map(forecast, range(32)))


def test_a_callback_with_predict_hooks_gets_a_trainer_and_the_same_forecast(trained):
    class Count(Callback):
        batches = 0

        def on_predict_batch_end(self, *_):
            self.batches += 1

    count = Count()
    settings = {"callbacks": [count], "enable_progress_bar": False}
    other = fitted(pretrained=False, pl_trainer_kwargs=settings)
    series = [ts(waves(seed=seed)) for seed in range(5)]
    pair = (one.predict(9, series, batch_size=2) for one in (other, trained))
    for with_trainer, without in zip(*pair, strict=True):
        # A Trainer takes the GPU if there is one, which rounds in its own way.
        assert_same(with_trainer, without, 1e-5 * torch.cuda.is_available())
        assert with_trainer == without.with_values(with_trainer.all_values())
    assert count.batches == 3


def test_a_model_whose_settings_name_a_missing_gpu_still_backtests(trained):
    trained.save("model.pt")
    elsewhere = {"accelerator": "gpu", "devices": [63]}
    loaded = type(trained).load("model.pt", pl_trainer_kwargs=elsewhere)
    series, options = ts(waves(3_000)), {"forecast_horizon": 6, "retrain": False}
    pair = (one.historical_forecasts(series, **options) for one in (loaded, trained))
    assert_same(*pair)


def test_darts_own_inference_dataset_gives_the_same_forecast():
    series, past, future = ts(waves()), ts(waves(220, "p", seed=1)), ts(waves(220, "f", seed=2))
    trained = model().fit(series, past, future, verbose=False)
    dataset = SequentialTorchInferenceDataset(
        series[["b", "a", "c"]], past, future, 12, input_chunk_length=24, output_chunk_length=6
    )
    assert trained.predict_from_dataset(12, dataset) == [trained.predict(12)[["b", "a", "c"]]]


def test_the_modules_forward_follows_darts_protocol():
    trained = fitted(calendar=False, effort="quick")
    window = torch.tensor(waves()[-24:].to_numpy())[None]
    assert_same(trained.model(PLModuleInput(window)).prediction[0].detach(), trained.predict(6))


def test_a_frame_in_place_of_a_series_is_told_how_to_convert(trained):
    with pytest.raises(TypeError, match=r"`series`.*TimeSeries\.from_dataframe"):
        model().fit(waves())
    with pytest.raises(TypeError, match="`future_covariates`"):
        trained.predict(3, ts(waves()), future_covariates=[waves()])


def test_any_subset_of_columns_is_forecast_about_as_well(trained, caplog):
    for columns in (["b"], ["c", "a"]):
        forecast = trained.predict(6, ts(waves()[columns]))
        assert list(forecast.components) == columns
        assert_same(forecast.values(), waves(206, noise=0)[columns][200:], 0.3)
    assert not caplog.text


def test_series_with_different_columns_share_a_call(trained):
    series = [ts(waves()[list(columns)]) for columns in ("abc", "ca", "b", "ac", "cba")]
    for together, one in zip(trained.predict(9, series), series, strict=True):
        assert_same(together, trained.predict(9, one), 1e-5)


@pytest.mark.parametrize(("columns", "new"), [("abcd", "d"), ("axc", "x"), ("xy", "xy")])
def test_a_new_column_is_named_in_a_warning_and_forecast(caplog, columns, new):
    forecast = fitted(lookback=None, effort="quick").predict(6, ts(waves(columns=columns)))
    assert str(list(new)) in caplog.text and list(forecast.components) == list(columns)
    assert_same(forecast.values(), waves(206, columns, noise=0)[200:], 0.6)


def test_an_empty_column_blocks_no_other(trained):
    forecast = trained.predict(9, ts(waves().assign(b=np.nan, new=np.nan)), num_samples=1)
    assert_same(forecast[["a", "c"]].values(), waves(209, noise=0)[["a", "c"]][200:], 0.3)


def test_a_later_fit_learns_a_new_column_and_keeps_an_absent_one(caplog):
    frame = waves(606)
    lead = np.random.default_rng(1).normal(size=612)
    frame = frame.assign(c=lead[6:], d=lead[:-6])
    trained = fitted(frame[["a", "b", "c"]][:300], effort="quick")
    before = trained.predict(6, ts(frame[["b"]][:600]))
    trained.fit(ts(frame[["d", "c", "a"]][:600]), verbose=False)
    assert "['d'] are new" in caplog.text
    assert_same(trained.predict(6, ts(frame[["b"]][:600])), before, 1e-5)
    trained = fitted(frame[["a", "b", "c"]][:300]).fit(ts(frame[:500]), verbose=False)
    caplog.clear()
    forecasts = backtest(trained, frame, start=frame.index[500], forecast_horizon=6, stride=6)
    error = (pd.concat([one.to_dataframe() for one in forecasts]) - frame).abs().mean()
    assert error["d"] < 0.3 and not caplog.text


def test_a_short_series_is_padded_at_fit_and_at_predict():
    trained = fitted(waves(60), 96)
    assert trained.input_chunk_length == 96
    assert_same(trained.predict(6).values(), waves(66, noise=0)[60:], 0.4)
    short = ts(waves(5))
    padded = ts(waves(5).reindex(pd.date_range(end=short.end_time(), periods=96, freq="h")))
    alone = trained.predict(6, short)
    assert_same(alone, trained.predict(6, padded), 1e-5)
    assert_same(alone, trained.predict(6, [ts(waves()), short])[1], 1e-5)


def test_the_published_network_takes_only_whole_windows(caplog):
    series, options = [ts(waves()), ts(waves(15))], {"additions": False, "n_epochs": 1}
    trained = model(**options).fit(series, verbose=False)
    assert "leaves out 1 of the 2" in caplog.text
    assert np.isfinite(trained.predict(6, series)[1].values()).all()
    with pytest.raises(ValueError, match="15 rows, and the model looks back 24"):
        trained.predict(6, series[1])


def test_forecast_values_gives_points_quantiles_paths_and_earlier_origins(trained):
    series = [ts(waves()), ts(waves(50, seed=1))]
    points = trained.forecast_values(9, series)
    assert_same(points, [one.all_values() for one in trained.predict(9, series)])
    quantiles = trained.forecast_values(9, series, levels=[0.1, 0.5, 0.9])
    assert_same(quantiles[..., 1:2], points, 1e-6)
    paths = trained.forecast_values(9, series, num_samples=2000, random_state=0)
    assert (paths < quantiles[..., :1]).mean() == pytest.approx(0.1, abs=0.01)
    earlier = trained.forecast_values(9, series[1:], origins=[range(1, 51)])
    assert_same(earlier[2], trained.predict(9, series[1][:3]), 1e-5)
    with pytest.raises(ValueError, match="either `levels`"):
        trained.forecast_values(9, series, levels=[80])


def test_explanations_follow_the_callers_columns(trained):
    series = ts(waves()[["c", "a"]])
    parts = trained.explain_forecast(9, series).parts
    totals = parts.T.groupby(level=0, sort=False).sum().T
    assert list(totals.columns) == ["c", "a"]
    assert_same(totals, trained.predict(9, series).values(), 1e-5)
    assert len(trained.explain_forecast(2, [series, ts(waves())])) == 2
    plain, moved = (trained.explain_attention(ts(waves()[list(x)])) for x in ("abc", "cab"))
    for name, matrix in plain.matrices.items():
        assert_same(moved.matrices[name], np.asarray(matrix)[[2, 0, 1]][:, [2, 0, 1]], 1e-5)
