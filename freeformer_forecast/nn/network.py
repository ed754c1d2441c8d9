"""The whole network."""

from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.config import NetworkConfig, check_variates
from freeformer_forecast.nn.calendar import Calendar, Cycles
from freeformer_forecast.nn.covariates import (
    FutureCovariates,
    PastCovariates,
    StaticCovariates,
    zero_linear,
)
from freeformer_forecast.nn.dropout import Dropout
from freeformer_forecast.nn.effects import Known, count_terms
from freeformer_forecast.nn.gates import Gate
from freeformer_forecast.nn.hedge import Hedge, pulled
from freeformer_forecast.nn.normalisation import Frame, WindowNorm, fill_gaps
from freeformer_forecast.nn.outputs import Output
from freeformer_forecast.nn.products import Linear, linear
from freeformer_forecast.nn.spectral import SpectralMixer
from freeformer_forecast.nn.start import Start

# Adam moves every weight at about one pace, and a cycle has much further to go than the others.
CYCLE_GAIN = 10.0
# A shorter window says too little about how strong its cycles are.
GATED_LOOKBACK = 24


class FreEformer(nn.Module):
    """A Transformer over each variate's spectrum: (batch, look-back, variates) to the horizon.

    It takes raw values at any scale, with NaN for missing ones, and answers in the same units.
    docs/reference.md describes the size and form parameters, which the estimators share.

    Parameters
    ----------
    n_variates
        Columns to forecast.
    n_past_covariates, n_future_covariates, n_static_covariates
        Columns of each kind of covariate.
    output_chunk_shift
        Steps between the window's end and the forecast's start.
    cycles
        Calendar cycles to learn. ``forward`` then takes each window's ``position``.
    learn_gaps
        Also learn from where the window's gaps are. Gaps are bridged either way.
    output
        Quantiles or a distribution from ``freeformer_forecast.nn.outputs``, in place of a point.
    """

    def __init__(
        self,
        n_variates: int,
        input_chunk_length: int,
        output_chunk_length: int | None = NetworkConfig.output_chunk_length,
        *,
        d_model: int = NetworkConfig.d_model,
        n_heads: int = NetworkConfig.n_heads,
        n_layers: int = NetworkConfig.n_layers,
        d_ff: int | None = NetworkConfig.d_ff,
        embed_size: int = NetworkConfig.embed_size,
        dropout: float = NetworkConfig.dropout,
        basis: str | ArrayLike = NetworkConfig.basis,
        attention: str = NetworkConfig.attention,
        branches: str = NetworkConfig.branches,
        additions: bool = NetworkConfig.additions,
        n_past_covariates: int = 0,
        n_future_covariates: int = 0,
        n_static_covariates: int = 0,
        output_chunk_shift: int = 0,
        cycles: Cycles | None = None,
        learn_gaps: bool = False,
        output: Output | None = None,
    ) -> None:
        super().__init__()
        self.config = config = NetworkConfig.pick(locals())
        self.n_variates = n_variates = check_variates(n_variates)
        self.lookback = lookback = config.input_chunk_length
        self.horizon = horizon = config.horizon
        self.cycles = cycles
        self.hedge = Hedge()
        self.output = output or Output()
        n_outputs, context_width = self.output.n_parameters, d_model + config.head_width

        self.norm = WindowNorm(n_variates)
        self.mixer = SpectralMixer(n_variates, config)
        self.dropout = Dropout(dropout)
        self.head = Linear(config.head_width, n_outputs * horizon)
        self.linear_path = zero_linear(lookback, horizon) if additions else None
        # Future covariates bring gates of their own.
        is_gated = additions and cycles and lookback >= GATED_LOOKBACK and not n_future_covariates
        self.gate = Gate(config.head_width, 3, bias=False) if is_gated else None
        self.identity = nn.Parameter(torch.zeros(n_variates, context_width)) if additions else None
        self.gap_context = zero_linear(lookback, context_width) if learn_gaps else None

        self.calendar, n_waves = None, 0
        if cycles is not None:
            self.calendar = Calendar(cycles, lookback, output_chunk_shift, horizon)
            n_waves = self.calendar.n_features
            self.cycle_amplitudes = nn.Parameter(torch.zeros(n_variates, n_waves))
            self.phase_context = zero_linear(n_waves, context_width)

        self.start = None
        if additions:
            n_terms = count_terms(n_future_covariates, cycles)
            self.start = Start(n_variates, n_terms, config, cycles, is_full=self.output.may_hedge)

        self.past = self.future = self.static = None
        if n_past_covariates:
            self.past = PastCovariates(
                n_past_covariates, n_variates, lookback, horizon, context_width
            )
        if n_future_covariates:
            self.future = FutureCovariates(
                n_future_covariates,
                n_variates,
                lookback,
                config.head_width,
                n_outputs,
                n_waves,
                config.dropout,
            )
        if n_static_covariates:
            self.static = StaticCovariates(n_static_covariates, context_width)
        self._covariate_shapes = {
            "past_covariates": (lookback, n_past_covariates),
            "future_covariates": (lookback + horizon, n_future_covariates),
            "static_covariates": (None, n_static_covariates),
        }

    def forward(
        self,
        past_target: Tensor,
        past_covariates: Tensor | None = None,
        future_covariates: Tensor | None = None,
        static_covariates: Tensor | None = None,
        position: Tensor | None = None,
        history: Tensor | None = None,
    ) -> Tensor:
        """Forecast the horizon.

        Parameters
        ----------
        past_target : (batch, look-back, variates)
        past_covariates : (batch, look-back, columns)
        future_covariates : (batch, look-back + horizon, columns)
        static_covariates : (batch, 1 or variates, columns)
        position : (batch,)
            ``cycles.position`` of each window's last time stamp. Without it, no cycle is used.
        history : (batch, variates, 2)
            Each series' recent mean and standard deviation, for flat and empty windows.

        Returns
        -------
        (batch, horizon, variates), with a last axis of parameters if the output has several.
        """
        self._check_shapes(past_target, past_covariates, future_covariates, static_covariates)
        window, frame = self.norm(past_target, history)

        # What the calendar and the known covariates explain leaves the window and returns later.
        contexts: list[Tensor] = [] if self.identity is None else [self.identity]
        effects, waves, known = [], None, self.known(window, future_covariates, position)
        if self.calendar is not None and (phase := known.phase) is not None:
            strength = CYCLE_GAIN * self.calendar.strength(window, frame.observed)
            effects.append(self.calendar(strength * self.cycle_amplitudes, phase))
            contexts.append(self.phase_context(phase))
            waves = None if self.future is None else self.calendar.features(phase)
        if self.future is not None:
            steps = self.future(known.scores, waves)
            effects.append(steps.effects)
        known_past, known_future = (_total([pair[part] for pair in effects]) for part in (0, 1))
        residual = window if known_past is None else window - known_past
        if frame.observed is not None:
            residual = fill_gaps(residual, frame.observed)
        if self.gap_context is not None:
            gaps = torch.zeros_like(window) if frame.observed is None else ~frame.observed
            contexts.append(self.gap_context(gaps.to(window.dtype)) * self.lookback**-0.5)
        if self.static is not None:
            contexts.append(self.static(static_covariates))
        if self.past is not None:
            past_context, lagged_effect = self.past(past_covariates)
            contexts.append(past_context)

        inputs = self.norm.apply_affine(residual)
        context, for_tokens, for_head = _total(contexts), None, []
        if context is not None:
            for_tokens, *for_head = context.split([self.config.d_model, self.config.head_width], -1)
        if self.future is not None:
            response, future_context = self.future.summarise(window, steps)
            for_head.append(future_context)

        def features(values: Tensor) -> Tensor:
            return F.gelu(sum(for_head, self.mixer(values, for_tokens)))

        hidden, (trust, asymmetry, pull) = features(inputs), self.hedge
        if self.linear_path is None:
            # The published network has its dropout on the forecast itself.
            raw = self.head(hidden)
            location = self.dropout(raw[..., : self.horizon])
        else:
            hidden = self.dropout(hidden)
            if asymmetry == 1:
                raw = self.head(hidden)
            else:
                # The mirror image's forecast counts negated. Its gates count as they are.
                mirrored, share = self.dropout(features(-inputs)), (1 - asymmetry) / 2
                signed, hidden = hidden.lerp(-mirrored, share), hidden.lerp(mirrored, share)
                raw = linear(signed, self.head.weight, asymmetry * self.head.bias)
            direct = self.linear_path(inputs)
            location = raw[..., : self.horizon] + direct
            if self.gate is not None and known_future is not None:
                parts = (known_future, direct, inputs[..., -1:])
                for part, factor in zip(parts, self.gate(hidden).split(1, -1), strict=True):
                    location = torch.addcmul(location, part, factor)
        location = self.norm.undo_affine(location)
        if known_future is not None:
            location = location + known_future
        if self.past is not None:
            location = location + lagged_effect
        several = self.output.n_parameters > 1
        raw = torch.cat([location, raw[..., self.horizon :]], -1) if several else location
        raw = raw.unflatten(-1, (-1, self.horizon))
        if self.future is not None:
            raw = self.future.adjust(raw, hidden, response, residual, steps)
        if trust != 1:
            start = self._starting_location(window, frame, known).to(raw).unsqueeze(2)
            blend = start.lerp(raw[:, :, :1], trust)
            raw = torch.cat([blend, raw[:, :, 1:]], 2) if several else blend

        center, scale = frame.center.unsqueeze(-1), frame.scale.unsqueeze(-1)
        forecast = self.output(raw.mT.to(center.dtype), center, scale).transpose(1, 2)
        if several:
            return forecast
        forecast = forecast.squeeze(-1)
        return pulled(forecast.mT, past_target.mT, frame.scale, pull).mT if pull else forecast

    def parameters_of(self, *inputs: Tensor | None) -> Tensor:
        """As ``forward``, but always (batch, horizon, variates, parameters)."""
        forecast = self(*inputs)
        return forecast if self.output.n_parameters > 1 else forecast.unsqueeze(-1)

    def known(self, window: Tensor, covariates: Tensor | None, position: Tensor | None) -> Known:
        """The future covariates and the calendar of a batch of standardised windows."""
        scores = phase = None
        if self.future is not None and covariates is not None:
            scores = self.future.scores(covariates)
        if self.calendar is not None:
            if position is None:
                position = window.new_full(window.shape[:1], torch.nan)
            phase = self.calendar.phase(position)
        calendar = self.calendar if count_terms(0, self.cycles) else None
        return Known(self.lookback, scores, calendar, phase)

    def starting_forecast(
        self,
        past_target: Tensor,
        future_covariates: Tensor | None = None,
        position: Tensor | None = None,
        history: Tensor | None = None,
    ) -> Tensor:
        """The point forecast of the regression that a hedge blends in."""
        window, frame = self.norm(past_target, history)
        known = self.known(window, future_covariates, position)
        location = self._starting_location(window, frame, known).to(frame.center.dtype)
        return torch.addcmul(frame.center, location, frame.scale).mT

    def _starting_location(self, window: Tensor, frame: Frame, known: Known) -> Tensor:
        assert self.start is not None
        filled = window if frame.observed is None else fill_gaps(window, frame.observed)
        return self.start(filled, known)

    def get_extra_state(self) -> Tensor:
        # Not a buffer, since an exported or a CUDA graph cannot branch on one.
        return torch.tensor(self.hedge, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.hedge = Hedge(*state.tolist())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Up to saved format 4, there is no hedge. The linear path stands in for its own start.
        state_dict.setdefault(prefix + "_extra_state", torch.tensor(Hedge()))
        path = state_dict.get(prefix + "linear_path.weight")
        # The start is a linear map in format 5, and in 6 with covariates or a likelihood.
        shared = state_dict.pop(
            prefix + "linear_start", state_dict.get(prefix + "start.shared", path)
        )
        if self.start and shared is not None and shared.shape[1] == self.lookback:
            weights = self.start.weights_of(shared)
            state_dict.update({f"{prefix}start.{name}": weights[name] for name in weights})
        # Saved format 1 has no gate. Shut, it leaves the forecasts as they were.
        if self.gate is not None:
            state_dict.setdefault(prefix + "gate.weight", torch.zeros_like(self.gate.weight))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _check_shapes(self, *inputs: Tensor | None) -> None:
        # Training may swap in the weights of fewer variates.
        n_variates = self.norm.gain.shape[-2]
        shapes = {"past_target": (self.lookback, n_variates), **self._covariate_shapes}
        for (name, (rows, columns)), tensor in zip(shapes.items(), inputs, strict=True):
            shape = None if tensor is None else tuple(tensor.shape)
            if not columns and shape is not None:
                raise ValueError(f"The network was built without `{name}`, but got some.")
            allowed = [(rows, columns)] if rows else [(1, columns), (n_variates, columns)]
            if columns and (shape is None or shape[1:] not in allowed):
                expected = " or ".join(f"(batch, {r}, {c})" for r, c in allowed)
                raise ValueError(f"`{name}` must have shape {expected}, got {shape}.")


def _total(terms: list[Tensor]) -> Tensor | None:
    return sum(terms[1:], terms[0]) if terms else None
