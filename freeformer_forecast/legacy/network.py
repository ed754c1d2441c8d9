"""The whole network."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.legacy.calendar import Calendar, Cycles
from freeformer_forecast.legacy.covariates import (
    GATE_GAIN,
    FutureCovariates,
    PastCovariates,
    StaticCovariates,
)
from freeformer_forecast.legacy.normalisation import WindowNorm, fill_gaps
from freeformer_forecast.legacy.outputs import Output, Poisson
from freeformer_forecast.legacy.regression import Regression
from freeformer_forecast.legacy.spectral import Attention, Block, Encoder, SpectralMixer


class Hedge(NamedTuple):
    """Three shares between 0 and 1. At their defaults, the forecast is the network's own."""

    trust: float = 1.0
    """The network's weight in a blend with the regression."""
    asymmetry: float = 1.0
    """Below 1, the forecast is averaged with that of the sign-flipped window."""
    pull: float = 0.0
    """How strongly forecasts snap to a last value that repeats."""


class FreEformer(nn.Module):
    """Takes the arguments of 0.7.0's network. It is of no use until weights are loaded."""

    def __init__(
        self,
        n_variates: int,
        input_chunk_length: int,
        output_chunk_length: int,
        *,
        d_model: int = 32,
        n_heads: int = 2,
        n_layers: int = 1,
        d_ff: int | None = None,
        embed_size: int = 1,
        dropout: float = 0.1,
        basis: object = "fourier",
        attention: str = "enhanced",
        branches: str = "separate",
        additions: bool = True,
        n_past_covariates: int = 0,
        n_future_covariates: int = 0,
        n_static_covariates: int = 0,
        output_chunk_shift: int = 0,
        cycles: Cycles | None = None,
        learn_gaps: bool = False,
        output: Output | None = None,
    ) -> None:
        super().__init__()
        self.n_variates, self.cycles, self.hedge = n_variates, cycles, Hedge()
        self.lookback = lookback = input_chunk_length
        self.horizon = horizon = output_chunk_length
        self.history_rows = lookback + 1024
        head_width = max(128, d_model)
        self.context_widths, width = [d_model, head_width], d_model + head_width
        isolation = min(0.5, 5 * dropout) if additions and n_variates > 48 else 0.0

        def block() -> Block:
            layer = Attention(n_variates, d_model, n_heads, attention == "enhanced")
            return Block(layer, d_model, d_ff or d_model, dropout, isolation)

        def encoder(n_inputs: int) -> Encoder:
            return Encoder(n_inputs, d_model, [block() for _ in range(n_layers)])

        # Saved optimisers list the parameters by position, so this order is part of the format.
        self.readout = output or Output()
        n_outputs, is_fourier = self.readout.n_parameters, str(basis) == "fourier"
        self.norm = WindowNorm(n_variates)
        self.mixer = SpectralMixer(lookback, embed_size, head_width, is_fourier, branches, encoder)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(head_width, n_outputs * horizon)
        self.linear_path = nn.Linear(lookback, horizon, bias=False) if additions else None
        is_gated = additions and cycles and lookback >= 24 and not n_future_covariates
        self.gate = nn.Linear(head_width, 3, bias=False) if is_gated else None
        self.identity = nn.Parameter(torch.zeros(n_variates, width)) if additions else None
        self.gap_context = nn.Linear(lookback, width, bias=False) if learn_gaps else None
        self.calendar = self.start = self.past = self.future = self.static = None
        n_waves = 2 * len(cycles.frequencies) if cycles else 0
        if cycles:
            self.calendar = Calendar(cycles, lookback, output_chunk_shift, horizon)
            self.cycle_amplitudes = nn.Parameter(torch.zeros(n_variates, n_waves))
            self.phase_context = nn.Linear(n_waves, width, bias=False)
        if additions:
            is_full = not isinstance(self.readout, Poisson)
            self.start = Regression(
                n_variates, lookback, horizon, n_future_covariates, cycles, is_full
            )
        if n_past_covariates:
            self.past = PastCovariates(n_past_covariates, n_variates, lookback, horizon, width)
        if n_future_covariates:
            self.future = FutureCovariates(
                n_future_covariates, n_variates, lookback, head_width, n_outputs, n_waves, dropout
            )
        if n_static_covariates:
            self.static = StaticCovariates(n_static_covariates, width)

    def forward(
        self,
        past_target: Tensor,
        past_covariates: Tensor | None = None,
        future_covariates: Tensor | None = None,
        static_covariates: Tensor | None = None,
        position: Tensor | None = None,
        history: Tensor | None = None,
    ) -> Tensor:
        """Forecast the horizon from raw values, with NaN for missing ones.

        Parameters
        ----------
        past_target : (batch, look-back, variates)
        past_covariates : (batch, look-back, columns)
        future_covariates : (batch, look-back + horizon, columns)
        static_covariates : (batch, 1 or variates, columns)
        position : (batch,)
            ``cycles.position`` of each window's last time stamp. Without it, no cycle is used.
        history : (batch, variates, 2)
            The mean and deviation of the last ``history_rows`` rows, for flat and empty windows.

        Returns
        -------
        (batch, horizon, variates), with a last axis of parameters if the output has several.
        """
        observed = ~past_target.mT.isnan()
        window, center, scale = self.norm(past_target.mT, observed, history)

        # The effect of the calendar and the future covariates leaves the window and returns later.
        effect = window.new_zeros(self.lookback + self.horizon)
        context = window.new_zeros(sum(self.context_widths))
        waves = scores = None
        if self.calendar is not None:
            unknown = window.new_full(window.shape[:1], torch.nan)
            phase = self.calendar.phase(unknown if position is None else position)
            waves, strength = self.calendar(phase), self.calendar.strength(window, observed)
            effect = effect + (10 * strength * self.cycle_amplitudes) @ waves.mT
            context = context + self.phase_context(phase)
        if self.future is not None:
            assert future_covariates is not None
            scores = self.future.scores(future_covariates)
            steps = self.future(scores, waves)
            effect = effect + self.future.effect(steps).mT
            for_head = self.future.head_context(window, steps)
            context = context + F.pad(for_head, (self.context_widths[0], 0))
        past_effect, future_effect = effect.split([self.lookback, self.horizon], -1)
        residual = fill_gaps(window - past_effect, observed)

        if self.identity is not None:
            context = context + self.identity
        if self.gap_context is not None:
            context = context + self.gap_context((~observed).to(window.dtype)) * self.lookback**-0.5
        if self.static is not None:
            context = context + self.static(static_covariates)
        lagged_effect: Tensor | float = 0.0
        if self.past is not None:
            past_context, lagged_effect = self.past(past_covariates)
            context = context + past_context

        location, spread, hidden = self._decode(residual, context, future_effect)
        raw = torch.cat([location + future_effect + lagged_effect, spread], -1)
        raw = raw.unflatten(-1, (-1, self.horizon))
        if self.future is not None:
            raw = self.future.adjust(raw, hidden, window, residual, steps)
        if self.start is not None and self.hedge.trust != 1:
            regression = self.start(fill_gaps(window, observed), scores, waves).to(raw)
            blend = regression.unsqueeze(2).lerp(raw[:, :, :1], self.hedge.trust)
            raw = torch.cat([blend, raw[:, :, 1:]], 2)

        forecast = self.readout(raw.mT.to(center.dtype), center.unsqueeze(-1), scale.unsqueeze(-1))
        if self.readout.n_parameters == 1:
            forecast = forecast.squeeze(-1)
            if self.hedge.pull:
                forecast = _snap_to_last(forecast, past_target.mT, self.hedge.pull * scale)
        return forecast.transpose(1, 2)

    def parameters_of(self, *inputs: Tensor | None) -> Tensor:
        """As ``forward``, but always (batch, horizon, variates, parameters)."""
        forecast = FreEformer.forward(self, *inputs)  # type: ignore[arg-type]
        return forecast if self.readout.n_parameters > 1 else forecast.unsqueeze(-1)

    def _decode(
        self, residual: Tensor, context: Tensor, future_effect: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The residual's forecast, the output's other parameters, and the head's hidden layer."""
        inputs = self.norm.shift + residual * self.norm.gain
        for_tokens, for_head = context.split(self.context_widths, -1)

        def features(values: Tensor) -> Tensor:
            return F.gelu(self.mixer(values, for_tokens) + for_head)

        if self.linear_path is None:
            # The published network has its dropout on the forecast itself.
            hidden = features(inputs)
            raw = self.head(hidden)
            location = self.dropout(raw[..., : self.horizon])
        else:
            hidden = self.dropout(features(inputs))
            raw = self.head(hidden)
            if share := (1 - self.hedge.asymmetry) / 2:
                # The flipped window's forecast counts negated. Its gates count as they are.
                flipped = self.dropout(features(-inputs))
                raw, hidden = raw.lerp(-self.head(flipped), share), hidden.lerp(flipped, share)
            direct = self.linear_path(inputs)
            location = raw[..., : self.horizon] + direct
            if self.gate is not None:
                a, b, c = (GATE_GAIN * self.gate(hidden)).split(1, -1)
                location = location + a * future_effect + b * direct + c * inputs[..., -1:]
        return (location - self.norm.shift) / self.norm.gain, raw[..., self.horizon :], hidden

    def get_extra_state(self) -> Tensor:
        # Not a buffer, since an exported graph cannot branch on one.
        return torch.tensor(self.hedge, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.hedge = Hedge(*state.tolist())


def _snap_to_last(forecast: Tensor, past: Tensor, scale: Tensor) -> Tensor:
    """Move forecasts onto a last value that repeats, if they are near it. Time is the last axis."""
    last, lookback = past[..., -1:], past.shape[-1]
    ages = torch.arange(lookback - 1, -1, -1, device=past.device)
    repeats = (ages.where(past != last, lookback).amin(-1, keepdim=True) - 1).clamp(min=0)
    reach = 0.5 * scale * (repeats / lookback).sqrt()
    move = forecast - last
    # A firm threshold: zero within the reach, and unchanged from three times the reach.
    return (last + 1.5 * (move - move.clamp(-reach, reach))).where(move.abs() < 3 * reach, forecast)
