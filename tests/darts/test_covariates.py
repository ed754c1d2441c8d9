import numpy as np
import pandas as pd
import pytest
from synthetic import assert_same, events, model, ts, waves

from freeformer_forecast import FreEformerModel

SERIES, PAST, FUTURE = (
    ts(waves()),
    waves(230, "pq", seed=1, noise=1),
    waves(230, "fg", seed=2, noise=1),
)


@pytest.fixture(scope="module")
def trained():
    return model().fit(SERIES, ts(PAST), ts(FUTURE), verbose=False)


@pytest.mark.parametrize("shift", [0, 3])
def test_a_flag_that_is_zero_in_the_look_back_moves_its_own_step(shift):
    y, flags = events()
    trained = FreEformerModel(24, 6, shift, random_state=0)
    trained.fit(ts(y), future_covariates=ts(flags), verbose=False)
    calm = waves(24, "y")
    quiet = waves(40, ["flag"]) * 0
    flagged = quiet.copy()
    flagged.iloc[24 + shift + 4] = 1
    without, with_flag = (
        trained.predict(6, ts(calm), future_covariates=ts(x)) for x in (quiet, flagged)
    )
    assert with_flag.time_index[4] == flagged["flag"].idxmax()
    effect = (with_flag - without).values()[:, 0]
    assert effect[4] == pytest.approx(5, abs=1.5) and np.abs(np.delete(effect, 4)).max() < 0.7


def test_a_leading_past_covariate_is_used():
    lead = waves(1206, "p", period=1, noise=1)
    y = lead.shift(6).set_axis(["y"], axis=1)[6:]
    trained = FreEformerModel(24, 6, random_state=0).fit(ts(y[:1000]), ts(lead), verbose=False)
    forecasts = trained.historical_forecasts(
        ts(y), ts(lead), forecast_horizon=6, start=y.index[1000], retrain=False
    )
    assert (forecasts.to_dataframe() - y).abs().mean().item() < 0.3


def test_static_covariates_tell_series_apart():
    def series(seed):
        kind = seed % 2
        values = np.random.default_rng(seed).normal(size=12)
        values[8:] += 4 * kind - 2
        return ts(
            pd.DataFrame({"y": values}), static_covariates=pd.Series({"kind": kind, "unused": 1.0})
        )

    trained = FreEformerModel(8, 4, random_state=0).fit(
        [series(seed) for seed in range(200)], verbose=False
    )
    down, up = trained.predict(4, [series(seed)[:8] for seed in (500, 501)])
    assert down.values().mean() < -1 and up.values().mean() > 1
    swapped = series(501)[:8]
    swapped = swapped.with_static_covariates(swapped.static_covariates[["unused", "kind"]])
    assert_same(trained.predict(4, swapped), up, 1e-6)
    with pytest.raises(ValueError, match="static covariates"):
        trained.predict(4, swapped.with_static_covariates(None))


def test_covariates_cost_no_attention_tokens():
    wide = ts(waves(230, [f"e{number}" for number in range(300)]))
    report = model(effort="quick").fit(SERIES, wide, wide, verbose=False).explain_attention()
    assert {matrix.shape for matrix in report.matrices.values()} == {(3, 3)}


def test_covariates_are_matched_by_name_and_time(trained):
    moved = trained.predict(
        6, SERIES, ts(PAST[["q", "p"]][100:200]), ts(FUTURE[["g", "f"]][50:206])
    )
    assert moved == trained.predict(6)
    with pytest.raises(ValueError, match=r"`future_covariates`.*\['g'\].*\['x'\]"):
        trained.predict(6, future_covariates=ts(FUTURE.rename(columns={"g": "x"})))


def test_covariates_may_have_any_scale_and_gaps():
    def forecast(change):
        frames = (change(x.mask(x > 12)) for x in (PAST, FUTURE))
        return model().fit(SERIES, *map(ts, frames), verbose=False).predict(6)

    assert_same(forecast(lambda x: 1e9 + x * [1e6, 1e-1]), forecast(lambda x: x), 1e-3)


def test_future_covariates_need_reach_only_the_last_step(trained):
    assert trained.predict(2, future_covariates=ts(FUTURE[:202])) == trained.predict(12)[:2]
    with pytest.raises(ValueError, match=r"has to cover.*2024-01-09 10:00"):
        trained.predict(3, future_covariates=ts(FUTURE[:202]))


def test_rolling_forward_on_past_covariates_says_to_raise_the_horizon(trained):
    with pytest.raises(ValueError, match="Raise `output_chunk_length` from 6 to 8"):
        trained.predict(8, past_covariates=ts(PAST[:200]))
    with pytest.raises(ValueError, match="Raise `output_chunk_length` from 6 to 8"):
        trained.historical_forecasts(SERIES, forecast_horizon=8, retrain=False)


def test_a_backtest_sees_no_past_covariate_after_its_origin():
    led = ts(waves().add(PAST["p"].shift(2, fill_value=10)[:200], axis=0))
    trained = model(effort="quick").fit(led, ts(PAST), verbose=False)
    changed = PAST.copy()
    changed[100:] = 99.0
    first, second = (
        trained.historical_forecasts(
            led, ts(past), forecast_horizon=6, retrain=False, last_points_only=False
        )
        for past in (PAST, changed)
    )
    assert first[:77] == second[:77] and first[77] != second[77]


@pytest.mark.parametrize(
    ("future", "message"),
    [
        (FUTURE[:150], "has to cover"),
        (waves(230, "fg", freq="D"), "frequency 'D'"),
        (FUTURE.assign(g=np.nan), "'g'.*no value"),
        (FUTURE.assign(g=np.inf), "'g'.*inf at 2024-01-01"),
    ],
)
def test_unusable_covariates_are_refused(future, message):
    with pytest.raises(ValueError, match=message):
        model().fit(SERIES, future_covariates=ts(future))


def test_encoders_roll_forward_and_backtest():
    encoders = {"cyclic": {"past": ["hour"], "future": ["dayofweek"]}}
    trained = model(add_encoders=encoders).fit(SERIES[:150], verbose=False)
    assert trained.predict(8) == trained.predict(20)[:8]
    options = {"forecast_horizon": 8, "retrain": False, "last_points_only": False}
    backtest = trained.historical_forecasts(SERIES, start=SERIES.time_index[150], **options)
    assert_same(backtest[0], trained.predict(8), 1e-5)


def test_one_covariate_series_serves_every_series_of_a_list():
    series, shared = (
        [SERIES, SERIES[20:150]],
        {"past_covariates": PAST, "future_covariates": FUTURE},
    )
    results = []
    for wrap in (ts, lambda frame: [ts(frame)] * 2):
        given = {kind: wrap(frame) for kind, frame in shared.items()}
        trained = model(effort="quick", add_encoders={"cyclic": {"future": ["hour"]}})
        trained.fit(series, **given, verbose=False)
        backtest = trained.historical_forecasts(series, **given, retrain=False, stride=9)
        results.append([trained.predict(6, series, **given), backtest])
    assert results[0] == results[1]
    with pytest.raises(ValueError, match="holds 1 series for 2"):
        trained.predict(6, series, [ts(PAST)], ts(FUTURE))


def test_a_missing_covariate_is_an_error(trained):
    with pytest.raises(ValueError, match=r"missing: \['q'\]"):
        trained.predict(6, past_covariates=ts(PAST[["p"]]))
    with pytest.raises(ValueError, match="2 columns of `past_covariates`"):
        trained.fit(SERIES, future_covariates=ts(FUTURE))


@pytest.mark.parametrize("shift", [0, 2])
def test_encoders_cover_an_automatic_look_back(shift):
    encoders = {"position": {"past": ["relative"]}, "cyclic": {"future": ["dayofweek"]}}
    trained = model(None, output_chunk_shift=shift, add_encoders=encoders, effort="quick")
    trained.fit(SERIES, verbose=False)
    past, future = trained.generate_predict_encodings(6, SERIES)
    assert (
        past.start_time() == future.start_time() == SERIES.time_index[-trained.input_chunk_length]
    )
    assert_same(trained.predict(6).values(), waves(210, noise=0)[200 + shift :][:6], 0.3)
    assert len(trained.predict(6, SERIES[:3])) == 6
