"""Fit, backtest beside a seasonal-naive forecast, and save a plot to quickstart.png."""

import matplotlib.pyplot as plt
from darts import TimeSeries, concatenate
from darts.metrics import wmape
from darts.models import NaiveSeasonal
from generated import sites

from freeformer_forecast import FreEformerModel

series = TimeSeries.from_dataframe(sites())
train, test = series[: -24 * 14], series[-24 * 14 :]

model = FreEformerModel(output_chunk_length=24, random_state=0).fit(train)
print(model.summary())

days = {"start": test.start_time(), "forecast_horizon": 24, "stride": 24, "last_points_only": False}
forecasts = {
    "FreEformer": concatenate(model.historical_forecasts(series, retrain=False, **days)),
    "seasonal naive": concatenate(NaiveSeasonal(24).historical_forecasts(series, **days)),
}
for name, forecast in forecasts.items():
    print(f"{name}: {wmape(test, forecast):.1f}% day-ahead error")

figure, rows = plt.subplots(series.width, sharex=True, figsize=(10, 7), layout="constrained")
for axes, column in zip(rows, series.components, strict=True):
    week = test[column][-24 * 7 :]
    axes.plot(week.time_index, week.values(), color="black", label="actual")
    for (name, forecast), style in zip(forecasts.items(), ["-", ":"], strict=True):
        axes.plot(week.time_index, forecast[column].values()[-len(week) :], style, label=name)
    axes.set_ylabel(column)
figure.legend(*rows[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
figure.savefig("quickstart.png")
print("Saved quickstart.png")
