"""Forecast any number of steps, by feeding the point forecast back."""

from dataclasses import replace
from functools import partial, singledispatch

import torch
from torch import Tensor

from freeformer_forecast.nn.forecast import Forecast, Spread
from freeformer_forecast.nn.inputs import Inputs
from freeformer_forecast.nn.network import FreEformer


@singledispatch
def roll(network: FreEformer, inputs: Inputs, n: int, roll_size: int | None = None) -> Forecast:
    """``n`` steps, of which each pass gives ``roll_size``. Passes start alike for every ``n``.

    The covariates and positions of ``inputs`` reach as far as the last pass needs.
    """
    size, lookback = roll_size or network.horizon, network.lookback
    window, signed = inputs.past_target, (inputs.past_target < 0).any(1)
    signed = signed if inputs.signed is None else signed | inputs.signed
    chunks: list[Forecast] = []
    for done in range(0, n, size):
        past, both = slice(done, done + lookback), slice(done, done + lookback + network.horizon)
        position = inputs.position
        if position is not None:
            position = position + done if position.ndim == 1 else position[:, both]
        chunk = network.decompose(
            inputs._replace(
                past_target=window,
                past_covariates=_rows(inputs.past_covariates, past),
                future_covariates=_rows(inputs.future_covariates, both),
                position=position,
                signed=signed,
            )
        )
        if chunks:
            chunk = _damped(network, chunk, chunks[0], inputs.past_target.mT, done)
        chunks.append(chunk)
        if done + size < n:
            window = torch.cat([window, chunk.point()[..., :size].mT], 1)[:, -lookback:]

    def joined(values: list[Tensor]) -> Tensor:
        whole = values[0] if n <= size else torch.cat([one[..., :size] for one in values], -1)
        return whole[..., :n]

    first = chunks[0]
    parts = {
        name: joined([chunk.parts[name].expand_as(first.parts["level"]) for chunk in chunks])
        for name in first.parts
    }

    def spread() -> Spread:
        return Spread(joined([chunk.spread.sides for chunk in chunks]), first.spread.shape)

    return replace(first, parts=parts, find_spread=spread)


def _rows(values: Tensor | None, rows: slice) -> Tensor | None:
    return None if values is None else values[:, rows]


def _damped(
    network: FreEformer, chunk: Forecast, first: Forecast, past: Tensor, done: int
) -> Forecast:
    """A later pass, whose level leaves the known range ever more slowly and whose spread grows."""
    horizon = network.horizon
    steps = done + torch.arange(1, horizon + 1, device=past.device)
    level = first.parts["level"]
    seen = torch.cat([past.where(~past.isnan(), level[..., :1]), level], -1)
    low, high = seen.amin(-1, keepdim=True), seen.amax(-1, keepdim=True)
    count = (~past.isnan()).sum(-1, keepdim=True) + horizon
    pace = torch.maximum((high - low) / count, (level[..., -1:] - level[..., :1]).abs() / horizon)
    memory = network.tuning.roll_memory * max(horizon, network.tuning.recent_steps)
    reach = pace * memory * -(-(steps - horizon).clamp(min=0) / memory).expm1()
    parts = chunk.parts | {"level": chunk.parts["level"].clamp(low - reach, high + reach)}

    # Forecasts are smoother than data, so this pass's own spread would be too narrow.
    return replace(first, parts=parts, find_spread=partial(_grown, network, first, steps))


def _grown(network: FreEformer, first: Forecast, steps: Tensor) -> Spread:
    """The first pass's spread, carried on to later ``steps``."""
    horizon, (sides, shape) = network.horizon, first.spread
    period = network.periods[0] if network.periods[0] <= horizon else 1
    alike = (steps - 1).where(steps <= horizon, horizon - period + (steps - 1 - horizon) % period)
    growth = network.calibration.growth_at(steps / (alike + 1))
    return Spread(sides[..., alike] * growth.to(sides), shape)
