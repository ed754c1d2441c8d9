"""FreEformer in plain torch."""

from freeformer_forecast.nn.attention import EnhancedAttention
from freeformer_forecast.nn.network import FreEformer

__all__ = ["EnhancedAttention", "FreEformer"]
