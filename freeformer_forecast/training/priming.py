"""Give a new network what the training data tells in closed form, before any gradient step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.normalisation import fill_gaps
from freeformer_forecast.training.loss import step_weights
from freeformer_forecast.training.shocks import with_shocks
from freeformer_forecast.training.windows import Array, Batch, Windows, moments

PENALTIES = (1e4, 100.0, 10.0, 1.0, 1e-1, 1e-2, 1e-3)
FOLDS = 4
MAX_ROWS = 2**17
MAX_CELLS = 2**26
CELLS_PER_RUN = 2**19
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
def prime(network: FreEformer, windows: Windows, shock_share: float = 0) -> None:
    """Start the linear path at a ridge regression, and the rest of the network near silence."""
    if network.linear_path is None:
        return
    network.head.weight.mul_(0.01)
    network.head.bias.zero_()
    weight = _ridge([_summarise(network, windows, runs, shock_share) for runs in _folds(windows)]).T
    weight[:, -1] += 1
    network.linear_path.weight.copy_(weight)
    network.linear_start.copy_(weight)


class _Fold(NamedTuple):
    """The sums that a weighted regression needs from one stretch of time, and rows to score on."""

    gram: Tensor
    product: Tensor
    step_weight: Tensor
    rows: tuple[Tensor, ...]


def _folds(windows: Windows) -> list[list[Array]]:
    """Runs of consecutive windows, for each fold.

    Neighbouring windows cancel each other's noise, which windows drawn at random do not.
    """
    cells = windows.n_variates * windows.shape.length
    run_length = max(1, CELLS_PER_RUN // cells)
    count = min(len(windows), max(min(MAX_CELLS // cells, MAX_ROWS // windows.n_variates), FOLDS))
    n_runs = min(len(windows), max(FOLDS, count // run_length))
    runs = [
        part[-(count // n_runs + 1) :] for part in np.array_split(np.arange(len(windows)), n_runs)
    ]
    groups = np.array_split(np.arange(n_runs), min(FOLDS, n_runs))
    return [[runs[number] for number in group] for group in groups]


def _rows(network: FreEformer, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Normalised windows, the moves from their last value, and those moves' weights."""
    assert batch.future_target is not None and batch.unit is not None
    inputs, frame = network.norm(batch.past_target, batch.history)
    if frame.observed is not None:
        inputs = fill_gaps(inputs, frame.observed)
    future = batch.future_target.mT.contiguous()
    changes = ((future - frame.center) / frame.scale).float() - inputs[..., -1:]
    # An error counts by its window's scale, as it does in the training loss.
    weights = (frame.scale / batch.unit.mT).float().expand_as(changes)
    if not changes.sum().isfinite():
        weights, changes = weights * changes.isfinite(), changes.nan_to_num(0)
    if batch.sample_weight is not None:
        weights = weights * batch.sample_weight.mT.float()
    changes = changes.clamp_(-MAX_DEVIATIONS, MAX_DEVIATIONS)
    return inputs.flatten(0, 1), changes.flatten(0, 1), weights.flatten(0, 1)


def _summarise(
    network: FreEformer, windows: Windows, runs: list[Array], shock_share: float
) -> _Fold:
    gram = torch.zeros(windows.lookback, windows.lookback)
    product = torch.zeros(windows.lookback, windows.horizon)
    step_weight, scored = torch.zeros(windows.horizon), []
    rng, plain = np.random.default_rng(0), windows.without_covariates()
    shock_rng = np.random.default_rng(runs[0][0])
    for run in runs:
        x, y, w = _rows(network, with_shocks(plain[run], shock_share, shock_rng))
        gram.addmm_((x * w.mean(1, keepdim=True)).T, x)
        product.addmm_(x.T, y * w)
        step_weight += w.sum(0)
        kept = torch.from_numpy(rng.permutation(len(x))[: MAX_SCORED_ROWS // len(runs) + 1])
        scored.append((x[kept], y[kept], w[kept] * step_weights(windows.horizon, w.device)))
    return _Fold(gram, product, step_weight, tuple(map(torch.cat, zip(*scored, strict=True))))


def _ridge(folds: list[_Fold]) -> Tensor:
    """Weighted ridge coefficients, with the penalty that forecasts held-out stretches best.

    The strongest penalty leaves the last value repeated, which is right for a random walk. Older
    steps are penalised more, so a long look-back on little data can still use its recent ones.
    """
    age = torch.arange(len(folds[0].gram), 0.0, -1)
    age /= age.mean()

    def solutions(parts: list[_Fold], penalties: Sequence[float]) -> Iterator[Tensor]:
        gram, product, step_weight = (
            torch.stack(sums).sum(0) for sums in list(zip(*parts, strict=True))[:3]
        )
        # All steps share one Gram matrix, so a step with missing targets is scaled up to it.
        product *= step_weight.mean() / step_weight.clamp(min=1e-12)
        for penalty in penalties:
            damped = gram.clone()
            damped.diagonal().add_(penalty * age * gram.diagonal().mean() + 1e-12)
            yield torch.cholesky_solve(product, torch.linalg.cholesky(damped))

    errors = torch.zeros(len(PENALTIES))
    for held_out in folds if len(folds) > 1 else []:
        x, y, w = held_out.rows
        others = [fold for fold in folds if fold is not held_out]
        for rank, coefficients in enumerate(solutions(others, PENALTIES)):
            errors[rank] += ((x @ coefficients - y).abs() * w).sum()
    return next(solutions(folds, [PENALTIES[int(errors.argmin())]]))
