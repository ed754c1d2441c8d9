"""Fit a network to arrays, with no Darts and no Lightning."""

from freeformer_forecast.training.fitting import fit, fit_arrays
from freeformer_forecast.training.summary import Summary

__all__ = ["Summary", "fit", "fit_arrays"]
