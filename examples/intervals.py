"""Every model has intervals, and sample paths from which totals get theirs."""

import numpy as np
from darts import TimeSeries
from generated import sites

from freeformer_forecast import FreEformerForecaster, FreEformerModel

load = sites(40)[["plant"]]

forecaster = FreEformerForecaster(random_state=0).fit(load)
print(forecaster.predict_interval([1, 2, 3], coverage=0.8).round())

model = FreEformerModel(random_state=0).fit(TimeSeries.from_dataframe(load))
totals = model.predict(24, num_samples=500).all_values().sum(axis=(0, 1))
print("Tomorrow's total, 80% interval:", np.quantile(totals, [0.1, 0.9]).round())
