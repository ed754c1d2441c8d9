"""Correct intervals for having been learned on data that the network has seen."""

from collections import defaultdict

import numpy as np
import torch

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.outputs import Spread
from freeformer_forecast.training.plan import Plan
from freeformer_forecast.training.windows import BatchSource, fixed_sample

MOST_WINDOWS = 1_024
MOST_TOKENS = 16_384
BATCHES = 8
# A factor beyond these would follow a single calm or wild spell.
FACTORS = (0.8, 2.0)
# A network can learn this many training windows by heart, and four times as many hardly at all.
FEW_WINDOWS = 2_000
# About how far the factor strays by chance.
LUCK = 0.1


def _needed_factor(
    network: FreEformer, output: Spread, validation: BatchSource, weights: dict[str, torch.Tensor]
) -> float:
    """The factor at which the output's intervals would cover the validation data as stated."""
    count = min(MOST_WINDOWS, max(MOST_TOKENS // network.n_variates, BATCHES))
    chosen = fixed_sample(validation, count)
    needed = defaultdict(list)
    for indices in np.array_split(chosen, min(BATCHES, len(chosen))):
        batch = validation[indices]
        assert batch.future_target is not None
        forecast = torch.func.functional_call(network, weights, batch.inputs)
        errors = batch.future_target - output.point(forecast)
        for coverage, (down, up) in output.intervals(forecast).items():
            ratios = errors.abs() / up.where(errors > 0, down)
            needed[coverage].append(ratios[ratios.isfinite()].numpy())
    pooled = {coverage: np.concatenate(parts) for coverage, parts in needed.items()}
    factors = [np.quantile(ratios, coverage) for coverage, ratios in pooled.items() if len(ratios)]
    return float(np.median(factors or [1]))


@torch.no_grad()
def widen_intervals(network: FreEformer, plan: Plan, weights: dict[str, torch.Tensor]) -> None:
    """Scale the intervals about their centre, toward covering the validation data as stated.

    If the network has gone on to train on that data, ``weights`` are those that it had before.
    """
    output = network.output
    if not isinstance(output, Spread) or plan.validation is None or output.n_parameters == 1:
        return
    factor = np.clip(_needed_factor(network, output, plan.validation, weights), *FACTORS)
    # The training data speaks for a factor of 1, so meet halfway; unless it was learnt by heart.
    shortness = np.clip(2 * (FEW_WINDOWS / len(plan.training)) ** 0.5 - 1, 0, 1)
    shortfall = max(0, np.log(factor))
    overfit = shortness * shortfall**2 / (shortfall**2 + LUCK**2)
    output.widening.fill_(factor ** ((1 + overfit) / 2))
