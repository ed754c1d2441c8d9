"""A 256-number embedding for each step carries a signal, and costs no attention token."""

import numpy as np
from darts import TimeSeries
from darts.metrics import mae

from freeformer_forecast import FreEformerModel

rng = np.random.default_rng(0)
# Eight topics of each day's news, mixed into the embedding. One of them moves demand.
topics = rng.normal(size=(2000, 8))
embedding = topics @ rng.normal(size=(8, 256)) + rng.normal(size=(2000, 256))
demand = 50 + 5 * np.sin(2 * np.pi * np.arange(2000) / 7) + 4 * topics[:, 0] + rng.normal(size=2000)
series, news = TimeSeries.from_values(demand), TimeSeries.from_values(embedding.astype("float32"))

for name, known in {"without the embedding": None, "with the embedding": news}.items():
    model = FreEformerModel(14, 3, random_state=0).fit(series[:1600], future_covariates=known)
    error = model.backtest(series, start=1600, forecast_horizon=3, retrain=False, metric=mae)
    print(f"MAE {name}: {error:.2f}")
