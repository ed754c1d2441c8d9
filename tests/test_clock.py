import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas import offsets
from pandas.tseries.frequencies import to_offset

from freeformer_forecast.clock import Clock

HOLIDAYS = ["2024-03-29", "2024-04-01", "2024-04-02", "2024-05-01"]
EVEN = [
    *map(to_offset, ["15min", "h", "7h", "D", "3D", "W-WED", "B", "2B", "bh", "3bh", "SMS", "SME"]),
    *map(to_offset, ["MS", "ME", "BME", "QS", "BQE", "YE", "WOM-3FRI", "LWOM-SAT", "SMS-27"]),
    offsets.CDay(weekmask="Mon Tue Wed Thu Fri Sat"),
    offsets.CDay(weekmask="Tue Thu Sun"),
    offsets.CustomBusinessHour(
        start=["08:30", "14:00"], end=["12:30", "17:00"], weekmask="0111110"
    ),
    offsets.BusinessHour(start="22:00", end="06:00"),
    offsets.FY5253Quarter(weekday=5, startingMonth=1, variation="last"),
    offsets.FY5253(weekday=5, startingMonth=1),
    pd.DateOffset(months=1),
]
SKIPPING = [
    offsets.CDay(holidays=HOLIDAYS),
    offsets.CDay(2, holidays=HOLIDAYS, weekmask="1111111"),
    offsets.CustomBusinessHour(holidays=HOLIDAYS),
]
ZONES = [None, "Europe/Berlin", "America/Santiago", "Australia/Lord_Howe", "-03:30"]


def rows_and_seconds(clock, offset, start):
    """Naive stamps as the clock takes them, and their true seconds since 1970."""
    rows = pd.date_range(start, periods=60, freq=offset, unit="s")
    zone = "UTC" if clock.takes_utc else clock.zone
    zoned = rows.tz_localize(zone, ambiguous=np.ones(60, bool), nonexistent="shift_forward")
    return rows, torch.tensor(zoned.asi8)


@pytest.mark.parametrize("offset", EVEN, ids=str)
def test_rows_are_one_apart_and_the_clock_survives_json(offset):
    clock = Clock.of(offset)
    for start in ("1969-11-16 09:00", "2024-02-16 09:00"):
        rows = pd.date_range(start, periods=200, freq=offset)
        np.testing.assert_allclose(np.diff(clock.positions(rows)), 1, atol=1e-6)
    assert Clock(**json.loads(json.dumps(asdict(clock)))) == clock


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    offset=st.sampled_from(EVEN + SKIPPING),
    zone=st.sampled_from(ZONES),
    start=st.sampled_from(["2024-03-27 10:00", "2024-03-30", "2023-09-02", "2024-10-26"]),
)
def test_true_seconds_give_the_positions_of_the_rows(offset, zone, start):
    clock = Clock.of(offset, zone)
    rows, seconds = rows_and_seconds(clock, offset, start)
    expected = clock.positions(rows)
    for last in (1, 25):
        got = clock.positions_from_seconds(seconds[[last]], torch.arange(60) - last)
        np.testing.assert_allclose(got[0], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("days", [19_723, 19_729.5]), ("business_days", [14_087, 14_093.5]), ("months", [648, 648])],
)
def test_saved_models_keep_their_numbers(unit, expected):
    stamps = pd.DatetimeIndex(["2024-01-01 00:00", "2024-01-07 12:00"])
    assert (2 * Clock(unit, 2.0).positions(stamps)).tolist() == expected


def test_hours_follow_the_wall_clock_and_holidays_keep_the_weekday():
    hours = pd.date_range("2024-03-01", "2024-11-01", freq="h", tz="Europe/Berlin")
    positions = Clock.of(hours.freq, "Europe/Berlin").positions(hours.tz_convert(None))
    np.testing.assert_array_equal(positions.round() % 24, hours.hour)
    days = pd.date_range("2024-03-01", periods=60, freq=SKIPPING[0])
    assert len(set((Clock.of(days.freq).positions(days) - days.weekday) % 5)) == 1


def test_periods_equal_clocks_and_refusals():
    def of(name):
        return Clock.of(to_offset(name))

    assert of("bh").periods == pytest.approx({"day": 8, "week": 40, "year": 2087.1})
    assert of("W").periods.keys() == {"year"} and of("YS").periods == {}
    assert of("W") == of("7D") and of("24h") == of("D") and of("3MS") == of("QS")
    assert Clock.of(SKIPPING[0]) == of("B") == Clock("business_days", 1)
    assert Clock.of(1) is None and Clock.of(offsets.Easter()) is None
    with pytest.raises(ValueError, match="no time zone"):
        Clock("days", 1, "Europe/Berln")


def test_onnx_gives_the_same_positions(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    clocks = [Clock.of(to_offset("5min"), "Europe/Berlin"), Clock.of(SKIPPING[2], "+05:30")]
    clocks += [Clock.of(to_offset(name)) for name in ("SMS", "ME")]

    class Positions(torch.nn.Module):
        def forward(self, last_time):
            steps = torch.arange(-30, 30)
            return torch.stack([clock.positions_from_seconds(last_time, steps) for clock in clocks])

    seconds = torch.tensor([1_711_846_500, 1_729_990_800, -86_400])
    torch.onnx.export(
        Positions().eval(),
        (seconds[:2],),
        tmp_path / "clock.onnx",
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    session = onnxruntime.InferenceSession(tmp_path / "clock.onnx")
    (exported,) = session.run(None, {"last_time": seconds.numpy()})
    np.testing.assert_allclose(exported, Positions()(seconds), rtol=0, atol=1e-6)
