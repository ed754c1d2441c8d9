"""What a fit does. Darts and Lightning only carry out its search."""

from collections.abc import Callable
from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np
import pandas as pd
import torch

from freeformer_forecast.clock import Clock
from freeformer_forecast.config import NetworkConfig, TrainingConfig
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.training.calibration import calibrate
from freeformer_forecast.training.descent import MakeOptimiser, Selection, descend
from freeformer_forecast.training.estimation import Estimator
from freeformer_forecast.training.held_out import forecast_held_out
from freeformer_forecast.training.leaders import neighbourhoods
from freeformer_forecast.training.loss import Criterion
from freeformer_forecast.training.plan import Plan, resolve_fit, resolve_network
from freeformer_forecast.training.summary import Summary, summarise
from freeformer_forecast.training.windows import Shape, Table, Windows, pad_rows

Search = Callable[[Plan], Selection]


@singledispatch
def fit(
    network: FreEformer,
    windows: Windows,
    validation: Windows | None = None,
    config: TrainingConfig | None = None,
    *,
    is_first: bool = True,
    criterion: Criterion | None = None,
    search: Search | None = None,
    make_optimiser: MakeOptimiser | None = None,
    clock: Clock | None = None,
    covariate_names: list[str] | None = None,
) -> Summary:
    """Fit a network in place, drawing on torch's generator.

    ``search`` carries out the plan in place of `descend`, and leaves the chosen weights in the
    network. ``clock`` and ``covariate_names`` only label the summary.
    """
    seed = int(torch.randint(2**31, ()))
    plan = resolve_fit(network, windows, validation, config or TrainingConfig(), seed)

    # 1. Estimate the effects, cycles and leaders, without the held-out rows.
    estimator = Estimator(network, plan.covariate_epochs)
    with torch.random.fork_rng(devices=[]):
        estimator.fit(plan.training, plan.held_out, is_first=is_first)

    # 2. Search for the weights that forecast the held-out rows best.
    plan = replace(plan, groups=neighbourhoods(network))
    selection = search(plan) if search else descend(network, plan, criterion, make_optimiser)

    # 3. Calibrate on those forecasts, unless an earlier fit trained on their rows.
    held_out = None
    if plan.held_out is not None:
        held_out = forecast_held_out(network, plan.held_out)
        if (unseen := plan.held_out.unseen()).any():
            stored = type(held_out)(*(part[torch.from_numpy(unseen)] for part in held_out))
            calibrate(network, stored, plan.held_out.subset(unseen), estimator.rest, plan.training)

    # 4. Learn from the held-out rows too, for a share of the steps that paid.
    refit_steps = 0
    if plan.everything is not None:
        estimator.refit(plan.everything)
        if refit_steps := round(network.tuning.refit_share * selection.best_steps):
            refit = replace(
                plan,
                training=plan.everything,
                held_out=None,
                steps_per_epoch=refit_steps,
                epochs=1,
                seed=selection.plan.seed + 1,
                groups=neighbourhoods(network),
            )
            descend(network, refit, criterion, make_optimiser, rate_factor=0.5)
    for part in (plan.training, plan.held_out, windows):
        if part is not None:
            part.effects = part.profiles = part.past_columns = None
    return summarise(network, selection, held_out, refit_steps, clock, covariate_names)


def fit_arrays(
    target: Any,
    *,
    times: Any = None,
    past_covariates: Any = None,
    future_covariates: Any = None,
    random_state: int | None = None,
    **options: Any,
) -> tuple[FreEformer, Summary]:
    """Build a network for the data and fit it, as the estimators do, in plain torch.

    Parameters
    ----------
    target
        (rows, variates) with NaN for missing values, or a list of such arrays for a panel.
    times
        A `pandas.DatetimeIndex` with a frequency, for calendar cycles. A list for a panel.
    past_covariates, future_covariates
        (rows, columns) on the target's rows. Lists for a panel.
    random_state
        The seed.
    **options
        The estimators' network and training parameters, such as ``output_chunk_length``.
    """
    is_panel = isinstance(target, list) and np.ndim(target[0]) > 0
    targets = target if is_panel else [target]

    def each(values: Any) -> list[Any]:
        return [values] * len(targets) if values is None or not is_panel else list(values)

    def columns(values: Any, rows: int | None = None) -> Any:
        if values is None:
            return None
        array = np.asarray(values, np.float64).reshape(len(values), -1)[:rows]
        if np.isinf(array).any():
            raise ValueError("The data holds inf. Use NaN for a missing value.")
        return pad_rows(array, 0, rows or len(array))

    clock = None if times is None else Clock.of(pd.DatetimeIndex(each(times)[0]).freq)
    tables = [
        Table(
            columns(values),
            past_covariates=columns(past, len(values)),
            future_covariates=columns(future, len(values)),
            position=None if clock is None else clock.positions(stamps[: len(values)]),
        )
        for values, stamps, past, future in zip(
            targets, each(times), each(past_covariates), each(future_covariates), strict=True
        )
    ]
    tuning = options.pop("tuning", None)
    names = TrainingConfig.__dataclass_fields__.keys() & options.keys()
    config = TrainingConfig(**{name: options.pop(name) for name in names})
    arguments = resolve_network(
        tables, NetworkConfig(**options), clock, calendar=config.calendar, tuning=tuning
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(np.random.default_rng(random_state).integers(2**31))
        network = FreEformer(**arguments)
        windows = Windows(tables, Shape(network.lookback, 0, network.horizon)).with_targets()
        return network, fit(network, windows, config=config, clock=clock)
