import numpy as np
import pandas as pd
import pytest
import torch
from pandas.tseries.frequencies import to_offset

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


def found_in(values):
    return find_cycles([Table(values, np.arange(1))], clock_of(to_offset("h")))


def test_a_daily_wave_is_found_under_noise():
    noise = np.random.default_rng(0).normal(size=(2000, 3))
    cycles = found_in(noise + np.sin(2 * np.pi * np.arange(2000) / 24)[:, None])
    assert cycles.frequencies == pytest.approx((1 / 24,))


def test_random_walks_get_no_cycle():
    assert found_in(np.random.default_rng(0).normal(size=(2000, 8)).cumsum(0)) is None
