from functools import partial

import numpy as np
import pandas as pd
import pytest
import synthetic
from hypothesis import given, settings
from hypothesis import strategies as st
from sktime.forecasting.base import ForecastingHorizon
from synthetic import waves

from freeformer_forecast.clock import Clock
from freeformer_forecast.sktime.inference import find_timeline

# The stamps do not depend on training.
forecaster = partial(synthetic.forecaster, effort="quick")

HOLIDAYS = pd.offsets.CustomBusinessDay(holidays=["2024-01-15", "2024-03-27"])
SIX_DAYS = pd.offsets.CustomBusinessDay(weekmask="Mon Tue Wed Thu Fri Sat")
FISCAL = pd.offsets.FY5253Quarter(weekday=5, startingMonth=1, variation="nearest")


def shop(step, start="2024-03-04", saturday_until=17):
    """Open from 9 to 5, Monday to Saturday."""
    stamps = pd.date_range(start, periods=3000, freq=step)
    closes = np.where(stamps.weekday == 5, saturday_until, 17)
    return stamps[(stamps.hour >= 9) & (stamps.hour < closes) & (stamps.weekday < 6)]


def in_zone(wall, zone):
    return wall.tz_localize(zone, ambiguous=np.ones(len(wall), bool), nonexistent="shift_forward")


INDEXES = {
    "hours": pd.date_range("2024-01-01", periods=72, freq="h"),
    "days": pd.date_range("2024-01-01 09:30", periods=72, freq="D"),
    "weeks": pd.date_range("2024-01-01", periods=72, freq="W"),
    "business days": pd.bdate_range("2024-01-01", periods=72),
    "month ends": pd.date_range("2019-01-01", periods=72, freq="ME"),
    "mid-months": pd.date_range("2019-01-15", periods=72, freq=pd.DateOffset(months=1)),
    "quarter starts": pd.date_range("2000-01-01", periods=72, freq="QS"),
    "year ends": pd.date_range("1950-01-01", periods=72, freq="YE"),
    "milliseconds": pd.date_range("2024-01-01", periods=72, freq="250ms"),
    "month periods": pd.period_range("2019-01", periods=72, freq="M"),
    "week periods": pd.period_range("2019-01-01", periods=72, freq="W"),
    "two-hour periods": pd.period_range("2019-01-01", periods=72, freq="2h"),
    "range": pd.RangeIndex(72),
    "integers in fives": pd.Index(np.arange(-20, 340, 5)),
    "hours into summer time": pd.date_range(
        "2024-03-28 12:00", periods=72, freq="h", tz="Europe/Berlin"
    ),
    "hours into winter time": pd.date_range(
        "2024-10-24 12:00", periods=72, freq="h", tz="Europe/Berlin"
    ),
    "hours after the change": pd.date_range("2024-10-26", periods=72, freq="h", tz="Europe/Berlin"),
    "days into summer time": pd.date_range("2024-01-27", periods=72, freq="D", tz="Europe/Berlin"),
    "UTC days in a zone": pd.date_range("2024-02-20", periods=72, freq="24h", tz="UTC").tz_convert(
        "Europe/Berlin"
    ),
    "holidays": pd.date_range("2024-01-01", periods=72, freq=HOLIDAYS),
    "six-day weeks": pd.date_range("2024-01-01", periods=72, freq=SIX_DAYS),
    "office hours": pd.date_range("2024-03-25 09:00", periods=72, freq="bh", tz="Europe/Berlin"),
    "half-hours in a shop": shop("30min")[:72],
    "half-months": pd.date_range("2015", periods=72, freq="SMS"),
    "fiscal quarters": pd.date_range("2008", periods=72, freq=FISCAL),
    "a skipped midnight": in_zone(pd.date_range(end="2023-09-15", periods=72), "America/Santiago"),
    "a repeated midnight": in_zone(pd.date_range(end="2023-11-17", periods=72), "America/Havana"),
}
INFERABLE = sorted(INDEXES.keys() - {"holidays"})


def series_on(index):
    return pd.Series(waves(len(index), "a")["a"].to_numpy(), index.rename("when"), name=7)


@pytest.mark.parametrize("name", INDEXES)
def test_the_index_continues_for_every_kind_of_horizon(name):
    y = series_on(INDEXES[name])
    trained = forecaster(12, 4).fit(y[:60] if y.index.dtype.kind != "i" else y.iloc[:60])
    whole = trained.predict(range(1, 13))
    pd.testing.assert_index_equal(whole.index, y.index[60:])
    assert whole.name == 7 and trained.cutoff[0] == y.index[59]
    gapped = [1, 4, 11]
    absolute = ForecastingHorizon(y.index[60:][gapped], is_relative=False)
    for fh in ([step + 1 for step in gapped], absolute):
        pd.testing.assert_series_equal(trained.predict(fh), whole.iloc[gapped], check_freq=False)
    for fh in ([-30, 0, 2], ForecastingHorizon(y.index[[29, 59, 61]], is_relative=False)):
        assert list(trained.predict(fh).index) == list(y.index[[29, 59, 61]])
    trained.update(y.iloc[60:61], update_params=False)
    assert trained.predict([1]).index[0] == y.index[61]


@pytest.mark.parametrize("name", INFERABLE)
def test_missing_rows_are_missing_values(name):
    y = series_on(INDEXES[name])
    kept = ~np.isin(np.arange(72), [1, 20, 21, 66, 70])
    with_nan, without_rows = (
        forecaster(12, 4, calendar=False).fit(x).predict(5) for x in (y.where(kept), y[kept])
    )
    pd.testing.assert_series_equal(without_rows, with_nan, check_freq=False)


@settings(derandomize=True, deadline=None)
@given(name=st.sampled_from(INFERABLE), dropped=st.sets(st.integers(1, 70), max_size=12))
def test_the_grid_is_found_with_no_freq_and_any_few_rows_missing(name, dropped):
    full = INDEXES[name]
    index = pd.Index(list(full.delete(list(dropped))))
    timeline = find_timeline(index)
    plain = timeline.to_plain(index, "y")
    assert list(timeline.from_plain(timeline.between(plain[0], plain[-1], 72, "y"))) == list(full)


STEPS = [
    *["20min", "h", "D", "W-TUE", "B", "bh", "SMS", "SME-10", "ME", "WOM-2WED"],
    SIX_DAYS,
    pd.offsets.CustomBusinessDay(weekmask="Mon Wed Fri"),
    pd.offsets.CustomBusinessHour(start=["08:30", "14:30"], end=["12:30", "17:30"]),
    FISCAL,
]


@settings(derandomize=True, deadline=None, max_examples=120)
@given(
    step=st.sampled_from([*STEPS, "short Saturdays"]),
    zone=st.sampled_from([None, "Europe/Berlin", "America/Santiago", "America/Havana", "+05:30"]),
    start=st.sampled_from(["2003-03-28", "2003-10-09"]),
    lost=st.sets(st.integers(1, 108), max_size=4),
)
def test_any_pattern_continues_in_any_zone_with_rows_lost(step, zone, start, lost):
    if step in ("20min", "h"):
        full = pd.date_range(f"{start} 12:00", periods=150, freq=step, tz=zone)
    elif step == "short Saturdays":
        full = in_zone(shop("h", start, saturday_until=13)[:400], zone)
    else:
        hour = 9 if step == "bh" else 0
        full = in_zone(pd.date_range(f"{start} {hour}:00", periods=130, freq=step), zone)
    index = pd.DatetimeIndex(full[:-20].delete(list(lost)), freq=None)
    timeline = find_timeline(index)
    grid = timeline.starting(timeline.to_plain(index, "y")[0], len(full))
    assert list(timeline.from_plain(grid)) == list(full)
    if clock := Clock.of(timeline.step, timeline.zone_name):
        positions = clock.positions(grid)
        if step in ("20min", "h"):
            wall = (full.hour * 60 + full.minute) * clock.periods["day"] / 1440
            np.testing.assert_allclose(
                (positions + 0.25) % clock.periods["day"], wall + 0.25, 0, 1e-5
            )
        else:
            np.testing.assert_allclose(np.diff(positions), 1)


@pytest.mark.parametrize(
    ("zone", "name"),
    [(None, None), ("Asia/Tokyo", "Asia/Tokyo"), ("-03:30", "-03:30"), ("UTC", "+00:00")],
)
def test_the_zone_is_named_for_the_clock(zone, name):
    assert find_timeline(pd.date_range("2024", periods=3, freq="h", tz=zone)).zone_name == name


def test_one_outage_is_no_closure():
    hours = pd.date_range("2024-01-01", periods=240, freq="h")
    assert find_timeline(hours[hours.day != 4]).step == pd.offsets.Hour()


@pytest.mark.parametrize("other", ["weeks", "six-day weeks"])
def test_an_instance_with_its_own_frequency_is_named(other):
    daily = series_on(pd.date_range("2024-01-01", periods=90)).to_frame()
    with pytest.raises(ValueError, match="instance 'odd'"):
        forecaster(12, 4).fit(
            pd.concat({"daily": daily, "odd": series_on(INDEXES[other]).to_frame()})
        )
    gappy = pd.concat({"daily": daily, "gappy": daily.drop(daily.index[[3, 4, 20, 50, 61]])})
    assert len(forecaster(12, 4).fit(gappy).predict([1])) == 2


def test_a_horizon_in_steps_of_another_frequency_is_refused():
    trained = forecaster(12, 4).fit(series_on(INDEXES["month periods"]))
    assert len(trained.predict(ForecastingHorizon([1, 2], freq=trained.cutoff))) == 2
    with pytest.raises(ValueError, match="steps of W"):
        trained.predict(ForecastingHorizon([1, 2], freq="W"))


@pytest.mark.parametrize("name", ["six-day weeks", "office hours", "half-hours in a shop"])
def test_covariates_may_cover_the_closed_times(name):
    index = INDEXES[name]
    every = pd.date_range(index[0], index[-1], freq=index[1] - index[0])
    X, y = series_on(every).to_frame("x"), series_on(pd.DatetimeIndex(index, freq=None))
    forecast = forecaster(12, 4).fit(y[:60], X).predict(range(1, 13), X)
    assert list(forecast.index) == list(index[60:])


@pytest.mark.parametrize("dtype", ["timestamp[us, tz=Europe/Berlin]", "timestamp[ns]", "date32"])
def test_arrow_stamps_work(dtype):
    pytest.importorskip("pyarrow")
    index = pd.date_range("2024-02-01", periods=72, tz="Europe/Berlin" if "tz" in dtype else None)
    y = series_on(index.astype(f"{dtype}[pyarrow]"))
    trained = forecaster(12, 4).fit(y.iloc[:60]).update(y.iloc[60:70], update_params=False)
    assert list(trained.predict(y.index[70:]).index) == list(index[70:])


@pytest.mark.parametrize("name", ["half-hours in a shop", "fiscal quarters", "a skipped midnight"])
def test_update_predict_moves_along_any_calendar(name):
    y = series_on(INDEXES[name])
    trained = forecaster(12, 4).fit(y[:60], fh=[1])
    assert list(trained.update_predict(y[60:], update_params=False).index) == list(y.index[61:])


def test_remembered_data_keeps_every_row():
    y = waves(1300)
    trained = forecaster().set_config(remember_data=True).fit(y[:100])
    assert len(trained.update(y[100:], update_params=False)._y) == len(y)


def test_a_nested_panel_may_have_text_labels():
    cells = [series_on(pd.RangeIndex(60)) + level for level in (100, 0)]
    nested = pd.DataFrame({"sales": pd.Series(cells, ["south", "north"], dtype=object)})
    forecast = forecaster(12, 4).fit(nested).predict([1, 2])["sales"]
    assert forecast["south"].mean() > 50 > forecast["north"].mean()


def test_a_horizon_may_be_durations_or_stamps_in_another_zone():
    y = series_on(INDEXES["hours into winter time"])
    trained = forecaster(12, 4).fit(y[:60])
    expected = trained.predict([2, 9])
    assert trained.predict(pd.to_timedelta([2, 9], "h")).equals(expected)
    assert trained.predict(expected.index.tz_convert("Asia/Tokyo")).equals(expected)


def test_unsorted_rows_are_sorted():
    y = waves()
    assert forecaster().fit(y[::-1]).predict(3).equals(forecaster().fit(y).predict(3))


def with_stamp(row, stamp):
    y = waves()
    return y.set_axis(y.index.delete(row).insert(row, pd.Timestamp(stamp)))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (with_stamp(5, "2024-01-01 04:00"), "2024-01-01 04:00:00 more than once"),
        (with_stamp(5, "2024-01-01 05:30"), "stamp 2024-01-01 05:30:00, which is off"),
        (with_stamp(199, "2024-01-09 07:10"), "stamp 2024-01-09 07:10:00, which is off"),
        (with_stamp(199, "2204-01-09"), "200 rows between.*2204"),
        (with_stamp(5, None), "Row 5 .* no time stamp"),
        (waves().rename(index=str), "pandas.to_datetime"),
        (waves().set_axis(pd.to_timedelta(range(200), "h")), "time stamps, periods or integers"),
        (waves()[:0], "no rows"),
    ],
)
def test_a_bad_stamp_is_named(y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        forecaster().fit(y)


def test_a_horizon_off_the_grid_is_refused():
    trained = forecaster().fit(waves(), fh=[1, 2])
    with pytest.raises(ValueError, match="2024-01-09 09:30:00, which is off"):
        trained.predict(pd.DatetimeIndex(["2024-01-09 09:30"]))
