"""Data for the examples, so that none needs a download."""

import numpy as np
import pandas as pd


def sites(days=60, seed=0):
    """Hourly load at four sites of very different size, which share the weather and weekends."""
    rng = np.random.default_rng(seed)
    times = pd.date_range("2024-01-01", periods=24 * days, freq="h", name="time")
    hours = times.hour.to_numpy()[:, None]
    daily = np.sin(2 * np.pi * (hours - [8, 10, 13, 2]) / 24) + 0.4 * np.sin(4 * np.pi * hours / 24)
    weekend = (times.dayofweek >= 5)[:, None] * [-0.8, -0.5, 0.6, 0]
    weather = pd.Series(rng.normal(size=len(times))).ewm(halflife=24).mean().to_numpy()[:, None]
    load = 5 + daily + weekend + 2 * weather + 0.2 * rng.normal(size=daily.shape)
    return pd.DataFrame(load * [900, 120, 15, 0.4], times, ["plant", "office", "shop", "pump"])


def river(days=1500, seed=0):
    """Daily flow at five gauges. The town is 2 days below the hills, and the port 3 below it."""
    rng = np.random.default_rng(seed)
    times = pd.date_range("2020-01-01", periods=days, freq="D", name="time")
    rain = pd.DataFrame(rng.gamma(2, 10, (days, 5)), times).ewm(halflife=1).mean()
    town = rain[0].shift(2) + 0.2 * rain[2]
    flows = {"hills": rain[0], "moor": rain[1], "town": town}
    flows |= {"port": town.shift(3) + rain[1].shift(4) + 0.2 * rain[3], "island": rain[4]}
    return pd.DataFrame(flows).dropna()


def sales(days=730, seed=0):
    """A long table of daily units sold, with columns store, item, date, promotion and units."""
    rng = np.random.default_rng(seed)
    dates = pd.date_range("2023-01-01", periods=days, freq="D")
    stores, items = {"north": 1.0, "south": 2.0}, {"bread": 20, "honey": 1.5, "tea": 6}
    keys = pd.MultiIndex.from_product([stores, items, dates], names=["store", "item", "date"])
    table = keys.to_frame(index=False).assign(promotion=rng.random(len(keys)) < 0.06)
    fashion = pd.DataFrame(rng.normal(size=(days + 99, 6))).ewm(halflife=10).mean()[99:]
    rate = table["store"].map(stores) * table["item"].map(items) * np.exp(fashion.T.stack().array)
    rate *= (1 + 0.4 * (table["date"].dt.dayofweek >= 5)) * (1 + 0.8 * table["promotion"])
    return table.assign(units=rng.poisson(rate))
