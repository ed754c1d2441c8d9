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
