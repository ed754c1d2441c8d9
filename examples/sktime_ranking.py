"""Rank FreEformer against sktime's forecasters with `evaluate`.

python sktime_ranking.py [ETTh1.csv]
"""

import sys
import warnings

import numpy as np
import pandas as pd
from generated import sites
from sktime.forecasting.ltsf import (
    LTSFDLinearForecaster,
    LTSFLinearForecaster,
    LTSFNLinearForecaster,
)
from sktime.forecasting.model_evaluation import evaluate
from sktime.forecasting.naive import NaiveForecaster
from sktime.forecasting.theta import ThetaForecaster
from sktime.performance_metrics.forecasting import MeanAbsoluteError
from sktime.split import ExpandingWindowSplitter

from freeformer_forecast import FreEformerForecaster

LOOKBACK, HORIZON = 96, 24

if len(sys.argv) > 1:
    y, n_folds = pd.read_csv(sys.argv[1], index_col=0, parse_dates=True).to_period("h"), 30
else:
    y, n_folds = sites(30).to_period("h"), 3
train_rows = len(y) - n_folds * HORIZON
# The LTSF forecasters need scaling, and it gives each column the same weight in the score.
y = (y - y[:train_rows].mean()) / y[:train_rows].std()

linear = {"seq_len": LOOKBACK, "pred_len": HORIZON, "num_epochs": 10, "batch_size": 32, "lr": 1e-3}
# The networks train once. The others are cheap enough to refit on every fold.
contestants = {
    "FreEformer": (FreEformerForecaster(random_state=0), "no-update_params"),
    "LTSF linear": (LTSFLinearForecaster(**linear), "no-update_params"),
    "LTSF DLinear": (LTSFDLinearForecaster(**linear), "no-update_params"),
    "LTSF NLinear": (LTSFNLinearForecaster(**linear), "no-update_params"),
    "seasonal naive": (NaiveForecaster(sp=24), "refit"),
    # Theta's seasonal adjustment is multiplicative, so it needs positive values.
    "theta": (ThetaForecaster(sp=24), "refit"),
}
cv = ExpandingWindowSplitter(np.arange(1, HORIZON + 1), train_rows, step_length=HORIZON)
warnings.simplefilter("ignore")
rows = {}
for name, (forecaster, strategy) in contestants.items():
    data = y - y.min() + 1 if name == "theta" else y
    folds = evaluate(
        forecaster, cv, data, strategy=strategy, scoring=MeanAbsoluteError(), error_score="raise"
    )
    seconds = folds["fit_time"].sum() + folds["pred_time"].sum()
    rows[name] = {"MAE": folds["test_MeanAbsoluteError"].mean(), "seconds": seconds}
print(pd.DataFrame(rows).T.sort_values("MAE").round(3))
