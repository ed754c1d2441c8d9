"""Forecast with only numpy and onnxruntime. Run onnx_export.py first."""

import timeit

import numpy as np
import onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession("load.onnx", options)
recent = np.load("recent.npz")
inputs = {
    "past_target": recent["values"][None],
    "last_time": recent["times"][-1:].astype("datetime64[s]").astype(np.int64),
}

(forecast,) = session.run(None, inputs)
print("First step:", forecast[0, 0].round(2))
seconds = np.median(timeit.repeat(lambda: session.run(None, inputs), number=1, repeat=500))
print(f"One forecast takes {1000 * seconds:.2f} ms")
