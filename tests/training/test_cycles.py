import numpy as np
import pandas as pd
import pytest
import torch
from pandas.tseries.frequencies import to_offset
from synthetic import ts

from freeformer_forecast import FreEformerModel
from freeformer_forecast.darts.tables import seconds_since_1970
from freeformer_forecast.training.cycles import clock_of, find_cycles
from freeformer_forecast.training.windows import Table


@pytest.mark.parametrize(
    "freq", ["s", "10min", "h", "D", "2D", "B", "W", "MS", "ME", "BME", "QE", "QS"]
)
@pytest.mark.parametrize("start", ["1901-03-04", "2024-01-01"])
def test_each_row_is_one_step_on_its_clock(freq, start):
    times = pd.date_range(start, periods=400, freq=freq)
    steps = clock_of(times.freq).position(torch.from_numpy(seconds_since_1970(times.values)))
    np.testing.assert_allclose(steps.diff(), 1, atol=1e-5)


def found_in(values, freq="h"):
    return find_cycles([Table(values, np.arange(1))], clock_of(to_offset(freq)))


def test_a_daily_wave_is_found_under_noise():
    noise = np.random.default_rng(0).normal(size=(2000, 3))
    cycles = found_in(noise + np.sin(2 * np.pi * np.arange(2000) / 24)[:, None])
    assert cycles.frequencies == pytest.approx((1 / 24,))


@pytest.mark.parametrize("freq", ["10min", "h", "D", "B", "W", "MS"])
def test_random_walks_get_no_cycle(freq):
    assert found_in(np.random.default_rng(0).normal(size=(2000, 8)).cumsum(0), freq) is None


@pytest.mark.parametrize(("freq", "week"), [("D", 7), ("B", 5)])
@pytest.mark.parametrize("seed", range(3))
def test_a_faint_year_is_found_behind_noise_and_a_strong_week(freq, week, seed):
    year = 365.2425 * week / 7
    steps = np.arange(4 * year + 2)[:, None]
    noise = np.random.default_rng(seed).normal(size=(len(steps), 3))
    values = noise + 10 * (steps % week < 2) + 0.6 * np.sin(2 * np.pi * steps / year)
    assert min(found_in(values, freq).frequencies) == pytest.approx(1 / year)


def test_a_dip_between_christmas_and_new_year_is_forecast():
    days = pd.date_range("2019-01-01", "2024-01-10")
    is_closed = (days.month == 12) & (days.day > 23)
    noise = np.random.default_rng(0).normal(0, 0.1, len(days))
    y = pd.DataFrame({"y": 2.0 * (days.dayofweek < 5) - is_closed + noise}, days)
    trained = FreEformerModel(28, 21, random_state=0).fit(ts(y[:"2023-12-15"]), verbose=False)
    errors = (trained.predict(21).to_dataframe() - y).abs()["y"]
    assert errors["2023-12-26":"2023-12-29"].mean() < 0.3 and errors[:"2023-12-20"].mean() < 0.2
