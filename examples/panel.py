"""One model for many series of different length and size, and then for a new one."""

import pandas as pd
from generated import sites

from freeformer_forecast import FreEformerForecaster

meters = {f"meter {n}": 10.0**n * sites(12 + 4 * n, seed=n)[["office"]] for n in range(5)}
panel = pd.concat(meters, names=["meter", "time"])

forecaster = FreEformerForecaster(random_state=0).pretrain(panel, fh=range(1, 13))
print(forecaster.fit(panel).predict([1, 12]).round())

two_days = sites(2, seed=9)["office"]
print(forecaster.fit(two_days).predict([1, 12]).round())
