"""Give a new network what the training data tells in closed form, before any gradient step."""

import numpy as np
import torch
from torch import Tensor

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.normalisation import fill_gaps
from freeformer_forecast.training.loss import step_weights
from freeformer_forecast.training.windows import Windows, moments

PENALTIES = (1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
FOLDS = 4
MAX_ROWS = 16_384
MAX_SCORED_ROWS = 1_024
# A jump after a nearly flat window is thousands of deviations, and would rule a squared error.
MAX_DEVIATIONS = 20.0


def calibrate(network: FreEformer, windows: Windows, *, first: bool) -> None:
    """Store the covariates' statistics, and those that flat and empty windows fall back on."""
    fallback = torch.from_numpy(moments(windows.target))
    if len(windows.tables) > 1:
        # A spread pooled over series of different scale fits none of them.
        fallback[:, 1] = 0
    network.norm.fallback.copy_(fallback.nan_to_num())
    for part, values in (
        (network.past, windows.past_covariates),
        (network.future, windows.future_covariates),
        (network.static, windows.static_covariates),
    ):
        if part is not None and values is not None:
            statistics = torch.from_numpy(moments(values.reshape(-1, values.shape[-1])))
            part.standardise.calibrate(*statistics.nan_to_num().unbind(-1), first=first)


@torch.no_grad()
def prime(network: FreEformer, windows: Windows) -> None:
    """Start the linear path at a ridge regression, and the rest of the network near silence."""
    if network.linear_path is None:
        return
    network.head.weight.mul_(0.01)
    network.head.bias.zero_()
    inputs, changes, weights = _regression_rows(network, windows)
    weight = _ridge(inputs, changes, weights).T
    weight[:, -1] += 1
    network.linear_path.weight.copy_(weight)


def _regression_rows(network: FreEformer, windows: Windows) -> tuple[Tensor, Tensor, Tensor]:
    """Normalised windows, the moves from their last value, and their weights, in time order."""
    count = min(len(windows), max(MAX_ROWS // windows.n_variates, 4 * FOLDS * FOLDS))
    chosen = np.sort(np.random.default_rng(0).choice(len(windows), count, replace=False))
    batch = windows.without_covariates()[chosen]
    assert batch.future_target is not None and batch.unit is not None
    inputs, frame = network.norm(batch.past_target, batch.history)
    if frame.observed is not None:
        inputs = fill_gaps(inputs, frame.observed)
    changes = ((batch.future_target.mT - frame.center) / frame.scale).float() - inputs[..., -1:]
    # An error counts by its window's scale, as it does in the training loss.
    weights = (frame.scale / batch.unit.mT).float() * changes.isfinite()
    if batch.sample_weight is not None:
        weights = weights * batch.sample_weight.mT.float()
    changes = changes.nan_to_num(0).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
    return inputs.flatten(0, 1), changes.flatten(0, 1), weights.flatten(0, 1)


def _ridge(inputs: Tensor, changes: Tensor, weights: Tensor) -> Tensor:
    """Weighted ridge coefficients, with the penalty that forecasts held-out blocks of time best.

    The strongest penalty leaves the last value repeated, which is right for a random walk.
    """
    blocks = list(
        zip(*(rows.tensor_split(FOLDS) for rows in (inputs, changes, weights)), strict=True)
    )
    # All steps share one Gram matrix. Missing targets are made up for in their own step's moment.
    share = weights.sum(0) / weights.mean(1).sum().clamp(min=1e-12)
    grams = torch.stack([(x * w.mean(1, keepdim=True)).T @ x for x, _, w in blocks])
    products = torch.stack([x.T @ (y * w) for x, y, w in blocks]) / share.clamp(min=1e-12)

    def solve(gram: Tensor, product: Tensor, penalty: float) -> Tensor:
        damped = gram.clone()
        damped.diagonal().add_(penalty * gram.diagonal().mean() + 1e-12)
        return torch.cholesky_solve(product, torch.linalg.cholesky(damped))

    errors = torch.zeros(len(PENALTIES))
    for fold, block in enumerate(blocks):
        others = [other for other in range(FOLDS) if other != fold]
        gram, product = grams[others].sum(0), products[others].sum(0)
        scored = np.random.default_rng(0).permutation(len(block[0]))[:MAX_SCORED_ROWS]
        x, y, w = (rows[scored] for rows in block)
        w = w * step_weights(y.shape[1], y.device)
        for rank, penalty in enumerate(PENALTIES):
            errors[rank] += ((x @ solve(gram, product, penalty) - y).abs() * w).sum()
    return solve(grams.sum(0), products.sum(0), PENALTIES[int(errors.argmin())])
