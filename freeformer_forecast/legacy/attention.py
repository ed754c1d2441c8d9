"""An old model's attention matrices."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from freeformer_forecast.diagnostics import AttentionReport, explain
from freeformer_forecast.legacy.adapter import OldNetwork, stands_in_for
from freeformer_forecast.legacy.spectral import Attention
from freeformer_forecast.nn.bases import branch_names
from freeformer_forecast.nn.inputs import Inputs


@stands_in_for(explain)
@torch.no_grad()
def _explain(
    network: OldNetwork, inputs: Inputs, names: Sequence[Any], past_names: Sequence[Any] = ()
) -> AttentionReport:
    seen: list[dict[str, Tensor]] = []

    def record(attention: Any, arguments: tuple[Tensor]) -> None:
        parts = attention.qkv(arguments[0]).unflatten(-1, (3, attention.n_heads, -1))
        queries, keys, _ = parts.permute(2, 0, 3, 1, 4)
        softmax = (queries @ keys.mT * keys.shape[-1] ** -0.5).softmax(-1)
        seen.append({"softmax": softmax.mean((0, 1))})
        if attention.learned is not None:
            seen[-1]["learned"] = F.softplus(attention.learned["logits"])
        seen[-1]["combined"] = F.normalize(torch.stack([*seen[-1].values()]).sum(0), p=1, dim=-1)

    layers = [module for module in network.modules() if isinstance(module, Attention)]
    hooks = [layer.register_forward_pre_hook(record) for layer in layers]
    try:
        network.decompose(inputs)
    finally:
        for hook in hooks:
            hook.remove()
    config, order = network.config, slice(None) if inputs.variates is None else inputs.variates[0]
    places = product(branch_names(config.basis, config.branches), range(config.n_layers))
    return AttentionReport(
        {
            (*place, kind): pd.DataFrame(matrix[order][:, order].cpu().numpy(), names, names)
            # A hedged network goes on to the windows upside down.
            for place, matrices in zip(places, seen, strict=False)
            for kind, matrix in matrices.items()
        }
    )
