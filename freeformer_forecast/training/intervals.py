"""Correct quantiles for having been learned on data that the network has seen."""

import numpy as np
import torch

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.outputs import Quantiles
from freeformer_forecast.training.windows import BatchSource

MOST_WINDOWS = 1_024
MOST_TOKENS = 16_384
BATCHES = 8
# Narrowing would only follow a calm spell, and a larger factor a single wild one.
FACTORS = (1.0, 2.0)


@torch.no_grad()
def widen_intervals(
    network: FreEformer, validation: BatchSource | None, weights: dict[str, torch.Tensor]
) -> None:
    """Scale the quantiles about their median, toward covering the validation data as stated.

    If the network has gone on to train on that data, ``weights`` are those that it had before.
    """
    output = network.output
    if not isinstance(output, Quantiles) or validation is None or not output.median:
        return
    count = min(MOST_WINDOWS, max(MOST_TOKENS // network.n_variates, BATCHES))
    chosen = np.random.default_rng(0).permutation(len(validation))[:count]
    needed = []
    for indices in np.array_split(chosen, min(BATCHES, len(chosen))):
        batch = validation[indices]
        assert batch.future_target is not None
        quantiles = torch.func.functional_call(network, weights, batch.inputs)
        median = output.point(quantiles).unsqueeze(-1)
        errors, offsets = batch.future_target.unsqueeze(-1) - median, quantiles - median
        # For each pair of levels, the factor at which it would just reach each value.
        reach = offsets.flip(-1).where(errors > 0, offsets)[..., : output.median]
        needed.append((errors / reach).flatten(0, -2).numpy())
    coverages = 1 - 2 * output.levels[: output.median].numpy()
    pairs = zip(np.concatenate(needed).T, coverages, strict=True)
    factors = [np.quantile(s[np.isfinite(s)], c) for s, c in pairs if np.isfinite(s).any()]
    # The training data speaks for a factor of 1, and either may be the more typical. Meet halfway.
    output.widening.fill_(np.clip(np.median(factors or [1]), *FACTORS) ** 0.5)
