"""Panels, exogenous columns, types and intervals."""

import numpy as np
import pandas as pd
import pytest
from synthetic import assert_same, events, forecaster, model, panel, ts, waves

from freeformer_forecast import FreEformerForecaster, FreEformerModel

FRAMES = {"big": 1e6 * waves(120, "y"), "short": waves(90, "y", seed=1), "tiny": waves(10, "y")}


def test_a_panel_is_one_darts_model_and_each_instance_continues_its_own_index():
    forecast = forecaster().fit(panel(FRAMES)).predict([1, 8])
    series = [ts(frame) for frame in FRAMES.values()]
    expected = model().fit(series, verbose=False).predict(8, series)
    assert forecast.index.names == ["id", "time"]
    for name, one in zip(FRAMES, expected, strict=True):
        assert list(forecast.loc[name].index) == list(one.time_index[[0, 7]])
        np.testing.assert_allclose(forecast.loc[name], one.values()[[0, 7]], rtol=1e-6)


def test_instances_are_matched_by_label_in_updates():
    frames = {("north", 1): waves(120, "y"), ("north", 2): 50 * waves(120, "y", seed=1)}
    trained = forecaster().fit(pd.concat({key: frame[:100] for key, frame in frames.items()}))
    frames["east", 9] = 1e-4 * waves(120, "y", seed=2)
    news = {key: frames[key][start:] for key, start in [(("north", 2), 100), (("east", 9), 0)]}
    forecast = trained.update(pd.concat(news), update_params=False).predict(3).sort_index()
    for key, frame in (frames | {("north", 1): frames["north", 1][:100]}).items():
        np.testing.assert_allclose(
            forecast.loc[key], trained.model_.predict(3, ts(frame)).values(), rtol=1e-6
        )


def test_pretraining_carries_over_to_a_new_series_even_a_short_one():
    pretrained = forecaster(n_epochs=3).pretrain(
        panel({seed: waves(seed=seed, columns="y") for seed in range(4)})
    )
    new = 300 * waves(66, ["other"], seed=9)["other"]
    for rows in (26, 60):
        forecast = pretrained.clone().fit(new[:rows]).predict(6)
        assert_same(forecast, new[rows : rows + 6], 110)
    untouched = pretrained.pretrained_model_.predict(6, ts(new[:26].to_frame()))
    assert_same(pretrained.fit(new).fit(new[:26]).predict(6), untouched.values()[:, 0])


@pytest.mark.parametrize(
    ("fh", "horizon"), [(None, 6), ([-2, 0], 6), ([2, 9], 9), (waves(204).index[-1:], 4)]
)
def test_the_horizon_defaults_to_the_largest_step(fh, horizon):
    assert forecaster(24, None).fit(waves(), fh=fh).output_chunk_length_ == horizon


def test_labels_and_mixed_types_are_kept():
    y = (
        (10 * waves(columns=[3, 1, 2, 0]))
        .round()
        .astype({3: "float32", 1: "Int64", 2: object, 0: str})
    )
    y.iloc[7, 1] = pd.NA
    forecast = forecaster().fit(y).predict(3)
    assert list(forecast.columns) == [3, 1, 2, 0]
    assert list(forecast.dtypes) == ["float32", "float64", "float64", "float64"]
    assert_same(forecast, forecaster().fit(y.astype(float)).predict(3), 1e-4)


def test_text_in_a_target_is_named():
    y = waves().astype({"b": object})
    y.loc["2024-01-02 03:00", "b"] = "n/a"
    with pytest.raises(ValueError, match=r"'b'.*'n/a' at 2024-01-02 03:00"):
        forecaster().fit(y)


@pytest.mark.parametrize("encode", [lambda x: x > 0, lambda x: x.replace({0: "clear", 1: "storm"})])
def test_a_boolean_or_categorical_event_moves_its_own_step(encode):
    y, X = events()
    y, X = y.copy(), X.copy()
    trained = FreEformerForecaster(24, 6, random_state=0, verbose=False).fit(y, encode(X))
    quiet = waves(906, ["flag"])[900:] * 0
    flagged = quiet.copy()
    flagged.iloc[2] = 1
    effect = (trained.predict(6, encode(flagged)) - trained.predict(6, encode(quiet)))[
        "y"
    ].to_numpy()
    assert effect[2] == pytest.approx(5, abs=1.5) and np.abs(np.delete(effect, 2)).max() < 0.7


def test_an_unseen_category_is_a_missing_value():
    X = pd.DataFrame({"sky": pd.Categorical(["sun", "rain"] * 103)}, waves(206).index)
    trained = forecaster().fit(waves(), X[:200])
    unseen, missing = (trained.predict(6, X[200:].assign(sky=value)) for value in ("hail", None))
    assert unseen.equals(missing) and unseen.notna().all(axis=None)


def test_x_is_aligned_by_stamp_and_name_and_equals_darts_covariates():
    y, X = waves(), waves(230, "fpg", seed=1, noise=1)
    trained = forecaster(past_columns=["p"]).fit(y, X[:200])
    expected = (
        model().fit(ts(y), ts(X[["p"]]), ts(X[["f", "g"]]), verbose=False).predict(6).values()
    )
    for future in (X[200:206], X[::-1], X[200:][["g", "f"]], X[200:].assign(p=1e9)):
        assert_same(trained.predict(6, future), expected)
    assert_same(forecaster(past_columns=["p"]).fit(y, X).predict(6), expected)
    with pytest.raises(ValueError, match="Raise `output_chunk_length`"):
        trained.predict(7, X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda trained, X: trained.predict(6), "has to reach 2024-01-09 13:00"),
        (lambda trained, X: trained.predict(6, X[:203]), "has to reach 2024-01-09 13:00"),
        (lambda trained, X: trained.predict(6, X[["f"]]), r"missing: \['g'\]"),
        (lambda trained, X: trained.update(waves(210)[200:]), "uses `X`"),
        (
            lambda trained, X: trained.set_params(past_columns=["h"]).fit(waves(), X),
            r"names \['h'\]",
        ),
    ],
)
def test_missing_exogenous_data_is_named(call, message):
    X = waves(230, "fg")
    with pytest.raises(ValueError, match=message):
        call(forecaster().fit(waves(), X[:200]), X)


def test_one_x_serves_every_instance():
    X, whole = waves(140, "x", seed=1, noise=1), {key: waves(130, "y", seed=key) for key in (1, 2)}
    y = panel({key: frame + 2 * X[:130].to_numpy() for key, frame in whole.items()})
    early, late = (y.groupby("id").nth(rows) for rows in (slice(100), slice(100, None)))

    def run(spread):
        trained = forecaster().fit(early, spread(X[:100]))
        return trained.update(late, spread(X[100:130])).predict(6, spread(X[130:]))

    assert run(lambda rows: rows).equals(run(lambda rows: panel({1: rows, 2: rows})))


def test_five_rows_are_enough():
    y = 100 * waves(5, "y", noise=0)
    alone = FreEformerForecaster(verbose=False).fit(y).predict([1])
    joined = forecaster().fit(panel(FRAMES)).update(panel({"new": y}), update_params=False)
    for forecast in (alone, joined.predict([1]).loc["new"]):
        assert forecast.index[0] == waves(6).index[-1]
        assert_same(forecast, 1050, 80)


def test_the_defaults_and_the_zone_reach_darts():
    y = waves(400, period=24).tz_localize("UTC")
    trained = FreEformerForecaster(random_state=0, verbose=False)
    forecast = trained.fit(y.tz_convert("Europe/Berlin")).predict(30)
    darts = FreEformerModel(random_state=0, time_zone="Europe/Berlin")
    assert_same(forecast, darts.fit(ts(y.tz_localize(None)), verbose=False).predict(30).values())


def test_the_variate_limit_comes_before_any_work_on_the_columns():
    text = pd.DataFrame(np.full((40, 5001), "no number", dtype=object))
    with pytest.raises(ValueError, match="limit of 5,000"):
        forecaster().fit(text)
