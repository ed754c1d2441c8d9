"""A promotion that is known in advance moves the forecast on its own day."""

import numpy as np
import pandas as pd

from freeformer_forecast import FreEformerForecaster

rng = np.random.default_rng(0)
days = pd.date_range("2022-01-01", periods=1007, freq="D")
X = pd.DataFrame(
    {"promotion": rng.random(1007) < 0.04, "sky": rng.choice(["sun", "rain"], 1007)}, days
)
sales = 100 + 20 * (days.dayofweek >= 5) + 60 * X["promotion"] - 15 * (X["sky"] == "rain")
sales += rng.normal(0, 4, 1007)

forecaster = FreEformerForecaster(random_state=0).fit(sales[:1000], X[:1000], fh=range(1, 8))

next_week = X[1000:].assign(promotion=False)
usual = forecaster.predict(X=next_week)
promoted = forecaster.predict(X=next_week.assign(promotion=np.arange(7) == 3))
print(pd.DataFrame({"usual": usual, "with a promotion on day 4": promoted}).round())
