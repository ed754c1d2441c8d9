"""Generated data and default models that the tests share."""

import numpy as np
import pandas as pd
from darts import TimeSeries
from scipy.signal import lfilter

from freeformer_forecast import FreEformerForecaster, FreEformerModel

SEEDED = {"random_state": 0}


def waves(rows=200, columns="abc", *, seed=0, freq="h", period=12, noise=0.1):
    """Noisy sine waves, each column at its own level and phase."""
    rng = np.random.default_rng(seed)
    shifts = np.arange(len(columns))
    values = 10 + shifts + np.sin(2 * np.pi * np.arange(rows)[:, None] / period + shifts)
    index = pd.date_range("2024-01-01", periods=rows, freq=freq, name="time")
    return pd.DataFrame(values + noise * rng.normal(size=values.shape), index, list(columns))


def ringing(rows=200, columns="abc", *, seed=0):
    """Waves, and a random oscillation that no calendar explains, so that gradient descent pays."""
    shocks = np.random.default_rng([seed, 1]).normal(size=(rows, len(columns)))
    return waves(rows, columns, seed=seed, noise=0) + 0.2 * lfilter([1], [1, -1.2, 0.9], shocks, 0)


def events(rows=900, *, seed=0, share=0.03):
    """A target that jumps by 5 where a rare flag is set, and that flag."""
    y = waves(rows, "y", seed=seed)
    flag = np.random.default_rng(seed + 1).random(rows) < share
    return y + 5 * flag[:, None], pd.DataFrame({"flag": flag.astype(float)}, y.index)


def panel(frames):
    return pd.concat(frames, names=["id", "time"])


def ts(frame, **options):
    return TimeSeries.from_dataframe(frame, **options)


def model(lookback=24, horizon=6, **options):
    return FreEformerModel(lookback, horizon, **SEEDED | options)


def fitted(frame=None, lookback=24, horizon=6, fit=None, **options):
    series = ts(waves() if frame is None else frame)
    return model(lookback, horizon, **options).fit(series, verbose=False, **fit or {})


def forecaster(lookback=24, horizon=6, **options):
    return FreEformerForecaster(lookback, horizon, **SEEDED | {"verbose": False} | options)


def forecast_with(framework, frame, n=6, lookback=24, horizon=6, **options):
    """Fit on a frame and forecast a frame, through either estimator."""
    if framework == "darts":
        return fitted(frame, lookback, horizon, **options).predict(n).to_dataframe()
    return forecaster(lookback, horizon, **options).fit(frame).predict(range(1, n + 1))


def assert_same(first, second, tolerance=0.0):
    first, second = (x.all_values() if isinstance(x, TimeSeries) else x for x in (first, second))
    np.testing.assert_allclose(first, second, rtol=0, atol=tolerance, equal_nan=False)
