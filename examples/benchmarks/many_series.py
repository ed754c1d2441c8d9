"""Fit and forecast many short daily series: `python many_series.py darts`, with one thread.

mlforecast needs pandas 2, and so an environment of its own. Each entrant imports only what it uses.
"""

import argparse
import resource
import time
from functools import partial

import numpy as np
import pandas as pd

ROWS, HORIZON = 100, 7
DAYS = pd.date_range("2024-01-01", periods=ROWS)


def generated(count):
    """(series, rows and horizon): weekly waves with noise and drift, at different sizes."""
    rng, shape = np.random.default_rng(0), (count, ROWS + HORIZON)
    sizes, phases = rng.uniform(5, 50, (count, 1)), rng.uniform(0, 6, (count, 1))
    waves = 0.3 * np.sin(2 * np.pi * np.arange(shape[1]) / 7 + phases)
    noise = 0.1 * rng.normal(size=shape) + 0.02 * rng.normal(size=shape).cumsum(1)
    return (sizes * (1 + waves + noise)).astype("float32")


def darts(values):
    from darts import TimeSeries

    from freeformer_forecast import FreEformerModel

    series = [TimeSeries(DAYS, one[:, None, None], copy=False) for one in values]
    model = FreEformerModel(output_chunk_length=HORIZON, random_state=0)
    return partial(model.fit, series, verbose=False), lambda: [
        one.values(copy=False) for one in model.predict(HORIZON, series)
    ]


def sktime(values):
    from freeformer_forecast import FreEformerForecaster

    y = pd.DataFrame({"y": values.ravel()}, pd.MultiIndex.from_product([range(len(values)), DAYS]))
    forecaster = FreEformerForecaster(random_state=0, verbose=False)
    return partial(forecaster.fit, y, fh=range(1, HORIZON + 1)), forecaster.predict


def mlforecast(values):
    from lightgbm import LGBMRegressor
    from mlforecast import MLForecast

    ids, days = np.repeat(np.arange(len(values)), ROWS), np.tile(DAYS, len(values))
    table = pd.DataFrame({"unique_id": ids, "ds": days, "y": values.ravel()})
    features = {"lags": [*range(1, 8), 14, 21, 28], "date_features": ["dayofweek"]}
    model = MLForecast(LGBMRegressor(n_jobs=1, verbose=-1), "D", **features)
    return partial(model.fit, table), lambda: model.predict(HORIZON).iloc[:, -1]


def main():
    entrants = {one.__name__: one for one in (darts, sktime, mlforecast)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entrant", choices=entrants)
    parser.add_argument("--series", type=int, default=50_000)
    args = parser.parse_args()
    past, future = np.split(generated(args.series), [ROWS], 1)
    fit, predict = entrants[args.entrant](past)
    started = time.perf_counter()
    fit()
    fitted = time.perf_counter()
    forecasts = predict()
    print(
        f"fit_s={fitted - started:.1f} predict_s={time.perf_counter() - fitted:.1f}",
        f"mae={np.abs(np.reshape(forecasts, future.shape) - future).mean():.3f}",
        f"peak_mb={resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}",
    )


if __name__ == "__main__":
    main()
