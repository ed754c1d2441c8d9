"""Missing values need no filling, even a sensor that has been silent for five days."""

import numpy as np
from darts import TimeSeries
from generated import sites

from freeformer_forecast import FreEformerModel

complete = sites()
history = complete[:-24].mask(np.random.default_rng(0).random((len(complete) - 24, 4)) < 0.2)
history.iloc[300:420, 1] = history.iloc[-120:, 1] = np.nan

model = FreEformerModel(random_state=0).fit(TimeSeries.from_dataframe(history))
errors = (model.predict(24).to_dataframe() - complete[-24:]).abs().mean() / complete.mean()
print("Error as a share of the mean:", errors.round(3).to_dict())
