"""The values and shapes that users bring, through both estimators."""

import copy
import random
from dataclasses import fields
from inspect import signature

import numpy as np
import pandas as pd
import pytest
import torch
from synthetic import assert_same, fitted, forecast_with, forecaster, model, ts, waves

from freeformer_forecast import FreEformerForecaster, FreEformerModel
from freeformer_forecast.config import NetworkConfig
from freeformer_forecast.nn import FreEformer


@pytest.fixture(params=["darts", "sktime"])
def framework(request):
    return request.param


def test_the_three_classes_agree_on_names_and_defaults():
    network, darts, sktime = (
        {name: p.default for name, p in signature(kind.__init__).parameters.items()}
        for kind in (FreEformer, FreEformerModel, FreEformerForecaster)
    )
    only_darts = {"output_chunk_shift", "use_static_covariates", "time_zone", "kwargs"}
    assert darts.keys() - sktime.keys() == only_darts
    assert {field.name for field in fields(NetworkConfig)} <= network.keys() & darts.keys()
    # The plain network has no data to choose a look-back from.
    del network["input_chunk_length"]
    for other in (network, sktime):
        assert all(other[name] == darts[name] for name in other.keys() & darts.keys())


@pytest.mark.parametrize("options", [{}, {"lookback": None}])
def test_the_same_seed_gives_the_same_forecast_through_both(options):
    frame = waves(1300)
    frame.iloc[-30:, 1] = np.nan
    darts, sktime = (forecast_with(name, frame, 15, **options) for name in ("darts", "sktime"))
    assert darts.index.equals(sktime.index)
    assert_same(darts, sktime, 1e-9)


def test_the_seed_decides_and_the_global_generators_are_left_alone(framework):
    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    before = states()
    first, again, other = (
        forecast_with(framework, waves(), random_state=seed, pretrained=False) for seed in (0, 0, 1)
    )
    assert states() == before
    assert first.equals(again) and not first.equals(other)


def test_each_column_may_have_any_scale(framework):
    frame, factor, level = waves(), np.array([1e9, 1e-6, 1]), np.array([5e9, 0, 1e9])
    scaled = forecast_with(framework, frame * factor + level)
    assert_same((scaled - level) / factor, forecast_with(framework, frame), 1e-3)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("float32", "float32"),
        ("float64", "float64"),
        ("int64", "float64"),
        ("Int64", "float64"),
        ("Float64", "float64"),
    ],
)
def test_any_numeric_type_gives_the_same_forecast(framework, given, expected):
    frame = (waves() * 100).round()
    forecast = forecast_with(framework, frame.astype(given), effort="quick")
    assert set(forecast.dtypes) == {np.dtype(expected)}
    assert_same(forecast, forecast_with(framework, frame, effort="quick"), 0.05)


def test_the_network_is_float32_for_float64_data():
    assert {weight.dtype for weight in fitted(effort="quick").model.parameters()} == {torch.float32}


def test_constant_columns_are_forecast_as_their_constant(framework):
    frame = waves().assign(zero=0.0, constant=0.1, jump=np.repeat([3.0, 900.0], [150, 50]))
    forecast = forecast_with(framework, frame, 15)
    assert (forecast["zero"] == 0).all() and (forecast["constant"] == 0.1).all()
    assert np.isfinite(forecast.to_numpy()).all()


def test_gaps_anywhere_still_give_a_good_forecast(framework):
    clean = waves(606)
    frame = clean[:600].mask(np.random.default_rng(0).random((600, 3)) < 0.2)
    frame.iloc[:100, 0] = frame.iloc[200:260] = frame.iloc[-30:, 2] = np.nan
    error = (forecast_with(framework, frame) - clean[600:]).abs().mean()
    assert error["a"] < 0.25 and error["b"] < 0.25 and error["c"] < 1


@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_inf_is_refused_by_column_and_time(framework, value):
    frame = waves()
    frame.loc["2024-01-03 05:00", "b"] = value
    with pytest.raises(ValueError, match=r"'b'.*inf at 2024-01-03 05:00"):
        forecast_with(framework, frame)


def test_a_column_with_no_value_is_refused(framework):
    with pytest.raises(ValueError, match=r"'b'.*no value at all"):
        forecast_with(framework, waves().assign(b=np.nan))


def test_asking_for_more_steps_leaves_the_earlier_ones(framework):
    assert_same(forecast_with(framework, waves(), 8), forecast_with(framework, waves(), 20)[:8])


def test_divergence_is_an_error(framework):
    with pytest.raises(ValueError, match="diverged"):
        forecast_with(framework, waves(), optimizer_kwargs={"lr": 1e9})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"d_model": 10, "n_heads": 4}, r"can be \[1, 2, 5, 10\]"),
        ({"basis": "furier"}, "'fourier'"),
        ({"attention": "linear"}, "enhanced.*softmax"),
        ({"branches": "both"}, "separate.*shared.*joint"),
        ({"effort": "max"}, "quick.*standard.*thorough"),
        ({"point": "mode"}, "median.*mean"),
        ({"bounds": (1, 0)}, "a lower and a higher"),
        ({"n_epochs": 0}, "at least 1"),
        ({"lookback": 5000}, "limit of 4,096"),
    ],
)
def test_a_bad_setting_gets_a_list_of_what_is_allowed(framework, options, message):
    with pytest.raises(ValueError, match=message):
        forecast_with(framework, waves(), **options)


def test_too_many_variates_are_refused(framework):
    with pytest.raises(ValueError, match="limit of 5,000"):
        forecast_with(framework, pd.DataFrame(np.ones((40, 5001))).rename(columns=str))


def test_the_callers_objects_are_not_changed():
    frame, settings = (
        waves(),
        {"pl_trainer_kwargs": {"callbacks": []}, "optimizer_kwargs": {"lr": 0.01}},
    )
    frame.iloc[5, 0] = np.nan
    series, untouched = ts(frame), copy.deepcopy((frame, settings))
    model(**settings).fit(series, verbose=False).predict(9)
    forecaster(**settings).fit(frame).update(frame).predict(9)
    assert frame.equals(untouched[0]) and settings == untouched[1]
    np.testing.assert_array_equal(series.values(), frame)


@pytest.mark.parametrize(
    ("columns", "lookback", "horizon"), [("a", 13, 3), ("ab", 1, 1), ("ab", 2, 9), ("a", 1, 4)]
)
def test_small_and_odd_shapes_beat_a_constant(framework, columns, lookback, horizon):
    frame = waves(211, columns)
    forecast = forecast_with(framework, frame[:200], 11, lookback, horizon)
    constant = (frame - frame.median())[200:].abs().mean(axis=None)
    assert forecast.shape == (11, len(columns))
    assert (forecast - frame[200:]).abs().mean(axis=None) < 0.7 * constant


@pytest.mark.parametrize("rows", [2, 5, 29])
@pytest.mark.parametrize("lookback", [24, None])
def test_a_series_shorter_than_a_window_is_forecast_near_its_values(framework, rows, lookback):
    frame = waves(rows, period=1)
    forecast = forecast_with(framework, frame, lookback=lookback)
    assert ((forecast - frame.mean()).abs() < 0.7).all(axis=None)


def test_the_published_network_needs_one_whole_window(framework):
    options = {"additions": False, "n_epochs": 1}
    assert np.isfinite(forecast_with(framework, waves(30), **options).to_numpy()).all()
    with pytest.raises(ValueError, match=r"29 rows and needs at least 30.*`input_chunk_length`"):
        forecast_with(framework, waves(29), **options)
