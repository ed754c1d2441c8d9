"""The network of release 0.7.0, frozen, for models saved in formats 1 to 7.

Its names, shapes and constants define those files, so none of them may change. It imports only
torch, so that no change elsewhere can move an old model's forecast.
"""

from freeformer_forecast.legacy import outputs
from freeformer_forecast.legacy.calendar import Cycles
from freeformer_forecast.legacy.formats import LAST_FORMAT, lift, load_weights
from freeformer_forecast.legacy.network import FreEformer, Hedge

__all__ = ["LAST_FORMAT", "Cycles", "FreEformer", "Hedge", "lift", "load_weights", "outputs"]
