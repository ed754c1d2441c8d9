"""Train on a few of each window's variates.

Variates move together, so a few from many windows teach more than all from a few.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.attention import LearnedTerm
from freeformer_forecast.nn.outputs import inverse_softplus
from freeformer_forecast.training.windows import Array, Batch

# Each of these has a row for each variate. The network also takes them with a batch axis.
_BY_VARIATE = (
    "norm.gain",
    "norm.shift",
    "norm.fallback",
    "identity",
    "cycle_amplitudes",
    "past.loadings",
    "future.effect.weight",
    "start.effects",
)


def draw_variates(n_variates: int, n_windows: int, size: int, rng: np.random.Generator) -> Array:
    """(windows, size): different variates within a window, and all equally often in a batch."""
    return np.resize(rng.permutation(n_variates), (n_windows, size))


def _rows(weight: Tensor, rows: Tensor) -> Tensor:
    # On each device, this is the lookup whose gradient is summed in a fixed order.
    if weight.is_cuda:
        return weight[rows]
    return weight.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _pairs(logits: Tensor, variates: Tensor) -> Tensor:
    """B within each subset, raised so that the others in it stand for all the other variates."""
    n_variates, size = len(logits), variates.shape[1]
    chosen = _rows(logits.flatten(), n_variates * variates[:, :, None] + variates[:, None])
    factors = chosen.new_full((size, size), (n_variates - 1) / (size - 1)).fill_diagonal_(1)
    return inverse_softplus(F.softplus(chosen) * factors + torch.finfo(chosen.dtype).eps)


def forecast_parameters(
    network: FreEformer, batch: Batch, stand_ins: dict[str, Tensor] | None = None
) -> Tensor:
    """``network.parameters_of`` for the batch's variates, with ``stand_ins`` for named weights."""
    weights = dict(stand_ins or {})
    if batch.variates is not None:
        own = network.state_dict(keep_vars=True) | weights
        weights |= {name: _rows(own[name], batch.variates) for name in _BY_VARIATE if name in own}
        for name, module in network.named_modules():
            if isinstance(module, LearnedTerm):
                weights[f"{name}.logits"] = _pairs(own[f"{name}.logits"], batch.variates)
    if not weights:
        return network.parameters_of(*batch.inputs)
    forecast = torch.func.functional_call(network, weights, batch.inputs, tie_weights=False)
    return forecast.reshape(*forecast.shape[:3], -1)
