"""Write the current format's models and forecasts. Run it once, when the format changes.

PYTHONPATH=tests python tests/saved_models/write.py
"""

from pathlib import Path

import numpy as np
import pandas as pd
from darts.utils.likelihood_models import QuantileRegression
from synthetic import forecaster, model, ts, waves

from freeformer_forecast import FreEformerModel
from freeformer_forecast.darts.formats import FORMAT_VERSION
from freeformer_forecast.nn.hedge import Hedge

folder = Path(__file__).parent / f"format_{FORMAT_VERSION}"
folder.mkdir()
y, X = waves(100, "ab"), waves(104, "pf", seed=1)
y.iloc[-3, 0] = np.nan

darts = model(
    8,
    2,
    d_model=4,
    likelihood=QuantileRegression([0.1, 0.5, 0.9]),
    work_dir="logs",
    model_name="saved",
)
darts.fit(
    ts(y, static_covariates=pd.Series({"size": 1.0})), ts(X[["p"]]), ts(X[["f"]]), verbose=False
)
darts.save(folder / "darts.pt")
np.savetxt(folder / "darts.txt", darts.predict(2, predict_likelihood_parameters=True).values())

hedged = FreEformerModel(72, 48, d_model=4, random_state=0, work_dir="logs", model_name="saved")
resting = waves(400, "ab").clip(lower=10)[:-4]
hedged.fit(ts(resting), verbose=False).save(folder / "hedged.pt")
np.savetxt(folder / "hedged.txt", hedged.predict(48).values())

driven = FreEformerModel(8, 2, d_model=4, random_state=0, work_dir="logs", model_name="saved")
known = waves(202, "f", freq="D", period=7, noise=1).assign(time=np.arange(202))
driven.fit(
    ts(known[["f"]][:200] + waves(200, "f", seed=1, freq="D", period=7)),
    ts(known),
    ts(known),
    verbose=False,
)
driven.network.hedge = Hedge(trust=0.6)
driven.save(folder / "driven.pt")
np.savetxt(folder / "driven.txt", driven.predict(2).values())

zone = {"tz": "Europe/Berlin"}
sktime = forecaster(8, 2, d_model=4, basis="haar")
sktime.fit(y.tz_localize(**zone), (X > 10.5).astype({"f": "category"}).tz_localize(**zone))
sktime.model_.work_dir = "logs"
sktime.save(folder / "sktime")
np.savetxt(folder / "sktime.txt", sktime.predict(4))
