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
    return fitted()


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


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("ab", r"missing: \['c'\]"),
        ("abcd", r"training: \['d'\]"),
        ("abx", r"\['c'\].*\['x'\]"),
        ("xy", r"\['x', 'y'\]"),
    ],
)
def test_other_columns_are_refused_by_name(trained, columns, message):
    with pytest.raises(ValueError, match=message):
        trained.predict(6, ts(waves(columns=columns)))


def test_names_with_nothing_in_common_go_by_position(trained):
    forecast = trained.predict(6, ts(waves(columns="xyz")))
    assert list(forecast.components) == ["x", "y", "z"]
    assert_same(forecast, trained.predict(6))


def test_each_series_of_a_list_keeps_its_scale_even_a_new_one():
    sizes = [(206, 1e-3), (96, 1.0), (306, 1e6)]
    frames = [scale * waves(rows, "a", seed=rows) for rows, scale in sizes]
    trained = model(n_epochs=3).fit([ts(frame[:-6]) for frame in frames], verbose=False)
    frames.append(1e9 * waves(56, "a"))
    forecasts = trained.predict(6, [ts(frame[:-6]) for frame in frames])
    for forecast, frame in zip(forecasts, frames, strict=True):
        assert forecast.time_index.equals(frame.index[-6:])
        np.testing.assert_allclose(forecast.values(), frame[-6:], rtol=0.04)


def test_a_short_series_in_a_list_is_left_out_of_training_and_still_forecast(caplog):
    series = [ts(waves()), ts(waves(15))]
    trained = model().fit(series, verbose=False)
    assert "leaves out 1 of the 2" in caplog.text
    assert trained.predict(6, series[0]) == fitted().predict(6)
    padded = ts(waves(15).reindex(pd.date_range(end=series[1].end_time(), periods=24, freq="h")))
    assert_same(trained.predict(6, series)[1], trained.predict(6, padded), 1e-5)
    with pytest.raises(ValueError, match="15 rows, and the model looks back 24"):
        trained.predict(6, series[1])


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
        assert list(pool.map(forecast, range(64))) == list(map(forecast, range(64)))


def test_a_callback_with_predict_hooks_gets_a_trainer_and_the_same_forecast(trained):
    class Count(Callback):
        batches = 0

        def on_predict_batch_end(self, *_):
            self.batches += 1

    count = Count()
    other = fitted(pl_trainer_kwargs={"callbacks": [count], "enable_progress_bar": False})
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
    trained = fitted(calendar=False)
    window = torch.tensor(waves()[-24:].to_numpy())[None]
    assert_same(trained.model(PLModuleInput(window)).prediction[0].detach(), trained.predict(6))


def test_a_frame_in_place_of_a_series_is_told_how_to_convert(trained):
    with pytest.raises(TypeError, match=r"`series`.*TimeSeries\.from_dataframe"):
        model().fit(waves())
    with pytest.raises(TypeError, match="`future_covariates`"):
        trained.predict(3, ts(waves()), future_covariates=[waves()])
