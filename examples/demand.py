"""From a long sales table to forecasts that add up, a fan chart (demand.png) and a stock level."""

import warnings

import matplotlib.pyplot as plt
import pandas as pd
from generated import sales
from sktime.forecasting.reconcile import ReconcilerForecaster
from sktime.transformations.hierarchical.aggregate import Aggregator

from freeformer_forecast import FreEformerForecaster

warnings.filterwarnings("ignore", "Found elements")  # The reconciler adds the totals twice.
LEAD_TIME, SERVICE_LEVEL, ORDERS = range(1, 8), 0.9, 26

# Each store's total and the grand total join the table, as "__total".
table = Aggregator().fit_transform(sales().set_index(["store", "item", "date"]).astype(float))
y, X, dates = table[["units"]], table[["promotion"]], table.index.get_level_values("date")
first, *weeks = pd.date_range(end=dates.max(), periods=ORDERS + 1, freq="7D")


def week_to(end):
    return (dates > end - pd.Timedelta(days=7)) & (dates <= end)


# Means add up to the mean of a total. Medians of counts would fall short of it.
reconciler = ReconcilerForecaster(FreEformerForecaster(point="mean", random_state=0), "mint_shrink")
reconciler.fit(y[dates <= first], X[dates <= first], fh=LEAD_TIME)
forecast = reconciler.predict(X=X[week_to(weeks[0])])
print("Next week's units:", forecast["units"].groupby(["store", "item"]).sum().round(1), sep="\n")

forecaster, shelf = reconciler.forecaster_, ("south", "bread")
bands = forecaster.predict_interval(X=X[week_to(weeks[0])], coverage=[0.5, 0.9]).loc[shelf]["units"]
figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
sold, promoted = (frame.loc[shelf].squeeze()[: weeks[0]][-35:] for frame in (y, X))
axes.plot(sold, ".-", color="grey", label="sold")
axes.plot(sold[promoted > 0], "o", color="tab:red", label="promotion")
axes.plot(forecast.loc[shelf], color="tab:blue", label="forecast")
for coverage, alpha in ((0.5, 0.35), (0.9, 0.15)):
    style = {"color": "tab:blue", "alpha": alpha, "label": f"{coverage:.0%} interval"}
    axes.fill_between(bands.index, *bands[coverage].to_numpy().T, linewidth=0, **style)
axes.set(title=", ".join(shelf), ylabel="units a day", ylim=0)
axes.legend(ncols=5, loc="lower left")
figure.autofmt_xdate()
figure.savefig("demand.png")

# A week's stock is a quantile of the paths' totals. Adding up daily quantiles would overstock.
was_enough = []
for rows in map(week_to, weeks):
    paths = forecaster.predict_samples(LEAD_TIME, X[rows], n_samples=300)["units"]
    totals = paths.groupby(["sample", "store", "item"]).sum()
    stock = totals.groupby(["store", "item"]).quantile(SERVICE_LEVEL).drop("__total", level="item")
    was_enough += list(y["units"][rows].groupby(["store", "item"]).sum()[stock.index] <= stock)
    forecaster.update(y[rows], X[rows], update_params=False)
print("Stock for the last week:", stock.round(), sep="\n")
print(f"The {SERVICE_LEVEL:.0%} stock level covered {pd.Series(was_enough).mean():.0%} of orders.")
