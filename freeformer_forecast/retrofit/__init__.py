"""Enhanced attention for other models."""

from freeformer_forecast.retrofit.enhance import enhance_attention

__all__ = ["enhance_attention"]
