"""The ridge autoregression that the network's forecast is blended with. It has no gradient."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.legacy.calendar import Cycles
from freeformer_forecast.legacy.normalisation import floored_deviation


class Regression(nn.Module):
    """Maps standardised windows (batch, variates, look-back) to the horizon.

    If ``is_full``, it also sees spikes and odd repeats of a cycle, may have weights for each
    variate, and has linear effects of the future covariates and the calendar.
    """

    shared: Tensor
    own: Tensor | None
    effects: Tensor | None

    def __init__(
        self,
        n_variates: int,
        lookback: int,
        horizon: int,
        n_covariates: int,
        cycles: Cycles | None,
        is_full: bool,
    ) -> None:
        super().__init__()
        self.lookback = lookback
        self.spike_steps = min(lookback, 168) * is_full
        periods = [p for p in cycles.whole_periods if 3 * p <= lookback] if cycles else []
        self.period = min(periods, default=0) * is_full
        n_features = lookback + self.spike_steps + self.period
        fits = n_variates * n_features * max(n_features, horizon) <= 2**23
        has_own = is_full and fits and 1 < n_variates <= 48
        self.n_covariate_terms = 3 * n_covariates if n_covariates <= 64 else 0
        self.n_waves = 2 * len(cycles.frequencies) if cycles and cycles.step >= 1 else 0
        n_terms = (self.n_covariate_terms + self.n_waves) * is_full
        own = torch.zeros(n_variates, n_features, horizon) if has_own else None
        self.register_buffer("shared", torch.zeros(horizon, n_features))
        self.register_buffer("own", own)
        self.register_buffer("effects", torch.zeros(n_variates, n_terms) if n_terms else None)

    def forward(self, window: Tensor, scores: Tensor | None, waves: Tensor | None) -> Tensor:
        """``scores`` and ``waves`` are (batch, look-back + horizon, columns)."""
        if self.effects is None:
            return self._autoregress(window)
        parts = []
        if scores is not None and self.n_covariate_terms:
            scores = scores / floored_deviation(scores[:, : self.lookback])
            previous = torch.cat([scores[:, :1], scores[:, :-1]], 1)
            terms = torch.cat([scores, scores.abs(), previous], -1)
            parts.append(self.effects[:, : self.n_covariate_terms] @ terms.mT)
        if waves is not None and self.n_waves:
            varies = window.amax(-1, keepdim=True) > 0
            parts.append(varies * (self.effects[:, self.n_covariate_terms :] @ waves.mT))
        effect = sum(parts[1:], parts[0])
        effect = effect - effect[..., : self.lookback].mean(-1, keepdim=True)
        past, future = effect[..., : self.lookback], effect[..., self.lookback :]
        return self._autoregress(window - past) + future

    def _autoregress(self, window: Tensor) -> Tensor:
        parts = [window]
        if self.spike_steps:
            parts.append(F.softshrink(window[..., -self.spike_steps :], 1.5))
        if self.period:
            count = min(self.lookback // self.period, 7)
            repeats = window[..., -count * self.period :].unflatten(-1, (count, -1))
            repeats = repeats - repeats.mean(-1, keepdim=True)
            midrange = (repeats.amax(-2) + repeats.amin(-2)) / 2
            parts.append(4 * (repeats.mean(-2) - midrange))
        features = torch.cat(parts, -1)
        forecast = F.linear(features, self.shared)
        if self.own is None:
            return forecast
        return forecast + (features.transpose(0, 1) @ self.own).transpose(0, 1)
