"""Export a model to load.onnx, with recent rows in recent.npz for onnx_forecast.py."""

import numpy as np
from darts import TimeSeries
from generated import sites

from freeformer_forecast import FreEformerModel

load = sites()
model = FreEformerModel(random_state=0).fit(TimeSeries.from_dataframe(load))
model.to_onnx("load.onnx")
recent = load[-model.summary().lookback :]
np.savez("recent.npz", values=recent, times=recent.index)
print("First step:", model.predict(1).values()[0].round(2))
