"""Write the current format's models and forecasts. Run it once, when the format changes.

PYTHONPATH=tests python tests/saved_models/write.py [FOLDER]

Each holds the decoder's weights, of about 1 MB, so there are only two.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from darts.utils.likelihood_models import QuantileRegression
from synthetic import ts, waves

from freeformer_forecast import FreEformerForecaster, FreEformerModel
from freeformer_forecast.version import FORMAT_VERSION

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / f"format_{FORMAT_VERSION}"
folder.mkdir()
small = {"d_model": 4, "random_state": 0}

# With a cycle, a leader, both kinds of covariate in use, a gap and a spike.
rng = np.random.default_rng(0)
y, X = waves(400, "ab"), waves(404, "pf", seed=1, noise=1)
walk = rng.normal(size=403).cumsum() / 3
y["a"] += walk[3:] + 2 * X["f"][:400]
y["b"] += walk[:-3] + X["p"].shift(2).bfill()[:400]
y.iloc[-3, 0], y.iloc[-20, 1] = np.nan, 1e3
likelihood = QuantileRegression([0.1, 0.5, 0.9])
darts = FreEformerModel(48, 2, likelihood=likelihood, work_dir="logs", model_name="saved", **small)
series = ts(y, static_covariates=pd.Series({"size": 1.0}))
darts.fit(series, ts(X[["p"]]), ts(X[["f"]]), verbose=False).save(folder / "darts.pt")
np.savetxt(folder / "darts.txt", darts.predict(2, predict_likelihood_parameters=True).values())

zone = {"tz": "Europe/Berlin"}
y, X = waves(100, "ab").tz_localize(**zone), waves(104, "pf", seed=1).tz_localize(**zone)
sktime = FreEformerForecaster(8, 2, basis="haar", **small)
sktime.fit(y, (X > 10.5).astype({"f": "category"}))
sktime.model_.work_dir = "logs"
sktime.save(folder / "sktime")
np.savetxt(folder / "sktime.txt", sktime.predict(4))
