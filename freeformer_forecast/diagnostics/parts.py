"""Split a point forecast into parts that a person can name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import exprel
from torch import Tensor

from freeformer_forecast.clock import Clock
from freeformer_forecast.diagnostics.forecast import ForecastReport
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.inputs import Inputs
from freeformer_forecast.nn.leaders import Leaders
from freeformer_forecast.nn.rolling import roll
from freeformer_forecast.training.summary import cycle_name
from freeformer_forecast.training.windows import Array

# Each is (variates, steps). A float key is a cycle's period, and an int a covariate's number.
Cycles = dict[float, Array]
Covariates = dict[int, Array]


def _array(values: Tensor) -> Array:
    return values.double().cpu().numpy()


@torch.no_grad()
def explain_forecast(
    network: FreEformer,
    inputs: Inputs,
    n: int,
    *,
    history: pd.DataFrame,
    times: pd.Index,
    past_names: Sequence[Any] = (),
    future_names: Sequence[Any] = (),
    clock: Clock | None = None,
) -> ForecastReport:
    """The report for ``n`` steps from one window, by a network in evaluation mode.

    Parameters
    ----------
    network, inputs, n
        As for `freeformer_forecast.nn.rolling.roll`.
    history
        The rows before the forecast, to plot. Its columns name the window's variates, in order.
    times
        The ``n`` steps' labels.
    past_names, future_names
        The covariates' names. By default they are numbered.
    clock
        Names the cycles.
    """
    forecast = roll(network, inputs, n)
    point = _array(forecast.point()[0])
    core = {name: _array(part[0]) for name, part in forecast.parts.items()}
    n_past, n_future, _ = network.n_covariates
    short, long = (f"repeats {period}" for period in network.periods)
    if long in core:
        shared = _short_share(network, inputs, core[long])
        core |= {short: core[short] + shared, long: core[long] - shared}
    cycles = [
        (float(name.split()[1]), part)
        for name, part in core.items()
        if name.startswith(("cycle ", "repeats "))
    ]
    level = core["level"]
    future: Covariates = {}
    past = _past_parts(network, inputs, n) if n_past else {}
    others = core.get("leaders", 0) - sum(past.values())
    if n_future:
        factor, shift, usual_cycles, future = _future_parts(network, inputs, n, core)
        level, others = level * factor + shift, others * factor
        past = {number: part * factor for number, part in past.items()}
        cycles = [*((period, part * factor) for period, part in cycles), *usual_cycles.items()]

    parts: dict[Any, Any] = {"level": level}
    periods = sorted(period for period, _ in cycles)
    for period, part in sorted(cycles, key=lambda pair: pair[0]):
        # The decoder repeats 52 steps where the calendar's year has 52.18.
        name = cycle_name(max(one for one in periods if one < 1.01 * period), clock)
        parts[name] = parts.get(name, 0) + part
    taken = {*parts, "other variates", "rest"}
    for kind, names, count, found in (
        ("future", future_names, n_future, future),
        ("past", past_names, n_past, past),
    ):
        for number in range(count):
            name = names[number] if len(names) else f"{kind} covariate {number}"
            name = f"{name} (covariate)" if name in taken else name
            parts[name] = parts.get(name, 0) + found.get(number, 0)
    if network.is_linked:
        parts["other variates"] = others if len(point) > 1 else 0
    parts["rest"] = point - sum(parts.values())

    values = np.stack([np.broadcast_to(part, point.shape) for part in parts.values()], 1)
    labels = [history.columns.to_flat_index(), pd.Index(list(parts), tupleize_cols=False)]
    columns = pd.MultiIndex.from_product(labels, names=["variate", "part"])
    return ForecastReport(pd.DataFrame(values.reshape(-1, n).T, times, columns), history)


def _short_share(network: FreEformer, inputs: Inputs, repeats: Array) -> Array:
    """Repeating last week also repeats its days. This is the share that the short period has."""
    lookback, period, n = network.lookback, network.periods[0], repeats.shape[-1]
    known = inputs.future_covariates
    window = inputs._replace(
        future_covariates=None if known is None else known[:, : lookback + 1],
        position=_positions(network, inputs, n)[:, : lookback + 1],
    )
    past, _ = network.exogenous(window, network.columns(inputs.variates)).split(lookback)
    rest = network.exogenous.removed(past, inputs.past_target.mT)[0]
    runs = rest[:, lookback % period :].unflatten(-1, (-1, period))
    swings = (runs - runs.nanmean(-1, keepdim=True)).nanmedian(-2).values
    profile = _array(swings.nan_to_num())[:, (network.shift + np.arange(n)) % period]
    weight = (repeats * profile).sum(-1) / np.square(profile).sum(-1).clip(1e-300)
    shared: Array = weight.clip(0, 1)[:, None] * profile
    return shared


def _past_parts(network: FreEformer, inputs: Inputs, n: int) -> Covariates:
    """The moves that each past covariate has announced, as a leader."""
    leaders, columns = network.leaders, network.columns(inputs.variates)
    assert isinstance(leaders, Leaders) and inputs.past_covariates is not None
    passes = inputs.past_covariates[0].unfold(0, network.lookback, network.horizon).mT
    past = network.past_scores(inputs._replace(past_covariates=passes))
    located = leaders.locate(columns)
    calm = passes.new_zeros(len(passes), located.shape[1], leaders.max_lag, dtype=torch.float64)
    parts = {}
    for number in located[(located > 0) & (located <= leaders.n_covariates)].unique().tolist():
        moves = leaders.announced(calm, past, located * (located == number), columns)
        parts[number - 1] = _array(moves.transpose(0, 1).flatten(1)[:, :n])
    return parts


def _future_parts(
    network: FreEformer, inputs: Inputs, n: int, core: dict[str, Array]
) -> tuple[Array, Array, Cycles, Covariates]:
    """The factor, shift and cycles that usual covariates give, and what each covariate adds."""
    assert inputs.future_covariates is not None
    columns, lookback = network.columns(inputs.variates), network.lookback
    values, position = inputs.future_covariates, _positions(network, inputs, n)
    usual = values[:, :lookback].nanmedian(1, keepdim=True).values

    def effects(values: Tensor, position: Tensor) -> Array:
        changed = inputs._replace(future_covariates=values, position=position)
        return _array(network.exogenous.effects(changed, columns)[0])

    rows = slice(lookback - max(network.exogenous.covariates.spans), lookback + n)
    numbers = torch.arange(values.shape[-1], device=values.device)

    def with_actual(chosen: Tensor) -> Array:
        return effects(values[:, rows].where(chosen, usual), position[:, rows])[:, -n:]

    actual, neutral = with_actual(numbers >= 0), with_actual(numbers < 0)
    # Added first and added last. Their mean is Shapley's value, if covariates interact in pairs.
    by_covariate = {
        one: (with_actual(numbers == one) - neutral + actual - with_actual(numbers != one)) / 2
        for one in network.exogenous.covariates.used.tolist()
    }

    # The covariates' MLP also reads the calendar, so it holds a share of each cycle.
    calendar, by_cycle = network.calendar, {}
    grid = position[:, lookback, None] + position.new_tensor(range(max(calendar.sizes, default=1)))
    swings = effects(usual.expand(-1, grid.shape[1], -1), grid).T
    constant = swings.mean(0)[:, None]
    swings = swings - constant.T
    places = calendar.bins(grid[0]), calendar.bins(position[0, lookback : lookback + n])
    for period, size, bins, ahead in zip(calendar.periods, calendar.sizes, *places, strict=True):
        means = pd.DataFrame(swings).groupby(bins.cpu().numpy()).mean()
        profile = means.reindex(range(size), fill_value=0).to_numpy()
        swings = swings - profile[bins.tolist()]
        by_cycle[period] = profile[ahead.tolist()].T

    # From effects to the data's units. A later pass may take the series for one of another size.
    probe = inputs._replace(position=position, effects=position.new_ones(1, 1, 1))
    unit = _array(network.exogenous(probe, columns).shift[0])
    is_proportional = _array(columns["is_proportional"][0])
    is_clear = (np.abs(actual) > 1e-2) & (is_proportional == 0)
    unit = np.where(is_clear, core["covariates"] / np.where(is_clear, actual, 1), unit)
    # Factors share their joint effect in proportion to their logarithms (Ang's LMDI).
    factor = np.exp(constant * is_proportional)
    floor = _array(columns["floor"][0])
    base = sum(part for name, part in core.items() if name != "covariates") - floor
    slope = unit + is_proportional * base * factor * exprel((actual - constant) * is_proportional)
    cycles = {period: slope * part for period, part in by_cycle.items()}
    parts = {number: slope * part for number, part in by_covariate.items()}

    # The gates fit the effect to this series, as when one shop gains more from a promotion.
    is_past = torch.arange(values.shape[1], device=values.device)[:, None] < lookback
    calm = roll(network, inputs._replace(future_covariates=values.where(is_past, usual)), n)
    gated = (core["gates"] - _array(calm.parts["gates"][0])) * factor
    whole = np.maximum(sum(map(np.abs, parts.values())), np.abs(gated)).clip(1e-300)
    parts = {number: part + gated * np.abs(part) / whole for number, part in parts.items()}
    return factor, unit * constant + floor * (1 - factor), cycles, parts


def _positions(network: FreEformer, inputs: Inputs, n: int) -> Tensor:
    """(1, steps): a position for the look-back and at least ``n`` more steps."""
    position = inputs.position
    if position is None:
        position = inputs.past_target.new_full((1,), torch.nan)
    if position.ndim == 2:
        return position.double()
    steps = torch.arange(1 - network.lookback, 1 + max(n, network.horizon), device=position.device)
    return position.double()[:, None] + steps + network.shift * (steps > 0)
