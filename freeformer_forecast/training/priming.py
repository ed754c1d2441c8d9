"""Give a new network what the training data tells in closed form, before any gradient step."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.start import Start
from freeformer_forecast.training.loss import step_weights
from freeformer_forecast.training.plan import Plan
from freeformer_forecast.training.ridge import Rows, Sums, effect_rows, folds, rows_of
from freeformer_forecast.training.windows import Array, Windows, fixed_sample

# The strongest leaves the last value repeated, which is right for a random walk.
PENALTIES = (1e4, 100.0, 10.0, 1.0, 1e-1, 1e-2, 1e-3)
MAX_SCORED_ROWS = 1_024
# The effects are fitted on this many forecast steps, and on this many steps in all.
MAX_EFFECT_STEPS = (2**17, 2**21)
# One variate has far fewer rows than all, so its own weights go only part of the way.
OWN_SHARE = 0.4
LEAST_OWN_PENALTY = 0.1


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
    targets, steps = windows.without_covariates(), step_weights(network.horizon, path.weight.device)
    plain, penalty = _regress(targets, partial(rows, targets), network.lookback, steps)
    path.weight.copy_(_as_weight(plain, network.lookback))
    if not plan.stretches:
        start.load_state_dict(start.weights_of(path.weight))
        return []

    def refined(source: Windows) -> dict[str, Tensor]:
        source = source.without_covariates(but_future=start.effects is not None)
        effects = None
        if start.effects is not None:
            effects = _effects(network, source, plain[0], n_terms=start.effects.shape[1])
        runs = chain.from_iterable(rows(source, runs, effects=effects) for runs in folds(source))
        weights = _refine(start, runs, plain, penalty)
        return weights if effects is None else weights | {"effects": effects}

    start.load_state_dict(refined(windows))
    return list(refined(plan.refit).values()) if isinstance(plan.refit, Windows) else []


def _as_weight(coefficients: Tensor, lookback: int) -> Tensor:
    """For the values themselves, from the coefficients for their moves."""
    weight = coefficients[0].T.clone()
    weight[:, lookback - 1] += 1
    return weight


def _effects(network: FreEformer, windows: Windows, plain: Tensor, n_terms: int) -> Tensor:
    """The linear effects of the future covariates and the calendar: (variates, terms)."""
    count = min(MAX_EFFECT_STEPS[0] // windows.horizon, MAX_EFFECT_STEPS[1] // windows.shape.length)
    windows = windows.subset(np.sort(fixed_sample(windows, count)))

    def rows(runs: list[Array]) -> Iterator[Rows]:
        return (effect_rows(network, windows[run], plain, n_terms) for run in runs)

    effects, _ = _regress(windows, rows, 0, torch.ones(windows.n_variates))
    return effects[0].T


def _regress(
    windows: Windows, rows: Callable[[list[Array]], Iterator[Rows]], lookback: int, counts: Tensor
) -> tuple[Tensor, float]:
    """Coefficients, and the penalty with which the other stretches forecast each one best.

    ``counts`` says how much the error in each column of the moves counts in that choice.
    """
    sums, samples = zip(
        *(_summarise(rows(runs), len(runs)) for runs in folds(windows)), strict=True
    )
    errors = torch.zeros(len(PENALTIES))
    for held_out, sample in zip(sums, samples, strict=True) if len(sums) > 1 else []:
        others = Sums.total(part for part in sums if part is not held_out)
        fits = (others.solve(penalty, lookback) for penalty in PENALTIES)
        errors += torch.stack([(sample.errors(fit) @ counts).sum() for fit in fits])
    penalty = PENALTIES[int(errors.argmin())]
    return Sums.total(sums).solve(penalty, lookback), penalty


def _summarise(runs: Iterator[Rows], n_runs: int) -> tuple[Sums, Rows]:
    """A stretch's sums, and a sample of its rows to score on."""
    rng, sample = np.random.default_rng(0), []

    def sums_of(rows: Rows) -> Sums:
        kept = rng.permutation(rows.inputs.shape[1])[: MAX_SCORED_ROWS // n_runs + 1]
        sample.append([part[:, torch.from_numpy(kept)] for part in rows])
        return Sums.of(rows)

    sums = Sums.total(sums_of(rows.pooled()) for rows in runs)
    return sums, Rows(*(torch.cat(parts, 1) for parts in zip(*sample, strict=True)))


def _refine(start: Start, runs: Iterator[Rows], plain: Tensor, penalty: float) -> dict[str, Tensor]:
    """The start's weights for the window, fitted nearer to the absolute error than ``plain``."""
    lookback = plain.shape[1]

    def sums_of(rows: Rows) -> Sums:
        rows = rows.reweighted(plain[0])._replace(inputs=start.features(rows.inputs))
        return Sums.of(rows.pooled() if start.own is None else rows.by_variate())

    sums = Sums.total(map(sums_of, runs))
    shared = sums.pooled().solve(penalty, lookback)
    weights = {"shared": _as_weight(shared, lookback)}
    if start.own is not None:
        own = sums.left_by(shared).solve(max(penalty, LEAST_OWN_PENALTY), lookback)
        weights["own"] = OWN_SHARE * own
    return weights
