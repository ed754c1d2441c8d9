"""What do the weather and a holiday add to tomorrow's load? The plot is saved to parts.png."""

import numpy as np
import pandas as pd

from freeformer_forecast import FreEformerForecaster

rng = np.random.default_rng(0)
hours = pd.date_range("2024-01-01", periods=24 * 120, freq="h")
weather = pd.Series(rng.normal(size=len(hours)), hours).ewm(halflife=12).mean()
X = pd.DataFrame({"temperature": 8 + 25 * weather, "holiday": hours.dayofyear % 15 == 0})
load = 900 - 120 * np.cos(2 * np.pi * hours.hour / 24) - 60 * (hours.dayofweek >= 5)
load = load - 10 * X["temperature"] - 150 * X["holiday"] + rng.normal(0, 10, len(hours))

forecaster = FreEformerForecaster(random_state=0).fit(load[:-24].rename("load"), X[:-24])
report = forecaster.explain_forecast(range(1, 25), X[-24:])
print(report.parts["load"][::4].round())
report.plot().savefig("parts.png")
