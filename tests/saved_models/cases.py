"""Open the models that manifest.json lists, and forecast with them through the public API.

A case has a ``format``, a ``kind``, a ``path``, and a ``record``: a JSON file with its ``inputs``,
and the ``forecasts`` that the release which saved it gave, by their number of steps.
"""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import sktime.base
from darts import TimeSeries

from freeformer_forecast import FreEformerModel

HERE = Path(__file__).parent
CASES = json.loads((HERE / "manifest.json").read_text())


def record_of(case):
    return json.loads((HERE / case["record"]).read_text())


def open_model(case):
    """A run is copied to ./runs, where it writes its checkpoints if it resumes."""
    path = HERE / case["path"]
    if case["kind"] == "run":
        shutil.copytree(path, Path("runs") / path.name, dirs_exist_ok=True)
        return FreEformerModel.load_from_checkpoint(path.name, "runs", best=False)
    if case["kind"] == "pickle":
        return pickle.loads(path.read_bytes())
    return sktime.base.load(path) if case["kind"] == "sktime" else FreEformerModel.load(path)


def darts_inputs(record):
    """The keyword arguments of ``predict``: a list of series for each."""
    return {name: [_series(**one) for one in group] for name, group in record["inputs"].items()}


def _series(start, freq, columns, static=None):
    frame = pd.DataFrame(columns, dtype=float)
    frame.index = pd.date_range(start, periods=len(frame), freq=freq)
    return TimeSeries.from_dataframe(frame, static_covariates=static and pd.Series(static))


def forecast(case, model, record, n):
    """Darts: (series, n, columns or parameters). sktime: (rows, columns or quantiles)."""
    if case["kind"] != "sktime":
        parameters = {"predict_likelihood_parameters": model.likelihood is not None}
        forecasts = model.predict(n, **darts_inputs(record), **parameters)
        return np.stack([one.values() for one in forecasts])
    fh = list(range(1, n + 1))
    if model.quantiles is None:
        return model.predict(fh).to_numpy()
    return model.predict_quantiles(fh, alpha=model.quantiles).to_numpy()
