"""FreEformer as an sktime forecaster."""

from freeformer_forecast.sktime.forecaster import FreEformerForecaster

__all__ = ["FreEformerForecaster"]
