import io

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot as plt
from synthetic import assert_same, ts, waves
from torch.nn import functional as F

from freeformer_forecast import (
    AttentionReport,
    FreEformerForecaster,
    FreEformerModel,
    plot_spectrum,
)
from freeformer_forecast.clock import Clock
from freeformer_forecast.diagnostics import explain, explain_forecast
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.inputs import Inputs
from freeformer_forecast.nn.rolling import roll
from freeformer_forecast.training import fit_arrays

AWKWARD = ["$x_{$", "_hidden", "cost in $ or $"]
ROWS, AHEAD = 1680, 48
TIMES = pd.date_range("2024-01-01", periods=ROWS + AHEAD, freq="h")
QUICK = {"effort": "quick", "random_state": 0}


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


def known_parts(seed=0):
    """The covariates, and the true parts of a load. The forecast's first day has an event."""
    rng = np.random.default_rng(seed)
    event = rng.random(len(TIMES)) < 0.03
    event[ROWS + 5] = True
    warmth = pd.Series(rng.normal(size=len(TIMES))).ewm(halflife=3).mean().to_numpy() * 10
    X = pd.DataFrame({"warmth": 15 + warmth, "event": 1.0 * event}, TIMES)
    parts = {
        "level": 100.0,
        "day": 10 * np.sin(2 * np.pi * TIMES.hour / 24),
        "week": 8 * (2 / 7 - (TIMES.dayofweek >= 5)),
        "warmth": 2 * warmth,
        "event": 30 * X["event"],
    }
    return X.assign(noise=rng.normal(size=len(X))), pd.DataFrame(parts, TIMES)


def noisy(values, size=1.0):
    noise = np.random.default_rng(9).normal(0, size, len(values))
    return (values + noise).to_frame("load")


def chain(rows=ROWS + AHEAD):
    """Rain reaches "upper" after 6 steps, and "upper" reaches "lower" after 4."""
    rain, own, noise, apart = np.random.default_rng(0).normal(size=(4, rows))
    upper = 2 * np.roll(rain, 6) + 2 * own
    y = {"lower": 50 + 3 * np.roll(upper, 4) + noise, "upper": 20 + upper, "apart": 9 + apart}
    return pd.DataFrame(y, TIMES[:rows]), pd.DataFrame({"wind": noise[::-1], "rain": rain}, TIMES)


def explained(y, n, *, past=None, future=None, dated=True, **options):
    """The report for the steps after `ROWS`, and the point forecast itself."""
    network, _ = fit_arrays(
        y[:ROWS],
        times=TIMES[:ROWS] if dated else None,
        past_covariates=past,
        future_covariates=future,
        **{"output_chunk_length": 24, "random_state": 0} | options,
    )
    clock, first = Clock.of(TIMES.freq) if dated else None, ROWS - network.lookback
    arrays = y[:ROWS], past, future, None, clock and clock.positions(TIMES)
    inputs = Inputs(*(x if x is None else torch.tensor(np.array(x))[None, first:] for x in arrays))
    report = explain_forecast(
        network.eval(),
        inputs,
        n,
        history=y[:ROWS],
        times=TIMES[ROWS : ROWS + n],
        past_names=[] if past is None else list(past),
        future_names=[] if future is None else list(future),
        clock=clock,
    )
    return report, roll(network, inputs, n).point()[0].T.detach()


def test_additive_parts_are_the_true_ones_also_past_the_trained_horizon():
    X, truth = known_parts()
    report, point = explained(noisy(truth.sum(axis=1)), AHEAD, future=X, input_chunk_length=840)
    usual = truth["warmth"][ROWS - 840 : ROWS].median()
    truth = truth.assign(level=truth["level"] + usual, warmth=truth["warmth"] - usual)
    parts = report.parts["load"]
    assert list(parts) == [*truth, "noise", "rest"]
    assert_same(report.forecast, point, 1e-9)
    misses = (parts - truth[ROWS:].assign(noise=0.0, rest=0.0)).abs()
    assert (misses.mean() < 1).all() and (misses.max() < 2.5).all(), misses.describe()


def test_without_a_calendar_the_short_cycle_is_still_told_from_the_long_one():
    truth = known_parts()[1][["level", "day", "week"]]
    parts = explained(noisy(truth.sum(axis=1)), AHEAD, dated=False, **QUICK)[0].parts["load"]
    assert_same(parts["24-step cycle"], truth["day"][ROWS:], 2)
    assert_same(parts["168-step cycle"], truth["week"][ROWS:], 2.5)


def test_a_proportional_effect_is_given_in_the_datas_units():
    X, truth = known_parts()
    base = truth["level"] + 5 * truth["day"]
    report, point = explained(noisy(base * (1 + X["event"])), AHEAD, future=X[["event"]], **QUICK)
    parts = report.parts["load"]
    assert_same(report.forecast, point, 1e-9)
    assert_same(parts["event"], (base * X["event"])[ROWS:], 6)
    assert_same(parts["level"] + parts["day"], base[ROWS:], 3)
    assert_same(parts["rest"], 0, 0.1)


def test_an_effect_that_this_series_shows_more_of_is_still_the_covariates():
    X, truth = known_parts()
    network, _ = fit_arrays(noisy(100 + truth["event"]), future_covariates=X[["event"]], **QUICK)
    y, rows = noisy(100 + 2 * truth["event"]), slice(ROWS - network.lookback, ROWS + 24)
    window, events = (torch.tensor(x[rows].to_numpy()[None]) for x in (y, X[["event"]]))
    inputs = Inputs(window[:, :-24], future_covariates=events)
    report = explain_forecast(network.eval(), inputs, 24, history=y, times=TIMES[:24])
    parts = report.parts["load"].iloc[5]
    assert parts["future covariate 0"] > 40 and abs(parts["rest"]) < 2


def test_covariates_that_act_only_together_share_their_effect():
    X, truth = known_parts()
    X = pd.DataFrame(1.0 * (np.random.default_rng(0).random((len(X), 2)) < 0.3), TIMES, ["a", "b"])
    both = 20 * X["a"] * X["b"]
    parts = explained(noisy(truth["day"] + both), AHEAD, future=X)[0].parts["load"]
    assert both[ROWS:].any()
    for name in "ab":
        assert_same(parts[name], both[ROWS:] / 2, 2)
    assert_same(parts["day"], truth["day"][ROWS:], 2)


def test_leading_variates_and_past_covariates_get_what_they_announce():
    y, X = chain()
    report, point = explained(y, 8, past=X, output_chunk_length=4, input_chunk_length=96, **QUICK)
    parts, rain = report.parts, X["rain"].shift(6)[ROWS : ROWS + 8]
    assert_same(report.forecast, point, 1e-9)
    assert np.corrcoef(parts["upper", "rain"], rain)[0, 1] > 0.95
    assert_same(parts["upper", "rain"], 2 * rain, 1)
    assert_same(parts["upper", "other variates"], 0, 1e-5)
    # "lower" also learns from the rain that "upper" has passed on.
    announced = parts["lower", "other variates"] + parts["lower", "rain"]
    assert_same(announced[:4], 3 * (y["upper"][ROWS - 4 : ROWS] - 20), 3)
    assert not parts["apart"][["wind", "rain", "other variates"]].to_numpy().any()


@pytest.mark.parametrize(
    "options",
    [
        {"bounds": (95, 104)},
        {"point": "mean"},
        {"dated": False},
        {"additions": False, "n_epochs": 1, "input_chunk_length": 24},
    ],
)
def test_the_parts_add_up_to_the_point_forecast(options):
    X, truth = known_parts()
    y = noisy(truth.sum(axis=1)).assign(flat=100.0)
    report, point = explained(y, 30, past=X[["noise"]], future=X[["event"]], **QUICK | options)
    assert_same(report.parts.T.groupby("variate", sort=False).sum().T, point, 1e-9)
    assert report.parts["load", "event"].max() > 20
    assert ("24-step cycle" in report.parts["load"]) == ("dated" in options)


def test_a_covariate_named_like_a_part_stays_apart_and_names_are_plain_text():
    X, truth = known_parts()
    y = noisy(truth.sum(axis=1)).set_axis(AWKWARD[:1], axis=1)
    X = X.assign(noise=0.0).set_axis(["day", "_$x_{$", "never set"], axis=1)
    report, _ = explained(y, 24, future=X, **QUICK)
    figure = report.plot()
    figure.savefig(io.BytesIO(), dpi=30)
    whole, split = figure.axes
    assert whole.get_title() == AWKWARD[0]
    assert_same(whole.lines[0].get_ydata(), y.iloc[ROWS - 72 : ROWS, 0])
    assert_same(whole.lines[1].get_ydata(), report.forecast.iloc[:, 0], 1e-9)
    legend = [text.get_text() for text in split.get_legend().get_texts()]
    assert legend == ["day", "week", "day (covariate)", "_$x_{$", "rest"]
    assert len(report.plot(AWKWARD[0]).axes) == 2
    with pytest.raises(ValueError, match=r"`variates` must name.*got 'typo'"):
        report.plot("typo")


def test_both_estimators_explain_their_own_forecast_under_the_callers_names():
    X, truth = known_parts()
    y = noisy(truth.sum(axis=1)).assign(other=waves(len(X))["a"].to_numpy())[:ROWS]
    model = FreEformerModel(output_chunk_length=24, **QUICK)
    model.fit(ts(y), future_covariates=ts(X), verbose=False)
    swapped = ts(y[["other", "load"]])
    report = model.explain_forecast(30, swapped)
    assert list(report.forecast) == ["other", "load"]
    assert_same(report.forecast, model.predict(30, swapped).values(), 1e-5)
    assert report.parts["load", "event"].iloc[5] == pytest.approx(30, abs=2)

    y, X = y.to_period(), X.to_period()
    forecaster = FreEformerForecaster(output_chunk_length=24, verbose=False, **QUICK)
    report = forecaster.fit(y, X[:ROWS]).explain_forecast([2, 6, 30], X[ROWS:])
    pd.testing.assert_frame_equal(report.forecast, forecaster.predict([2, 6, 30], X[ROWS:]))
    assert report.parts["load", "event"].iloc[1] == pytest.approx(30, abs=2)
    report.plot().savefig(io.BytesIO(), dpi=30)


@pytest.fixture(scope="module")
def river():
    y, X = chain()
    model = FreEformerModel(48, 4, n_layers=2, random_state=0)
    return model.fit(ts(y), past_covariates=ts(X), verbose=False), y


def test_the_leaders_are_named_with_their_lags_in_the_callers_order(river):
    model, y = river
    report = model.explain_attention(ts(y[["upper", "apart", "lower"]]))
    assert list(report.leaders) == ["variate", "leader", "lag", "weight"]
    assert report.leaders.iloc[:, :3].to_numpy().tolist() == [
        ["upper", "rain", 6],
        ["lower", "upper", 4],
    ]
    assert list(report.learned_share.index) == [
        (branch, layer) for branch in ("real", "imaginary") for layer in (0, 1)
    ]
    softmax, learned, combined = (
        report.matrices["imaginary", 1, kind] for kind in ("softmax", "learned", "combined")
    )
    assert list(softmax.columns) == ["upper", "apart", "lower"]
    assert_same(softmax.sum(axis=1), 1, 1e-6)
    assert_same(learned > 0, [[1, 0, 0], [0, 1, 0], [1, 0, 1]])
    assert_same(combined, (softmax + learned).div((softmax + learned).sum(axis=1), axis=0), 1e-6)


def test_a_leader_that_is_not_given_is_not_listed(river):
    model, y = river
    report = model.explain_attention(ts(y[["apart", "lower"]]))
    assert report.leaders.empty
    assert_same(report.matrices["real", 0, "learned"] > 0, np.eye(2))


def test_the_published_network_shows_its_dense_term_for_the_chosen_columns():
    network = FreEformer(3, 16, additions=False).eval()
    inputs = Inputs(torch.randn(2, 16, 2), variates=torch.tensor([[2, 0]]))
    report = explain(network, inputs, ["c", "a"])
    logits = network.mixer.encoders[1].blocks[0].attention.learned.logits.detach()
    assert_same(report.matrices["imaginary", 0, "learned"], F.softplus(logits)[[2, 0]][:, [2, 0]])
    assert report.leaders.empty


def test_each_of_150_links_among_300_variates_shows_in_the_plot():
    values = np.random.default_rng(0).normal(size=(400, 300))
    values[2:, 150:] += 2 * values[:-2, :150]
    network, _ = fit_arrays(values, input_chunk_length=24, branches="joint", **QUICK)
    report = explain(network.eval(), Inputs(torch.tensor(values[None, -24:])), range(300))
    assert report.leaders.iloc[:, :3].to_numpy().tolist() == [[n + 150, n, 2] for n in range(150)]
    learned = report.plot().axes[1]
    cells = learned.images[0].get_array()
    assert cells.shape == (100, 100) and (np.diag(cells, -50) > 3).all()
    assert len(learned.get_yticklabels()) <= 21


def test_ranks_and_shares_of_known_matrices():
    uniform, identity = pd.DataFrame(np.full((4, 4), 0.25)), pd.DataFrame(3 * np.eye(4))
    ranks = AttentionReport(
        {("real", 0, "softmax"): uniform, ("real", 0, "learned"): identity}
    ).ranks
    assert_same(ranks.to_numpy(), [[1, 1, 0.75], [4, 4, 0.75]], 1e-6)


@pytest.mark.parametrize(
    ("options", "branches"),
    [
        ({"basis": "haar"}, ["coarse", "fine"]),
        ({"branches": "joint", "attention": "softmax"}, ["joint"]),
        ({"branches": "shared"}, ["real", "imaginary"]),
    ],
)
def test_both_estimators_give_the_same_attention(options, branches):
    X, options = waves(200, "x", seed=1), QUICK | options
    model = FreEformerModel(24, 6, **options).fit(ts(waves()), None, ts(X), verbose=False)
    darts = model.explain_attention().ranks
    trained = FreEformerForecaster(24, 6, verbose=False, **options).fit(waves(), X)
    assert list(darts.index.unique("branch")) == branches
    for report in (trained.explain_attention(), trained.explain_attention(waves(), X)):
        pd.testing.assert_frame_equal(report.ranks, darts)


def test_column_names_are_drawn_as_plain_text():
    frame = chain()[0].set_axis(AWKWARD, axis=1)
    model = FreEformerModel(24, **QUICK).fit(ts(frame), verbose=False)
    heat_maps, spectrum = model.explain_attention().plot(), plot_spectrum(frame)
    assert [label.get_text() for label in heat_maps.axes[0].get_yticklabels()] == AWKWARD
    assert heat_maps.axes[-2].get_yticklabels()[0].get_text() == "_hidden → $x_{$, lag 4"
    assert [text.get_text() for text in spectrum.axes[0].get_legend().get_texts()] == [
        *AWKWARD,
        "mean",
    ]
    for figure in (heat_maps, spectrum):
        figure.savefig(io.BytesIO(), dpi=30)


def test_the_spectrum_marks_the_periods_that_are_there():
    frame = waves(4000, period=24) + 2 * waves(4000, period=168, seed=1)
    frame.iloc[50:55] = np.nan
    marks = [float(text.get_text()) for text in plot_spectrum(ts(frame)).axes[0].texts]
    assert marks == pytest.approx([168, 24], rel=0.02)
