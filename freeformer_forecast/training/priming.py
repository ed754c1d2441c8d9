"""Give a new network what the training data tells in closed form, before any gradient step."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.start import Start
from freeformer_forecast.training.loss import step_weights
from freeformer_forecast.training.plan import Plan
from freeformer_forecast.training.ridge import Rows, Sums, folds, rows_of
from freeformer_forecast.training.windows import Windows, moments

# The strongest leaves the last value repeated, which is right for a random walk.
PENALTIES = (1e4, 100.0, 10.0, 1.0, 1e-1, 1e-2, 1e-3)
MAX_SCORED_ROWS = 1_024
# In a window's deviations. Without it, a window that is fitted exactly would count without bound.
LEAST_ERROR = 0.1
# One variate has far fewer rows than all, so its own weights go only part of the way.
OWN_SHARE = 0.4
LEAST_OWN_PENALTY = 0.1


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
def prime(network: FreEformer, windows: Windows, plan: Plan, shock_share: float) -> list[Tensor]:
    """Start the linear path at a ridge regression, and the rest of the network near silence.

    Returns the buffers that the hedge's start takes once the plan's held-out windows may be used.
    """
    path, start = network.linear_path, network.start
    if path is None or start is None:
        return []
    network.head.weight.mul_(0.01)
    network.head.bias.zero_()
    # A hedge keeps the start in the forecast, so it too has to withstand shocks.
    rows = partial(rows_of, network, shock_share=shock_share if plan.stretches else 0)
    summaries = [_summarise(rows(windows, runs), len(runs)) for runs in folds(windows)]
    sums, samples = zip(*summaries, strict=True)
    penalty = _best_penalty(sums, samples, network.lookback)
    plain = Sums.total(sums).solve(penalty, network.lookback)
    path.weight.copy_(_as_weight(plain, network.lookback))
    if not plan.stretches:
        start.load_state_dict(start.weights_of(path.weight))
        return []

    def refined(source: Windows) -> dict[str, Tensor]:
        runs = chain.from_iterable(rows(source, runs) for runs in folds(source))
        return _refine(start, runs, plain, penalty)

    start.load_state_dict(refined(windows))
    return list(refined(plan.refit).values()) if isinstance(plan.refit, Windows) else []


def _as_weight(coefficients: Tensor, lookback: int) -> Tensor:
    """For the values themselves, from the coefficients for their moves."""
    weight = coefficients[0].T.clone()
    weight[:, lookback - 1] += 1
    return weight


def _summarise(runs: Iterator[Rows], n_runs: int) -> tuple[Sums, Rows]:
    """A stretch's sums, and a sample of its rows to score on."""
    rng, sample = np.random.default_rng(0), []

    def sums_of(rows: Rows) -> Sums:
        kept = rng.permutation(rows.inputs.shape[1])[: MAX_SCORED_ROWS // n_runs + 1]
        sample.append([part[:, torch.from_numpy(kept)] for part in rows])
        return Sums.of(rows)

    sums = Sums.total(sums_of(rows.pooled()) for rows in runs)
    return sums, Rows(*(torch.cat(parts, 1) for parts in zip(*sample, strict=True)))


def _best_penalty(sums: tuple[Sums, ...], samples: tuple[Rows, ...], lookback: int) -> float:
    """The penalty with which the other stretches forecast each one best."""
    errors = torch.zeros(len(PENALTIES))
    for held_out, rows in zip(sums, samples, strict=True) if len(sums) > 1 else []:
        others = Sums.total(part for part in sums if part is not held_out)
        errors += torch.stack([rows.errors(others.solve(p, lookback)).sum() for p in PENALTIES])
    return PENALTIES[int(errors.argmin())]


def _refine(start: Start, runs: Iterator[Rows], plain: Tensor, penalty: float) -> dict[str, Tensor]:
    """All of the start's weights, with a window counting less the worse ``plain`` fits it.

    That is one step from a squared error toward the absolute one.
    """
    lookback, horizon = plain.shape[1:]

    def sums_of(rows: Rows) -> Sums:
        weight = rows.weights @ step_weights(horizon, plain.device)
        error = rows.errors(plain[0]) / weight.clamp(min=1e-12)
        weights = rows.weights / (error.unsqueeze(-1) + LEAST_ERROR)
        rows = Rows(start.features(rows.inputs), rows.moves, weights)
        return Sums.of(rows.pooled() if start.own is None else rows.by_variate())

    sums = Sums.total(map(sums_of, runs))
    shared = sums.pooled().solve(penalty, lookback)
    weights = {"shared": _as_weight(shared, lookback)}
    if start.own is not None:
        own = sums.left_by(shared).solve(max(penalty, LEAST_OWN_PENALTY), lookback)
        weights["own"] = OWN_SHARE * own
    return weights
