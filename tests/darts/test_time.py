import numpy as np
import pandas as pd
import pytest
from darts import TimeSeries
from synthetic import assert_same, fitted, model, ts, waves


def office(zone, start, end):
    """Load that follows the wall clock, stamped in UTC."""
    hours = pd.date_range(start, end, freq="h", tz=zone)
    noise = 2 * np.random.default_rng(0).normal(size=len(hours))
    load = 10 + 90 * ((hours.hour >= 8) & (hours.hour < 17)) + noise
    return pd.DataFrame({"load": load}, hours.tz_convert("UTC").tz_localize(None))


@pytest.mark.parametrize(
    ("zone", "change"), [("Europe/Berlin", "2024-03-31"), ("America/New_York", "2024-11-03")]
)
def test_cycles_follow_the_wall_clock_from_the_day_that_it_changes(zone, change):
    day = pd.Timestamp(change)
    frame = office(zone, day - pd.Timedelta(days=60), day + pd.Timedelta(hours=23))
    trained = fitted(frame[:-24], 72, 24, time_zone=zone, effort="quick")
    assert_same(trained.predict(24).values(), frame[-24:], 30)


@pytest.mark.parametrize(("zone", "error"), [("Berlin", ValueError), (1, TypeError)])
def test_an_unknown_zone_is_refused(zone, error):
    with pytest.raises(error, match="Europe/Berlin"):
        model(time_zone=zone)


@pytest.mark.parametrize("other", [TimeSeries.from_values(waves().to_numpy()), ts(waves(freq="D"))])
def test_cycles_need_the_clock_that_they_were_learned_on(other):
    with pytest.raises(ValueError, match=r"time steps.*`calendar=False`"):
        fitted(effort="quick").predict(6, other)
    plain = fitted(effort="quick", calendar=False)
    assert_same(plain.predict(6, other), plain.predict(6))


def test_a_later_fit_on_another_clock_does_without_the_cycles(caplog):
    daily = waves(206, freq="D", period=7)
    trained = fitted().fit(ts(daily[:200]), verbose=False)
    assert "without the cycles" in caplog.text
    assert_same(trained.predict(6).values(), daily[200:], 0.5)


def test_series_on_different_clocks_train_together_and_keep_their_dates():
    frames = [waves(106, freq=freq) for freq in ("h", "W")]
    series = [ts(frame[:100]) for frame in frames]
    forecasts = model(effort="quick").fit(series, verbose=False).predict(6, series)
    for forecast, frame in zip(forecasts, frames, strict=True):
        assert forecast.time_index.equals(frame.index[100:])


@pytest.mark.parametrize(
    "freq",
    [
        pd.offsets.FY5253Quarter(weekday=5, startingMonth=1, variation="nearest"),
        pd.offsets.FY5253(weekday=5, startingMonth=1, variation="last"),
        pd.offsets.CDay(weekmask="Mon Tue Wed Thu Fri Sat", holidays=["2024-03-11"]),
        pd.offsets.BusinessHour(),
        pd.offsets.SemiMonthBegin(),
    ],
    ids=lambda freq: type(freq).__name__,
)
@pytest.mark.parametrize("n", [1, 5])
def test_uneven_offsets_continue(freq, n):
    frame = waves(65, "a", freq=freq, period=4)
    known = ts(waves(65, "f", freq=freq, seed=1))
    trained = model(12, 4, effort="quick").fit(ts(frame[:60]), None, known, verbose=False)
    forecast = trained.predict(n)
    assert forecast.time_index.equals(frame.index[60 : 60 + n])
    assert forecast == trained.predict(5)[:n]
