"""The frozen network behind the interface of today's, so that the estimators can serve both."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from freeformer_forecast.config import MAX_VARIATES, NetworkConfig
from freeformer_forecast.legacy import outputs as frozen
from freeformer_forecast.legacy.calendar import Cycles
from freeformer_forecast.legacy.network import FreEformer, Hedge
from freeformer_forecast.nn import outputs
from freeformer_forecast.nn.forecast import normal_scores
from freeformer_forecast.nn.inputs import Inputs
from freeformer_forecast.nn.rolling import roll
from freeformer_forecast.nn.sampling import sample_paths
from freeformer_forecast.tuning import Tuning


def too_old(feature: str) -> ValueError:
    return ValueError(
        f"This model was fitted before release 0.8, and has no {feature}. Fit it again from the "
        "start: `model.untrained_model().fit(...)` in Darts, or `forecaster.fit(...)` in sktime."
    )


def stands_in_for(function: Any) -> Any:
    """A decorator: calls of ``function`` whose first argument has an old type come here."""
    return function.register


def frozen_arguments(blueprint: dict[str, Any]) -> dict[str, Any]:
    later = ("format", "pretrained", "point", "bounds")
    arguments = {name: value for name, value in blueprint.items() if name not in later}
    return arguments | {"cycles": blueprint["cycles"] and Cycles(**blueprint["cycles"])}


class OldNetwork(FreEformer):
    """``blueprint`` holds 0.7.0's arguments as plain values."""

    def __init__(self, blueprint: dict[str, Any], output: outputs.Output) -> None:
        if blueprint["point"] != "median" or blueprint["bounds"] not in ("auto", None):
            raise too_old("choice of `point` or `bounds`")
        kind = getattr(frozen, type(output).__name__)
        readout = kind(output.levels) if isinstance(output, outputs.Quantiles) else kind()
        super().__init__(**frozen_arguments(blueprint), output=readout)
        self._blueprint, self.output = blueprint, output
        self.shift = blueprint["output_chunk_shift"]
        self.n_covariates = tuple(
            blueprint[f"n_{kind}_covariates"] for kind in ("past", "future", "static")
        )
        self.config = NetworkConfig.pick(blueprint)
        # 0.7.0's rate. Every window holds all variates, since the weights know them by position.
        rate = 4e-3 * min(1, 96 / self.lookback) ** 0.75
        self.tuning = replace(Tuning(), rate=rate, neighbourhood=MAX_VARIATES)

    def blueprint(self) -> dict[str, Any]:
        return self._blueprint

    def with_more_variates(self, count: int) -> None:
        raise too_old("room for new columns")

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        parameters = self.decompose(Inputs(*inputs, **named)).parameters.transpose(1, 2)
        return parameters if self.output.n_parameters > 1 else parameters.squeeze(-1)

    def decompose(self, inputs: Inputs) -> OldForecast:
        inputs = self._as_before(inputs)
        is_learning = self.training and torch.is_grad_enabled()
        with self._uncorrected() if is_learning else nullcontext():
            parameters = self.run(inputs)
        return OldForecast(self, inputs, parameters.transpose(1, 2), self.horizon)

    def run(self, inputs: Inputs) -> Tensor:
        """(batch, horizon, variates, parameters), with the variates in the order given."""
        if inputs.variates is None:
            return self.parameters_of(*inputs[:6])
        past, future, static, position, history = inputs[1:6]
        order = inputs.variates[0].argsort()
        static, history = (
            x if x is None or x.shape[1] == 1 else x[:, order] for x in (static, history)
        )
        parameters = self.parameters_of(
            inputs.past_target[..., order], past, future, static, position, history
        )
        return parameters[:, :, inputs.variates[0]]

    def _as_before(self, inputs: Inputs) -> Inputs:
        """With one position for each window, and no spread for a series that never moved."""
        values, position, variates = inputs.past_target, inputs.position, inputs.variates
        if variates is not None and sorted(variates[0].tolist()) != list(range(self.n_variates)):
            raise too_old("way to forecast other columns than all of its own")
        if position is not None and position.ndim > 1:
            position = position[:, self.lookback - 1]
        observed = ~values.isnan()
        low = values.where(observed, torch.inf).amin(1).double()
        is_flat = low == values.where(observed, -torch.inf).amax(1).double()
        own = torch.stack([low, torch.zeros_like(low)], -1).where(is_flat.unsqueeze(-1), torch.nan)
        history = inputs.history
        history = own if history is None else own.where(history.isnan(), history)
        return inputs._replace(position=position, history=history)

    @contextmanager
    def _uncorrected(self) -> Iterator[None]:
        """The hedge and the widening correct a trained network, so its gradients omit them."""
        hedge, widening = self.hedge, dict(self.readout.named_buffers()).get("widening")
        self.hedge = Hedge()
        if widening is not None:
            self.readout.widening = torch.ones_like(widening)
        try:
            yield
        finally:
            self.hedge = hedge
            if widening is not None:
                self.readout.widening = widening


@dataclass
class OldForecast:
    """Answers as `Forecast` does, from a likelihood's (batch, variates, steps, parameters)."""

    network: OldNetwork
    inputs: Inputs
    parameters: Tensor
    roll_size: int

    @property
    def parts(self) -> None:
        raise too_old("forecast in named parts")

    @property
    def low(self) -> Tensor:
        return torch.full_like(self.parameters[:, :, 0, :1], -torch.inf)

    @property
    def dispersion(self) -> Tensor:
        return self.parameters[..., 1]

    def point(self) -> Tensor:
        return self.network.readout.point(self.parameters)

    mean = median = point

    def bounded(self, values: Tensor) -> Tensor:
        return values

    def quantiles(self, levels: tuple[float, ...]) -> Tensor:
        return self.at_scores(normal_scores(levels).to(self.parameters.device))

    def at_scores(self, scores: Tensor) -> Tensor:
        output, parameters = self.network.output, self.parameters
        scores = scores.expand(*parameters.shape[:-1], -1)
        if isinstance(output, outputs.Counts):
            return output.at_scores(self, scores)  # type: ignore[arg-type]
        if isinstance(output, outputs.Gaussian | outputs.Laplace):
            location, scale = parameters.split(1, -1)
            return location + scale * output.standard_value(scores).to(scale)
        if not isinstance(output, outputs.Quantiles):
            # In training mode, dropout is what makes the samples differ.
            if not self.network.training:
                raise too_old("intervals or samples, since it had no likelihood")
            return parameters.expand_as(scores)
        if output.n_parameters == 1:
            return parameters.expand_as(scores)
        # Linear in the normal score between the trained levels, and beyond them.
        known = normal_scores(output.levels).to(scores)
        left = torch.searchsorted(known[1:-1], scores.contiguous(), right=True)
        share = (scores - known[left]) / (known[left + 1] - known[left])
        return parameters.gather(-1, left).lerp(
            parameters.gather(-1, left + 1), share.to(parameters)
        )


def _passes(
    network: OldNetwork, inputs: Inputs, n: int, size: int, *, draw: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each pass's parameters, and the points or samples (batch, variates, steps) fed back."""
    window, past, future = inputs.past_target, inputs.past_covariates, inputs.future_covariates
    for done in range(0, n, size):
        end = done + network.lookback
        parameters = network.run(
            inputs._replace(
                past_target=window,
                past_covariates=None if past is None else past[:, done:end],
                future_covariates=None
                if future is None
                else future[:, done : end + network.horizon],
                position=None if inputs.position is None else inputs.position + done,
            )
        )[:, :size]
        chunk = OldForecast(network, inputs, parameters.transpose(1, 2), size)
        values = chunk.point()
        if draw:
            values = chunk.at_scores(torch.randn_like(values).unsqueeze(-1)).squeeze(-1)
        yield parameters, values
        window = torch.cat([window, values.mT], 1)[:, -network.lookback :]


@stands_in_for(roll)
def _roll(network: OldNetwork, inputs: Inputs, n: int, roll_size: int | None = None) -> OldForecast:
    inputs, size = network._as_before(inputs), roll_size or network.horizon
    chunks = [parameters for parameters, _ in _passes(network, inputs, n, size, draw=False)]
    is_widened = isinstance(network.readout, frozen.Quantiles)
    joined = network.readout.join(chunks) if is_widened else torch.cat(chunks, 1)
    return OldForecast(network, inputs, joined[:, :n].transpose(1, 2), size)


@stands_in_for(sample_paths)
def _sample_paths(
    network: OldNetwork, forecast: OldForecast, variates: Tensor | None, count: int
) -> Tensor:
    """Steps are independent within a pass, and each pass goes on from its own sample."""
    shape, size = forecast.parameters.shape[:-1], forecast.roll_size
    if shape[-1] <= size:
        return forecast.at_scores(torch.randn(*shape, count, device=forecast.parameters.device))
    repeated: list[Any] = [
        x if x is None else x.repeat_interleave(count, 0) for x in forecast.inputs[:6]
    ]
    copies = Inputs(*repeated)._replace(variates=variates)
    paths = torch.cat([x for _, x in _passes(network, copies, shape[-1], size, draw=True)], -1)
    return paths[..., : shape[-1]].unflatten(0, (-1, count)).movedim(1, -1)
