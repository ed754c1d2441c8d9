"""The regression that a hedge blends the network with."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.config import NARROW_VARIATES, NetworkConfig
from freeformer_forecast.nn.calendar import Cycles
from freeformer_forecast.nn.effects import Known
from freeformer_forecast.nn.products import linear

# In the window's deviations.
SPIKE_FROM = 1.5
SPIKE_STEPS = 168
# Among fewer repeats of a cycle, none stands out as odd.
REPEATS = (3, 7)
# These features are small, and the ridge penalty would mute them.
ODD_REPEAT_GAIN = 4.0
MAX_OWN_WEIGHTS = 2**23


class Start(nn.Module):
    """Maps standardised windows (batch, variates, look-back) to the horizon. It is never trained.

    If ``is_full``, it also sees what a median would ignore and a linear map cannot: spikes, and
    odd repeats of a cycle. A few variates then get weights of their own, on top of the shared ones.
    The linear ``effects`` of what is known ahead leave the window, and return in the forecast.
    """

    shared: Tensor
    own: Tensor | None
    effects: Tensor | None

    def __init__(
        self,
        n_variates: int,
        n_terms: int,
        config: NetworkConfig,
        cycles: Cycles | None,
        *,
        is_full: bool,
    ) -> None:
        super().__init__()
        lookback, horizon = config.input_chunk_length, config.horizon
        self.spike_steps = min(lookback, SPIKE_STEPS) * is_full
        fitting = [p for p in cycles.whole_periods if REPEATS[0] * p <= lookback] if cycles else []
        self.period = min(fitting, default=0) * is_full
        n_features = lookback + self.spike_steps + self.period
        self.register_buffer("shared", torch.zeros(horizon, n_features))
        # Fitting them takes a features × features matrix for each variate.
        fits = n_variates * n_features * max(n_features, horizon) <= MAX_OWN_WEIGHTS
        has_own = is_full and fits and 1 < n_variates <= NARROW_VARIATES
        own = torch.zeros(n_variates, n_features, horizon) if has_own else None
        self.register_buffer("own", own)
        effects = torch.zeros(n_variates, n_terms) if is_full and n_terms else None
        self.register_buffer("effects", effects)

    def features(self, window: Tensor) -> Tensor:
        """The window, followed by whatever else the regression sees."""
        parts = [window]
        if self.spike_steps:
            parts.append(F.softshrink(window[..., -self.spike_steps :], SPIKE_FROM))
        if self.period:
            count = min(window.shape[-1] // self.period, REPEATS[1])
            repeats = window[..., -count * self.period :].unflatten(-1, (count, -1))
            # Along the first axis, torch finds the extremes many times as fast.
            repeats = (repeats - repeats.mean(-1, keepdim=True)).movedim(-2, 0).contiguous()
            midrange = (repeats.amax(0) + repeats.amin(0)) / 2
            parts.append(ODD_REPEAT_GAIN * (repeats.mean(0) - midrange))
        return torch.cat(parts, -1)

    def forward(self, window: Tensor, known: Known) -> Tensor:
        if self.effects is None:
            return self._continued(window)
        past, future = known.effect(self.effects, window)
        return self._continued(window - past) + future

    def _continued(self, window: Tensor) -> Tensor:
        features = self.features(window)
        forecast = linear(features, self.shared)
        if self.own is None:
            return forecast
        return forecast + (features.transpose(0, 1) @ self.own).transpose(0, 1)

    def weights_of(self, weight: Tensor) -> dict[str, Tensor]:
        """The ``state_dict`` with which this is the linear map (horizon, look-back)."""
        zeros = {name: torch.zeros_like(buffer) for name, buffer in self.named_buffers()}
        return zeros | {"shared": F.pad(weight, (0, self.shared.shape[1] - weight.shape[1]))}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Saved format 6 has no effects.
        if self.effects is not None:
            state_dict.setdefault(prefix + "effects", torch.zeros_like(self.effects))
        super()._load_from_state_dict(state_dict, prefix, *rest)
