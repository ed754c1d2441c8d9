"""Models that releases up to 0.7.0 saved, in formats 1 to 7.

`network` and the modules that it imports are 0.7.0's network, frozen. Their shapes and constants
define those files, and they import only torch, so no change elsewhere can move an old forecast.

`adapter` puts that network behind today's interface. It, `training` and `attention` register
their own versions of the `functools.singledispatch` functions that the estimators call.
"""

from freeformer_forecast.legacy import attention, outputs, training  # noqa: F401
from freeformer_forecast.legacy.adapter import OldNetwork
from freeformer_forecast.legacy.calendar import Cycles
from freeformer_forecast.legacy.formats import LAST_FORMAT, lift, load_weights
from freeformer_forecast.legacy.network import FreEformer, Hedge
from freeformer_forecast.legacy.upgrade import upgrade_checkpoint, upgrade_forecaster, upgrade_state

__all__ = [
    "LAST_FORMAT",
    "Cycles",
    "FreEformer",
    "Hedge",
    "OldNetwork",
    "lift",
    "load_weights",
    "outputs",
    "upgrade_checkpoint",
    "upgrade_forecaster",
    "upgrade_state",
]
