import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sktime.forecasting.base import ForecastingHorizon
from synthetic import assert_same, forecaster, waves

from freeformer_forecast.sktime.timeline import find_timeline

HOLIDAYS = pd.offsets.CustomBusinessDay(holidays=["2024-01-15", "2024-03-27"])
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


@given(name=st.sampled_from(INFERABLE), dropped=st.sets(st.integers(1, 70), max_size=12))
def test_the_grid_is_found_with_no_freq_and_any_few_rows_missing(name, dropped):
    full = INDEXES[name]
    index = pd.Index(list(full.delete(list(dropped))))
    timeline = find_timeline(index)
    plain = timeline.to_plain(index, "y")
    assert list(timeline.from_plain(timeline.between(plain[0], plain[-1], 72, "y"))) == list(full)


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


def test_a_horizon_off_the_grid_or_in_the_past_is_refused():
    trained = forecaster().fit(waves(), fh=[1, 2])
    with pytest.raises(NotImplementedError, match="in-sample"):
        trained.predict([0, 1])
    assert_same(trained.predict(), trained.predict([1, 2]))
    with pytest.raises(ValueError, match="2024-01-09 09:30:00, which is off"):
        trained.predict(pd.DatetimeIndex(["2024-01-09 09:30"]))
