"""Export a model to load.onnx, with recent rows in recent.npz for onnx_forecast.py."""

import numpy as np
from darts import TimeSeries
from generated import sites

from freeformer_forecast import FreEformerModel

load = sites()
model = FreEformerModel(96, random_state=0).fit(TimeSeries.from_dataframe(load))
model.to_onnx("load.onnx")
np.savez("recent.npz", values=load[-96:], times=load.index[-96:])
print("First step:", model.predict(1).values()[0].round(2))
