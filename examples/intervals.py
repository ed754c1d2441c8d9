"""An 80% interval from each estimator."""

from darts import TimeSeries
from darts.utils.likelihood_models import QuantileRegression
from generated import sites

from freeformer_forecast import FreEformerForecaster, FreEformerModel

load = sites(40)[["plant"]]

model = FreEformerModel(96, likelihood=QuantileRegression([0.1, 0.5, 0.9]), random_state=0)
model.fit(TimeSeries.from_dataframe(load))
print(model.predict(3, predict_likelihood_parameters=True).to_dataframe().round())
print("Sampled paths:", model.predict(48, num_samples=200).all_values().shape)

forecaster = FreEformerForecaster(96, quantiles=[0.1, 0.9], random_state=0).fit(load)
print(forecaster.predict_interval([1, 2, 3], coverage=0.8).round())
