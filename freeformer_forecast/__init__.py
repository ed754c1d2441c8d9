"""FreEformer for Darts, sktime and plain torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from freeformer_forecast.config import PAPER
from freeformer_forecast.version import __version__

if TYPE_CHECKING:
    from freeformer_forecast.darts import FreEformerModel
    from freeformer_forecast.diagnostics import AttentionReport, ForecastReport, plot_spectrum
    from freeformer_forecast.retrofit import enhance_attention
    from freeformer_forecast.sktime import FreEformerForecaster
    from freeformer_forecast.training import Summary

__all__ = [
    "PAPER",
    "AttentionReport",
    "ForecastReport",
    "FreEformerForecaster",
    "FreEformerModel",
    "Summary",
    "__version__",
    "enhance_attention",
    "plot_spectrum",
]

# Imported on first use, so that the plain network loads neither Darts nor sktime.
_HOMES = {
    "AttentionReport": "diagnostics",
    "ForecastReport": "diagnostics",
    "FreEformerForecaster": "sktime",
    "FreEformerModel": "darts",
    "Summary": "training",
    "enhance_attention": "retrofit",
    "plot_spectrum": "diagnostics",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
