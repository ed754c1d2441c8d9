import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Callback
from synthetic import assert_same, ts, waves

from freeformer_forecast import FreEformerModel
from freeformer_forecast.config import NetworkConfig
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.calendar import Cycles
from freeformer_forecast.nn.hedge import Hedge
from freeformer_forecast.nn.start import Start
from freeformer_forecast.training.ridge import Rows, Sums

BRIEFLY = {"random_state": 0, "pl_trainer_kwargs": {"limit_train_batches": 1}}


@given(st.integers(1, 3), st.integers(2, 6), st.integers(1, 4), st.integers(1, 29))
def test_sums_taken_in_parts_give_each_groups_weighted_least_squares(groups, width, horizon, cut):
    torch.manual_seed(0)
    x, y, w = torch.randn(groups, 30, width), torch.randn(groups, 30, horizon), torch.rand(30, 1)
    rows = Rows(x, y, w.expand_as(y))
    parts = (Rows(*(part[:, where] for part in rows)) for where in (slice(cut), slice(cut, None)))
    sums, expected = Sums.total(map(Sums.of, parts)), torch.linalg.lstsq(x * w**0.5, y * w**0.5)[0]
    assert_same(sums.solve(0, width), expected, 1e-3)
    given_part = torch.randn(1, width, horizon)
    assert_same(sums.left_by(given_part).solve(0, width), expected - given_part, 1e-3)


@given(st.integers(2, 700), st.integers(1, 3), st.integers(1, 2_000))
def test_collinear_windows_are_fitted_even_with_no_penalty(lookback, rank, count):
    torch.manual_seed(0)
    curves = torch.linspace(-1, 1, lookback) ** torch.arange(1, rank + 1)[:, None]
    x = (1 + 0.01 * torch.randn(1, count, rank)) @ curves
    y = x[..., -1:]
    assert_same(x @ Sums.of(Rows(x, y, torch.ones_like(y))).solve(0, lookback), y, 0.01)


def test_a_smooth_trend_is_followed_with_a_long_look_back():
    steps = np.arange(3_048.0)
    frame = pd.DataFrame({"line": steps, "curve": steps**2})
    trained = FreEformerModel(720, 48, **BRIEFLY).fit(ts(frame[:3_000]), verbose=False)
    np.testing.assert_allclose(trained.predict(48).values(), frame[3_000:], rtol=0.005)


@pytest.mark.parametrize(
    ("cycles", "lookback", "period"),
    [
        (Cycles("days", 1 / 24, (1 / 168, 1 / 24, 2 / 24)), 512, 24),
        (Cycles("days", 1 / 24, (1 / 24, 2 / 24)), 71, 0),
        (Cycles("days", 1 / 24, (1 / 168,)), 504, 168),
        (Cycles("days", 5 / 24, (5 / 24,)), 96, 0),
        (Cycles("days", 1, (1 / 7, 1 / 365.2425)), 21, 7),
        (Cycles("business_days", 1, (1 / 5,)), 21, 5),
        (Cycles("months", 3, (1 / 4,)), 12, 4),
    ],
)
def test_repeats_are_compared_over_the_shortest_whole_cycle_that_fits(cycles, lookback, period):
    assert Start(1, 0, NetworkConfig(lookback), cycles, is_full=True).period == period


@pytest.mark.parametrize(
    ("arguments", "has_own"),
    [((48, 96, 96), True), ((49, 96, 96), False), ((1, 96, 96), False), ((48, 96, 2_000), False)],
)
def test_only_a_few_variates_of_modest_size_get_their_own_weights(arguments, has_own):
    assert (FreEformer(*arguments).start.own is not None) == has_own


def errors(frame, rows, lookback, horizon, truth):
    """Mean absolute errors after ``rows``: the start's, and that of the plain ridge regression."""
    trained = FreEformerModel(lookback, horizon, optimizer_kwargs={"lr": 1e-12}, **BRIEFLY)
    trained.fit(ts(frame[:rows]), val_series=ts(frame[rows:]), verbose=False)
    past, future = (torch.tensor(x.values[rows:]).float() for x in (frame, truth))
    windows = past[:-horizon].unfold(0, lookback, 1).mT
    targets, network = future[lookback:].unfold(0, horizon, 1).mT, trained.network
    refined = (network.starting_forecast(windows) - targets).abs().mean()
    network.start.load_state_dict(network.start.weights_of(network.linear_path.weight.cpu()))
    return refined, (network.starting_forecast(windows) - targets).abs().mean()


def test_the_start_sees_past_spikes():
    clean, rng = waves(3_000, "a", period=24, noise=0), np.random.default_rng(0)
    spiky = clean + (rng.random(clean.shape) < 0.03) * rng.normal(0, 4, clean.shape)
    refined, plain = errors(spiky, 2_500, 96, 24, clean)
    assert refined < 0.8 * plain


def test_the_start_tells_a_persistent_variate_from_a_noisy_one():
    noise = np.random.default_rng(0).normal(size=(3_000, 2))
    frame = pd.DataFrame({"walk": noise[:, 0].cumsum(), "noise": noise[:, 1]})
    refined, plain = errors(frame, 2_500, 24, 2, frame)
    assert refined < 0.98 * plain


def with_covariates(y, known, rows):
    trained = FreEformerModel(24, 6, optimizer_kwargs={"lr": 1e-12}, **BRIEFLY)
    return trained.fit(ts(y[:rows]), future_covariates=ts(known), verbose=False).network


def test_the_start_finds_linear_v_shaped_and_delayed_effects_despite_gaps():
    rng = np.random.default_rng(0)
    known = pd.DataFrame(rng.normal(size=(700, 3)), columns=list("fgh"))
    clean = pd.DataFrame({"a": 3 * known["f"], "b": known["g"].abs(), "c": -known["h"].shift()})[1:]
    y = clean + 0.05 * rng.normal(size=clean.shape)
    network = with_covariates(y.mask(rng.random(y.shape) < 0.03), known, 500)
    windows, future = (
        torch.tensor(x.values[-180:]).float().unfold(0, 30, 1).mT for x in (clean, known)
    )
    errors = network.starting_forecast(windows[:, :24], future) - windows[:, 24:]
    assert (errors.abs().mean((0, 1)) < 0.25 * windows.std((0, 1))).all()


def test_the_start_knows_a_year_that_its_look_back_cannot_show():
    clean = waves(1_500, "a", freq="D", period=365.2425 / 12, noise=0)
    y = clean + np.random.default_rng(0).normal(0, 0.5, clean.shape)
    trained = FreEformerModel(7, 14, optimizer_kwargs={"lr": 1e-12}, **BRIEFLY)
    network = trained.fit(ts(y[:1_200]), verbose=False).network

    def error():
        options = {"start": y.index[1_200], "forecast_horizon": 14, "retrain": False}
        forecasts = trained.historical_forecasts(ts(y), **options).to_dataframe()
        return (forecasts - clean).abs().mean().item()

    network.hedge = Hedge(trust=0)
    with_calendar = error()
    network.start.effects.zero_()
    assert with_calendar < 0.5 * error()


@pytest.mark.parametrize("seed", range(3))
def test_unrelated_random_walks_get_no_effect(seed):
    walks = pd.DataFrame(np.random.default_rng(seed).normal(size=(600, 4)).cumsum(0))
    walks = walks.rename(columns=str)
    assert with_covariates(walks[["0"]], walks.iloc[:, 1:], 590).start.effects.abs().max() < 0.15


@pytest.mark.parametrize(("count", "has_effects"), [(0, False), (64, True), (65, False)])
def test_only_a_bounded_number_of_covariates_get_effects(count, has_effects):
    assert (FreEformer(2, 8, n_future_covariates=count).start.effects is not None) == has_effects


class Starts(Callback):
    def __init__(self):
        self.seen = []

    def on_validation_start(self, trainer, module):
        self.seen.append((module.selection.search.refit_from, module.network.start.shared.clone()))

    def on_train_end(self, trainer, module):
        self.for_intervals = module.selection.weights_before_refit["start.shared"]


def test_held_out_rows_reach_the_start_with_the_refit_and_not_before():
    def starts(frame):
        watch = Starts()
        options = {"callbacks": [watch], "limit_train_batches": 1}
        FreEformerModel(24, 6, calendar=False, pl_trainer_kwargs=options).fit(
            ts(frame), verbose=False
        )
        searched = [start for refit, start in watch.seen if refit is None][-1]
        assert watch.for_intervals.equal(searched.cpu())
        return searched, watch.seen[-1][1]

    frame = waves(600)
    turned = frame.copy()
    turned.iloc[-40:] = frame.iloc[-40:].values[::-1]
    (search, final), (other_search, other_final) = starts(frame), starts(turned)
    assert_same(search.cpu(), other_search.cpu(), 1e-4)
    assert (final - other_final).abs().max() > 1e-2
