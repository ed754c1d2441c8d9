"""The training loss."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from freeformer_forecast.nn.normalisation import observed_mask
from freeformer_forecast.nn.outputs import Output
from freeformer_forecast.training.windows import Batch

DIVERGED = (
    "Training diverged, and the model is as it was before `fit`. Lower the learning rate, as in "
    "`optimizer_kwargs={'lr': 1e-4}`, or check the loss function."
)
# An error of this many of a series' standard deviations comes from no working network.
ABSURD_ERROR = 1e5


def step_weights(horizon: int, device: torch.device) -> Tensor:
    """The paper's weight for step t, counted from 1: t ** -0.5."""
    return torch.arange(1, horizon + 1, device=device).rsqrt()


def treats_columns_alike(criterion: object) -> bool:
    """Whether the loss is known not to depend on which variate a column holds."""
    elementwise = (nn.L1Loss, nn.MSELoss, nn.HuberLoss, nn.SmoothL1Loss)
    return criterion is None or type(criterion) in elementwise


def batch_loss(
    output: Output,
    parameters: Tensor,
    batch: Batch,
    criterion: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """The mean loss of ``parameters`` (batch, horizon, variates, parameters).

    Errors are measured in each series' standard deviation, so no column dominates, and a missing
    target adds nothing. A user's ``criterion`` replaces the output's loss and the step weights.
    Its values are scaled but not centred, so a percentage error keeps its meaning.
    """
    target, unit, weight = batch.future_target, batch.unit, batch.sample_weight
    assert target is not None and unit is not None
    observed = observed_mask(target)
    if observed is not None:
        target = target.where(observed, output.point(parameters).detach())
        weight = observed if weight is None else weight * observed
    if criterion is None:
        steps = step_weights(target.shape[1], target.device).unsqueeze(-1)
        weight = steps if weight is None else weight * steps
        # With time last, the gradient arrives in the order that the network keeps in memory.
        return (output.loss(parameters, target, unit).mT * weight.mT).mean()
    losses = criterion(output.point(parameters) / unit, target / unit)
    return (losses if weight is None or not losses.ndim else losses * weight).mean()


@torch.no_grad()
def check_not_diverged(loss: Tensor, forecast: Tensor, batch: Batch) -> None:
    assert batch.future_target is not None and batch.unit is not None
    error = ((forecast - batch.future_target) / batch.unit).abs().nanmean()
    if error > ABSURD_ERROR or not loss.isfinite():
        raise ValueError(DIVERGED)
