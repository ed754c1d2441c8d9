"""See what makes up a forecast, what the attention does, and what periods the data has."""

from freeformer_forecast.diagnostics.attention import AttentionReport, explain
from freeformer_forecast.diagnostics.forecast import ForecastReport
from freeformer_forecast.diagnostics.parts import explain_forecast
from freeformer_forecast.diagnostics.spectrum import plot_spectrum

__all__ = ["AttentionReport", "ForecastReport", "explain", "explain_forecast", "plot_spectrum"]
