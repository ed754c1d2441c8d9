"""Weighted ridge regressions from windows to their moves, summed a few windows at a time."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.normalisation import fill_gaps
from freeformer_forecast.training.loss import step_weights
from freeformer_forecast.training.shocks import with_shocks
from freeformer_forecast.training.windows import Array, Batch, Windows

FOLDS = 4
MAX_ROWS = 2**17
MAX_CELLS = 2**26
CELLS_PER_RUN = 2**19
# A jump after a nearly flat window is thousands of deviations, and would rule a squared error.
MAX_DEVIATIONS = 20.0
# In a window's deviations. Without it, a window that is fitted exactly would count without bound.
LEAST_ERROR = 0.1
ROUNDING = 4 * torch.finfo(torch.float32).eps


class Rows(NamedTuple):
    """Normalised windows, the moves from their last value, and those moves' weights.

    Each is (groups, rows, columns), for one regression in each group.
    """

    inputs: Tensor
    moves: Tensor
    weights: Tensor

    def pooled(self) -> "Rows":
        return Rows(*(part.flatten(0, 1).unsqueeze(0) for part in self))

    def by_variate(self) -> "Rows":
        """From the order that ``rows_of`` gives, in which a group is a window."""
        return Rows(*(part.transpose(0, 1) for part in self))

    def errors(self, coefficients: Tensor) -> Tensor:
        """Each move's weighted absolute error."""
        return (self.inputs @ coefficients).sub_(self.moves).abs_().mul_(self.weights)

    def reweighted(self, coefficients: Tensor) -> "Rows":
        """With a window counting less the worse ``coefficients`` fit it.

        That is one step from a squared error toward the absolute one.
        """
        steps = step_weights(self.moves.shape[-1], self.moves.device)
        error = self.errors(coefficients) @ steps / (self.weights @ steps).clamp(min=1e-12)
        return self._replace(weights=self.weights / (error.unsqueeze(-1) + LEAST_ERROR))


class Sums(NamedTuple):
    """What a regression needs from its rows."""

    gram: Tensor
    product: Tensor
    step_weight: Tensor

    @classmethod
    def of(cls, rows: Rows) -> Self:
        x, y, w = rows
        return cls((x * w.mean(-1, keepdim=True)).mT @ x, x.mT @ (y * w), w.sum(-2, keepdim=True))

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        remaining = iter(parts)
        total = cls(*(part.clone() for part in next(remaining)))
        for sums in remaining:
            for running, part in zip(total, sums, strict=True):
                running += part
        return total

    def pooled(self) -> "Sums":
        return Sums(*(part.sum(0, keepdim=True) for part in self))

    @property
    def _level_product(self) -> Tensor:
        # All steps share one Gram matrix, so a step with missing targets is scaled up to it.
        mean = self.step_weight.mean(-1, keepdim=True)
        return self.product * (mean / self.step_weight.clamp(min=1e-12))

    def left_by(self, coefficients: Tensor) -> "Sums":
        """For the moves that ``coefficients`` leave unexplained."""
        product = self._level_product - self.gram @ coefficients
        return Sums(self.gram, product, torch.ones_like(self.step_weight))

    def solve(self, penalty: float, lookback: int) -> Tensor:
        """(groups, columns, horizon). The first ``lookback`` columns are the window's steps.

        Older steps are penalised more, so a long look-back on little data can use its recent ones.
        """
        age = torch.arange(lookback, 0.0, -1)
        shares = F.pad(age / age.mean(), (0, self.gram.shape[-1] - lookback), value=1)
        damped = self.gram.clone()
        diagonal = damped.diagonal(dim1=1, dim2=2)
        # Smooth windows are all but collinear, and rounding can leave their sums indefinite.
        rounding = ROUNDING * diagonal.sum(-1, keepdim=True) + 1e-12
        diagonal += (penalty * shares * diagonal[:, : lookback or None].mean()).maximum(rounding)
        return torch.cholesky_solve(self._level_product, torch.linalg.cholesky(damped))


def folds(windows: Windows) -> list[list[Array]]:
    """Runs of consecutive windows, for each stretch of time.

    Neighbouring windows cancel each other's noise, which windows drawn at random do not.
    """
    cells = windows.n_columns * windows.shape.length
    run_length = max(1, CELLS_PER_RUN // cells)
    count = min(len(windows), max(min(MAX_CELLS // cells, MAX_ROWS // windows.n_variates), FOLDS))
    n_runs = min(len(windows), max(FOLDS, count // run_length))
    runs = [
        part[-(count // n_runs + 1) :] for part in np.array_split(np.arange(len(windows)), n_runs)
    ]
    groups = np.array_split(np.arange(n_runs), min(FOLDS, n_runs))
    return [[runs[number] for number in group] for group in groups]


def rows_of(
    network: FreEformer,
    windows: Windows,
    runs: list[Array],
    shock_share: float,
    effects: Tensor | None = None,
) -> Iterator[Rows]:
    """Each run's rows, as (windows, variates, columns), less the known terms' ``effects``."""
    rng = np.random.default_rng(runs[0][0])
    return (_rows(network, with_shocks(windows[run], shock_share, rng), effects) for run in runs)


def effect_rows(network: FreEformer, batch: Batch, plain: Tensor, n_terms: int) -> Rows:
    """From what ``plain`` fails to foresee of each known term, to what it does of the variates.

    That keeps two series that merely wander alike from passing for cause and effect. The rows are
    (windows, steps, columns).
    """
    rows = _rows(network, batch, None)
    known = network.known(rows.inputs, batch.future_covariates, batch.position)
    past, future = known.effect(torch.eye(n_terms))
    surprises, misses = future - past[..., -1:] - past @ plain, rows.moves - rows.inputs @ plain
    return Rows(surprises.mT, misses.mT, rows.reweighted(plain).weights.mT)


def _rows(network: FreEformer, batch: Batch, effects: Tensor | None) -> Rows:
    assert batch.future_target is not None and batch.unit is not None
    inputs, frame = network.norm(batch.past_target, batch.history)
    if frame.observed is not None:
        inputs = fill_gaps(inputs, frame.observed)
    future = batch.future_target.mT.contiguous()
    future = ((future - frame.center) / frame.scale).float()
    if effects is not None:
        known = network.known(inputs, batch.future_covariates, batch.position)
        on_past, on_future = known.effect(effects, inputs)
        inputs, future = inputs - on_past, future - on_future
    moves = future - inputs[..., -1:]
    # An error counts by its window's scale, as it does in the training loss.
    weights = (frame.scale / batch.unit.mT).float().expand_as(moves)
    if not moves.sum().isfinite():
        weights, moves = weights * moves.isfinite(), moves.nan_to_num(0)
    if batch.sample_weight is not None:
        weights = weights * batch.sample_weight.mT.float()
    return Rows(inputs, moves.clamp_(-MAX_DEVIATIONS, MAX_DEVIATIONS), weights)
