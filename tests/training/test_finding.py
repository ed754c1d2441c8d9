"""What a fit finds in the data: periods, cycles, leaders and covariates."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter

from freeformer_forecast.training import fit_arrays


def found(values, freq=None, horizon=6, **options):
    times = freq and pd.date_range("2020-01-06", periods=len(values), freq=freq)
    options = {"effort": "quick", "random_state": 0, "output_chunk_length": horizon} | options
    return fit_arrays(values, times=times, **options)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def wave(rows, period):
    return np.sin(2 * np.pi * np.arange(rows) / period)


@pytest.mark.parametrize(
    ("period", "freq", "expected"),
    [(24, "h", [24, 168]), (56, "15min", [56]), (17, None, [17]), (12, "MS", [12])],
)
def test_the_period_is_the_clocks_unless_the_values_have_another(period, freq, expected):
    _, summary = found(wave(1500, period) + noise(1500) / 4, freq)
    assert summary.periods[: len(expected)] == expected
    assert summary.lookback >= 4 * summary.periods[-1]


@pytest.mark.parametrize("freq", ["h", "D", "W", "MS"])
def test_random_walks_seldom_get_a_cycle(freq):
    cycles = [found(noise(800, seed=seed).cumsum(), freq)[1].cycles for seed in range(8)]
    assert sum(map(bool, cycles)) <= 1


def test_a_strong_week_does_not_hide_the_year():
    _, summary = found(5 * wave(1500, 7) + wave(1500, 365.25) + noise(1500) / 4, "D")
    assert list(summary.cycles) == ["week", "year"]


def test_the_calendar_forecasts_what_a_short_look_back_cannot_see():
    values = 10 * (np.arange(1206) % 24 < 3) + noise(1206) / 4
    network, _ = found(values[:1200], "h", input_chunk_length=4, effort="standard")
    position = network.cycles.position(
        torch.tensor([int(pd.Timestamp("2020-02-24 23:00").timestamp())])
    )
    forecast = network(torch.tensor(values[None, 1196:1200, None]), position=position)
    np.testing.assert_allclose(forecast.detach().flatten(), [10, 10, 10, 0, 0, 0], atol=1.5)


@pytest.mark.parametrize("persistence", [0, 0.9, 1])
def test_leaders_are_found_with_their_lags_and_used(persistence):
    leaders = lfilter([1], [1, -persistence], noise(1100, 20), axis=0)
    lags = 3 + np.arange(20) % 6
    followers = np.column_stack([np.roll(leaders[:, n], lag) for n, lag in enumerate(lags)])
    values = np.hstack([leaders, 5 * followers + noise(1100, 20, seed=1) / 2])[10:]
    network, _ = found(values[:900], horizon=3, input_chunk_length=48)
    assert network.columns["leaders"][20:, 0].tolist() == list(range(1, 21))
    assert network.columns["lags"][20:, 0].tolist() == lags.tolist()
    windows = torch.tensor(values[900:]).unfold(0, 51, 5).mT
    errors = (network(windows[:, :48]) - windows[:, 48:]).detach()[..., 20:]
    # Without its leader, a follower's squared error would be at least 25.
    assert errors.square().mean() < 5


@pytest.mark.parametrize("persistence", [0, 0.95])
def test_chance_correlations_among_300_columns_make_few_leaders(persistence):
    _, summary = found(lfilter([1], [1, -persistence], noise(600, 300), axis=0))
    assert summary.leaders <= 2


def test_one_covariate_among_hundreds_is_found_and_the_rest_ignored():
    known = noise(600, 300)
    _, summary = found(50 + 3 * known[:, 217] + noise(600, seed=1), future_covariates=known)
    assert (summary.covariates_used, summary.effect) == ([217], "additive")
    assert summary.held_out_error < 0.4 * summary.seasonal_naive_error


def test_a_curved_effect_is_learned():
    known = noise(1500)
    options = {"future_covariates": known, "effort": "standard", "input_chunk_length": 24}
    _, summary = found(3 * np.abs(known) + noise(1500, seed=1) / 10 - 1, **options)
    assert summary.held_out_error < 0.15 * summary.seasonal_naive_error
