"""Train an old model on. Its hedge, regression and interval widths stay as they were fitted."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from freeformer_forecast.config import TrainingConfig
from freeformer_forecast.legacy.adapter import OldForecast, OldNetwork, stands_in_for
from freeformer_forecast.legacy.outputs import Output
from freeformer_forecast.training.descent import WARM_UP_STEPS, descend
from freeformer_forecast.training.fitting import fit
from freeformer_forecast.training.loss import Criterion, losses
from freeformer_forecast.training.plan import resolve_fit
from freeformer_forecast.training.windows import Batch, Windows


@stands_in_for(losses)
def _losses(
    forecast: OldForecast, batch: Batch, criterion: Criterion | None = None
) -> tuple[Tensor, Callable[[], Tensor]]:
    """One loss trains the point and its likelihood, so the second is zero."""
    target, unit, readout = batch.future_target, batch.unit, forecast.network.readout
    assert target is not None and unit is not None
    point, observed = forecast.point().mT, ~target.isnan()
    target, weight = target.where(observed, point.detach()), observed.float()
    if batch.sample_weight is not None:
        weight = weight * batch.sample_weight.nan_to_num()
    if criterion is None or type(readout) is not Output:
        steps = torch.arange(1, target.shape[1] + 1, device=target.device).unsqueeze(-1)
        values = readout.loss(forecast.parameters.transpose(1, 2), target, unit) * steps.rsqrt()
    else:
        values = criterion(point / unit, target / unit)
    loss = (values * weight).mean() if values.ndim else values
    return loss, lambda: torch.zeros_like(loss)


@stands_in_for(fit)
def _fit(
    network: OldNetwork,
    windows: Windows,
    validation: Windows | None = None,
    config: TrainingConfig | None = None,
    *,
    criterion: Criterion | None = None,
    search: Any = None,
    make_optimiser: Any = None,
    **_: Any,
) -> None:
    """The search and the refit of today's fit. There is no summary."""
    old: Any = network
    _notice_covariates(network, windows)
    seed = int(torch.randint(2**31, ()))
    plan = resolve_fit(old, windows, validation, config or TrainingConfig(), seed)
    selection = search(plan) if search else descend(old, plan, criterion, make_optimiser)
    if plan.everything is not None:
        # Only gradient steps can teach it the newest rows, so it always takes a few.
        steps = max(WARM_UP_STEPS, round(network.tuning.refit_share * selection.best_steps))
        refit = replace(plan, training=plan.everything, held_out=None, seed=seed + 1)
        refit = replace(refit, steps_per_epoch=steps, epochs=1)
        descend(old, refit, criterion, make_optimiser, rate_factor=0.5)


def _notice_covariates(network: OldNetwork, windows: Windows) -> None:
    """A covariate that was constant is ignored until a fit sees it vary."""
    for kind in ("past", "future", "static"):
        part, values = getattr(network, kind), getattr(windows, f"{kind}_covariates")
        if part is not None and values is not None:
            columns = np.ma.masked_invalid(values.reshape(-1, values.shape[-1]).astype(float))
            mean, deviation = (torch.tensor(x.filled(0)) for x in (columns.mean(0), columns.std(0)))
            is_new = (part.standardise.inverse_deviation == 0) & (deviation > 0)
            part.standardise.mean[is_new] = mean[is_new]
            part.standardise.inverse_deviation[is_new] = 1 / deviation[is_new]
