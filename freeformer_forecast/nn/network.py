"""The whole network."""

from dataclasses import asdict, fields
from functools import cache
from importlib.resources import files
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from safetensors.torch import load
from torch import Tensor, nn

from freeformer_forecast.config import Bounds, NetworkConfig, check_count, check_variates
from freeformer_forecast.nn.bounds import limits
from freeformer_forecast.nn.calendar import Calendar, Cycles
from freeformer_forecast.nn.calibration import Calibration
from freeformer_forecast.nn.columns import ColumnTable
from freeformer_forecast.nn.context import Context
from freeformer_forecast.nn.covariates import Past, Standardiser
from freeformer_forecast.nn.decoder import Head, Trunk, interpolation
from freeformer_forecast.nn.dropout import Dropout
from freeformer_forecast.nn.exogenous import Exogenous
from freeformer_forecast.nn.features import Describer
from freeformer_forecast.nn.forecast import Forecast, Spread
from freeformer_forecast.nn.gates import Gates, NoGates
from freeformer_forecast.nn.inputs import Inputs
from freeformer_forecast.nn.leaders import Leaders, NoLeaders
from freeformer_forecast.nn.outputs import Output
from freeformer_forecast.nn.products import silent
from freeformer_forecast.nn.published import Activation, DenseHead, NoDescriber
from freeformer_forecast.nn.scaling import PublishedNorm, RobustNorm
from freeformer_forecast.nn.spectral import SpectralMixer
from freeformer_forecast.tuning import Tuning


@cache
def starting_weights() -> dict[str, Tensor]:
    return load(files(__package__).joinpath("pretrained.safetensors").read_bytes())


class FreEformer(nn.Module):
    """A Transformer over each variate's spectrum: (batch, look-back, variates) to the horizon.

    It takes raw values at any scale, with NaN for missing ones, and answers in the same units.
    `freeformer_forecast.training.fit_arrays` builds one for your data and fits it.

    Parameters
    ----------
    n_variates
        Columns to forecast.
    input_chunk_length, output_chunk_length
        Steps to look back, and to forecast. The second defaults to a quarter of the first.
    d_model, n_heads, n_layers, d_ff, embed_size, dropout
        The spectral encoders' token width, heads, blocks, feed-forward width, extension length
        and dropout rate.
    basis, attention, branches, additions, pretrained, point, bounds
        As in `FreEformerModel`.
    n_past_covariates, n_future_covariates, n_static_covariates
        Columns of each kind of covariate.
    output_chunk_shift
        Steps between the window's end and the forecast's start.
    periods
        A short and a long period in steps, such as (24, 168), whose repeats the decoder weighs.
    cycles
        Calendar cycles to learn. ``forward`` then takes each window's ``position``.
    learn_gaps
        Tell the network where all of the spectrum's gaps are, and not only the latest.
    output
        Quantiles or a distribution from ``freeformer_forecast.nn.outputs``, in place of a point.
    tuning
        The hand-set numbers.
    """

    steps: Tensor
    shares: Tensor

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
        pretrained: bool = NetworkConfig.pretrained,
        point: str = NetworkConfig.point,
        bounds: Bounds = NetworkConfig.bounds,
        n_past_covariates: int = 0,
        n_future_covariates: int = 0,
        n_static_covariates: int = 0,
        output_chunk_shift: int = 0,
        periods: tuple[int, ...] = (),
        cycles: Cycles | None = None,
        learn_gaps: bool = False,
        output: Output | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        super().__init__()
        self.config = config = NetworkConfig.pick(locals())
        self.tuning = tuning = tuning or Tuning()
        self.n_variates = n_variates = check_variates(n_variates)
        self.lookback = lookback = check_count("input_chunk_length", input_chunk_length)
        self.horizon, self.shift = config.horizon, output_chunk_shift
        self.n_covariates = (n_past_covariates, n_future_covariates, n_static_covariates)
        self.periods = (*(period for period in periods if 1 < period <= lookback), 1, 1)[:2]
        self.cycles, self.learn_gaps, self.output = cycles, learn_gaps, output or Output()
        self.calendar = Calendar(cycles.frequencies if cycles else (), tuning.harmonics)
        steps = output_chunk_shift + torch.arange(1, self.horizon + 1)
        self.register_buffer("steps", steps, False)
        self.register_buffer("shares", interpolation(steps, tuning.knots), False)

        self.columns = table = ColumnTable(n_variates)
        table.add("usual_level", torch.tensor([torch.nan, 0], dtype=torch.float64))
        table.add("is_signed", torch.zeros(1, dtype=torch.bool))
        # Covariates use up no random numbers, so that useless ones leave a fit as it would be.
        with torch.random.fork_rng(devices=[]):
            self.exogenous = Exogenous(table, self.calendar, n_future_covariates, lookback, tuning)
        self.past = Standardiser(n_past_covariates, tuning.covariate_limit)
        self.calibration = Calibration(table, self.horizon, tuning)
        self.is_linked = additions and attention == "enhanced" and n_variates > 1
        is_led = self.is_linked or n_past_covariates > 0
        self.leaders: Leaders | NoLeaders = NoLeaders()
        if is_led:
            self.leaders = Leaders(
                table, n_past_covariates, lookback, steps, tuning, is_linked=self.is_linked
            )

        width = tuning.width if additions else max(128, d_model)
        span = min(lookback, tuning.spans[-1]) if additions and isinstance(basis, str) else lookback
        self.mixer = SpectralMixer(n_variates, span, width, config)
        self.dropout = Dropout(dropout * additions)
        self.gates: Gates | NoGates = NoGates()
        if additions:
            has = {"covariates": n_future_covariates > 0, "leaders": is_led}
            self.gates = Gates(table, self.shares, self.calendar.n_waves, tuning, **has)
        table.add("embedding", torch.zeros(tuning.embedding_width * additions), trained=additions)
        n_others = tuning.embedding_width * additions + self.calendar.n_waves + self.gates.n_signs
        self.context = Context(
            n_past_covariates,
            n_static_covariates,
            span * learn_gaps,
            n_others,
            width,
            tuning,
        )
        self.norm: RobustNorm | PublishedNorm
        self.describe: Describer | NoDescriber
        self.trunk: Trunk | Activation
        self.head: Head | DenseHead
        if additions:
            self.norm = RobustNorm(self.periods, tuning)
            self.describe = Describer(lookback, steps, self.periods, tuning)
            empty = torch.zeros(1, lookback, dtype=torch.float32)
            example = self.describe(self.norm(empty), empty, empty[:, :1])
            self.trunk = Trunk(example.features.shape[-1], width)
            self.head = Head(example, len(self.shares), tuning)
            self.mixer.head = silent(self.mixer.head.in_features, width)
            if pretrained:
                self._load_starting_weights()
        else:
            self.norm, self.describe, self.trunk = PublishedNorm(table), NoDescriber(), Activation()
            self.head = DenseHead(width, self.horizon, dropout, tuning.levels)

    def _load_starting_weights(self) -> None:
        for name, part in (("trunk", self.trunk), ("head", self.head)):
            # The head's later rows are for knots beyond this horizon.
            weights = {
                key: starting_weights()[f"{name}.{key}"][: len(own)]
                for key, own in part.state_dict().items()
            }
            part.load_state_dict(weights)

    def forward(self, *inputs: Tensor | None, **named: Tensor | None) -> Tensor:
        """Forecast the horizon from the fields of `Inputs`, of which ``past_target`` is needed.

        Returns (batch, horizon, variates), with a last axis if the output has several parameters.
        """
        forecast = self.decompose(Inputs(*inputs, **named))  # type: ignore[arg-type]
        parameters = self.output.parameters(forecast).transpose(1, 2)
        return parameters if self.output.n_parameters > 1 else parameters.squeeze(-1)

    def decompose(self, inputs: Inputs) -> Forecast:
        """The forecast as named parts, with its distribution."""
        inputs, position = self._checked(inputs)
        columns = self.columns(inputs.variates)
        covariates = self.past_scores(inputs)

        # What is known ahead leaves the window, which then loses its level and scale.
        past, future = self.exogenous(inputs, columns).split(self.lookback)
        window = self.norm(self.exogenous.removed(past, inputs.past_target.mT), columns)
        window = window.or_else(columns["usual_level"], inputs.history)

        # The spectral Transformer and the window's description meet in one hidden vector.
        tokens, announced = self.leaders(window, covariates, columns)
        moves, signs = self.gates.effects(window, past, future, announced, columns)
        calendar = past.calendar(self.describe.span), future.calendar(self.horizon)
        found = self.describe(window, *map(window.scaled, calendar))
        waves = self.calendar.waves(position[:, self.lookback - 1 :])
        signs = [waves[:, :1], *signs] if self.calendar.periods else signs
        context = self.context(window, columns, signs, inputs.static_covariates, covariates)
        hidden = self.trunk(found, self.dropout(context + self.mixer(window.values, tokens)))

        decoded = self.head.decode(hidden, found, self.shares, self.steps)
        parts = decoded.parts(window, self.periods) | {
            "leaders": announced,
            "gates": self.gates(hidden, moves, waves) * window.scale,
        }

        def spread() -> Spread:
            log_width = self.gates.log_width(hidden, moves) + future.log_factor
            return self.calibration(decoded.find_spread(), window.scale.abs() * log_width.exp())

        return Forecast(
            self.exogenous.restored(future, parts),
            spread,
            self.tuning.levels,
            *limits(self.config.bounds, inputs, columns),
            columns["dispersion"],
            self.config.point == "mean",
        )

    def past_scores(self, inputs: Inputs) -> Past | None:
        """A covariate that leads nothing scores 0, since it would only add noise."""
        values, given = inputs.past_covariates, inputs.past_columns
        if values is None or not isinstance(self.leaders, Leaders):
            return None
        numbers = (
            torch.arange(values.shape[-1], device=values.device) if given is None else given[0]
        )
        scores = self.past(values[:, -self.tuning.spans[-1] :], numbers).mT
        return Past(scores * self.leaders.is_leading[numbers], numbers)

    def _checked(self, inputs: Inputs) -> tuple[Inputs, Tensor]:
        """With a float target, and a position for each step."""
        n_variates = self.n_variates if inputs.variates is None else inputs.variates.shape[-1]
        n_past, n_future, n_static = self.n_covariates
        n_past = n_past if inputs.past_columns is None else inputs.past_columns.shape[-1]
        shapes = [
            ([self.lookback], n_variates),
            ([self.lookback], n_past),
            ([self.lookback + self.horizon], n_future * (inputs.effects is None)),
            ([1, n_variates], n_static),
        ]
        for name, tensor, (rows, columns) in zip(inputs._fields, inputs, shapes, strict=False):
            shape = None if tensor is None else tuple(tensor.shape)
            if not columns and shape is not None:
                raise ValueError(f"The network was built without `{name}`, but got some.")
            if columns and (shape is None or shape[1:] not in [(n, columns) for n in rows]):
                expected = " or ".join(f"(batch, {n}, {columns})" for n in rows)
                raise ValueError(f"`{name}` must have shape {expected}, got {shape}.")
        target, position = inputs.past_target, inputs.position
        if position is None:
            position = target.new_full(target.shape[:1], torch.nan, dtype=torch.float64)
        if position.ndim == 1:
            past = torch.arange(1 - self.lookback, 1, device=position.device)
            position = position.unsqueeze(-1) + torch.cat([past, self.steps])
        target = target if target.dtype == torch.float64 else target.float()
        position = position.double()
        return inputs._replace(past_target=target.mT.contiguous().mT, position=position), position

    def blueprint(self) -> dict[str, Any]:
        """All that `from_blueprint` needs besides the output, as plain values that JSON takes."""
        form = {field.name: getattr(self.config, field.name) for field in fields(self.config)}
        if not isinstance(form["basis"], str):
            form["basis"] = np.asarray(form["basis"]).tolist()
        kinds = ("n_past_covariates", "n_future_covariates", "n_static_covariates")
        return form | {
            "n_variates": self.n_variates,
            **dict(zip(kinds, self.n_covariates, strict=True)),
            "output_chunk_shift": self.shift,
            "periods": self.periods,
            "cycles": self.cycles and asdict(self.cycles),
            "learn_gaps": self.learn_gaps,
            "tuning": asdict(self.tuning),
        }

    @classmethod
    def from_blueprint(cls, blueprint: dict[str, Any], output: Output | None = None) -> Self:
        def with_tuples(values: dict[str, Any]) -> dict[str, Any]:
            return {key: tuple(x) if isinstance(x, list) else x for key, x in values.items()}

        cycles = blueprint["cycles"] and Cycles(**with_tuples(blueprint["cycles"]))
        tuning = Tuning(**with_tuples(blueprint["tuning"]))
        built: dict[str, Any] = {"cycles": cycles, "tuning": tuning, "output": output}
        return cls(**blueprint | built)

    def with_more_variates(self, count: int) -> Self:
        """A copy with ``count`` more columns, which start from the neutral row."""
        blueprint = self.blueprint() | {"n_variates": self.n_variates + count}
        grown = self.from_blueprint(blueprint, self.output)
        weights = grown.state_dict()
        for name, old in self.state_dict().items():
            if name.startswith("columns."):
                weights[name][:] = old[0]
            weights[name][tuple(map(slice, old.shape))] = old
        return grown.train(self.training)
