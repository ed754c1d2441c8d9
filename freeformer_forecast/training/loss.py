"""The training loss."""

import copy
from collections.abc import Callable
from functools import singledispatch

import torch
from torch import Tensor
from torch.nn import functional as F

from freeformer_forecast.nn.forecast import Forecast, Spread
from freeformer_forecast.training.windows import Batch

Criterion = Callable[[Tensor, Tensor], Tensor]

DIVERGED = (
    "Training diverged, and the model is as it was before `fit`. Lower the learning rate, as in "
    "`optimizer_kwargs={'lr': 1e-4}`, or check the loss function."
)
# An error of this many of a series' deviations comes from no working network.
ABSURD_ERROR = 1e5
# The distribution changes slowly along the horizon, so a few steps are enough to train it.
SPREAD_STEPS = 16


def seeks_the_mean(criterion: Criterion | None) -> bool:
    """Such a loss starts from the mean, since a short fit would not move the median that far."""
    return isinstance(criterion, torch.nn.MSELoss)


def distribution_loss(errors: Tensor, spread: Spread, levels: Tensor) -> Tensor:
    """The quantiles' pinball loss and the mean's squared one. Neither moves the median."""
    misses = errors.detach().unsqueeze(-1) - spread.quantiles()
    pinball = (misses.abs() + (2 * levels - 1) * misses).mean(-1)
    size = spread.sides.detach().sum(-2) + 0.1
    scores = (errors.detach() - spread.mean()) / size
    # Huber's loss, so that a sentinel does not move the mean.
    return pinball + 0.1 * size * F.huber_loss(scores, 0 * scores, "none", delta=10.0)


@singledispatch
def losses(
    forecast: Forecast, batch: Batch, criterion: Criterion | None = None
) -> tuple[Tensor, Callable[[], Tensor]]:
    """The point forecast's mean loss, which selects the weights, and a call for the distribution's.

    Errors are measured in each series' own unit, and a missing target adds nothing. By default the
    loss is the paper's: absolute, with step t weighted by t ** -0.5. A ``criterion`` sees values
    that are scaled but not centred, so that a percentage error keeps its meaning.
    """
    assert batch.future_target is not None and batch.unit is not None
    median, target, unit = forecast.median(), batch.future_target.mT, batch.unit.mT
    observed = ~(target - median).isnan()
    errors = ((target - median).where(observed, 0) / unit).float()
    weight = observed.float()
    if batch.sample_weight is not None:
        weight = weight * batch.sample_weight.mT.nan_to_num().float()
    steps = torch.arange(1, target.shape[-1] + 1, device=target.device)
    if criterion is None:
        point_loss = (errors.abs() * (weight * steps.rsqrt())).mean()
    else:
        offset = forecast.spread.mean() if forecast.is_mean and seeks_the_mean(criterion) else 0
        scaled = ((median + offset) / unit).nan_to_num()
        pair = scaled.mT, (target / unit).where(observed, scaled.detach()).mT
        point_loss = _weighted(criterion, *pair, weight.mT)

    def spread_loss() -> Tensor:
        # An odd stride meets every phase of the usual periods.
        some = slice(None, None, (len(steps) - 1) // SPREAD_STEPS | 1)
        sides = (forecast.spread.sides[..., some] / unit.unsqueeze(-1)).float()
        levels = errors.new_tensor(forecast.levels)
        by_step = distribution_loss(errors[..., some], Spread(sides, forecast.spread.shape), levels)
        return (by_step * weight[..., some] * steps[some].rsqrt()).mean()

    return point_loss, spread_loss


def _weighted(criterion: Criterion, forecast: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """A torch loss is asked for each value, so that the weights can apply."""
    reduction = getattr(criterion, "reduction", None)
    if reduction in (None, "none"):
        values = criterion(forecast, target)
    else:
        each = copy.copy(criterion)
        each.reduction = "none"  # type: ignore[attr-defined]
        values = each(forecast, target)
    return (values * weight).mean() if values.ndim else values


@torch.no_grad()
def check_not_diverged(loss: Tensor, forecast: Forecast, batch: Batch) -> None:
    assert batch.future_target is not None and batch.unit is not None
    errors = ((forecast.median().mT - batch.future_target) / batch.unit).abs()
    if errors.nanmedian() > ABSURD_ERROR or not loss.isfinite():
        raise ValueError(DIVERGED)
