"""See what the attention does, and what periods the data has."""

from freeformer_forecast.diagnostics.attention import AttentionReport, explain
from freeformer_forecast.diagnostics.spectrum import plot_spectrum

__all__ = ["AttentionReport", "explain", "plot_spectrum"]
