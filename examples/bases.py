"""The same model over other bases, and over a matrix of your own."""

import numpy as np
from darts import TimeSeries
from darts.metrics import wmape
from generated import sites

from freeformer_forecast import FreEformerModel

series = TimeSeries.from_dataframe(sites(30))
differences = np.eye(48) - np.eye(48, k=-1)

for name, basis in {
    "fourier": "fourier",
    "db4": "db4",
    "legendre": "legendre",
    "own": differences,
}.items():
    model = FreEformerModel(48, basis=basis, random_state=0).fit(series[:-120], verbose=False)
    error = model.backtest(
        series, start=series.time_index[-120], forecast_horizon=12, retrain=False, metric=wmape
    )
    print(f"{name}: {error:.2f}%")
