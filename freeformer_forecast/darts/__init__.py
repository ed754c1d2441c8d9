"""FreEformer as a Darts model."""

from freeformer_forecast.darts.model import FreEformerModel

__all__ = ["FreEformerModel"]
