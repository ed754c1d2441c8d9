"""ONNX export: raw values in, raw forecasts out, at any batch size."""

import copy
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from freeformer_forecast.files import staged
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.outputs import NegativeBinomial
from freeformer_forecast.training.windows import HISTORY_ROWS


def _history(rows: Tensor) -> Tensor:
    """What ``Windows`` gives a flat or empty window, from (batch, time, variates)."""
    observed = ~rows.isnan()
    low = rows.where(observed, torch.inf).amin(1, keepdim=True).double()
    offsets = (rows.double() - low).where(observed, 0)
    # With no value at all this is 0 / 0, and the network uses its training statistics.
    count = observed.double().sum(1, keepdim=True)
    mean = offsets.sum(1, keepdim=True) / count
    variance = (offsets - mean).where(observed, 0).square().sum(1, keepdim=True) / count
    return torch.cat([low + mean, variance.sqrt()], 1).mT


class _Exported(nn.Module):
    def __init__(self, network: FreEformer) -> None:
        super().__init__()
        self.network = network

    def forward(
        self,
        past_target: Tensor,
        past_covariates: Tensor | None = None,
        future_covariates: Tensor | None = None,
        static_covariates: Tensor | None = None,
        last_time: Tensor | None = None,
    ) -> Tensor:
        network, cycles = self.network, self.network.cycles
        rows = past_target.shape[1]
        window = past_target.index_select(1, torch.arange(-network.lookback, 0) + rows)
        is_recent = torch.arange(rows) >= rows - network.lookback - HISTORY_ROWS
        history = _history(past_target.where(is_recent.unsqueeze(-1), torch.nan))
        position = None if cycles is None or last_time is None else cycles.position(last_time)
        forecast = network(
            window, past_covariates, future_covariates, static_covariates, position, history
        )
        if isinstance(network.output, NegativeBinomial):
            # As Darts gives them: r and p.
            mean, dispersion = forecast.unbind(-1)
            return torch.stack([1 / dispersion, 1 - 1 / (1 + mean * dispersion)], -1)
        return forecast


def export_onnx(
    network: FreEformer,
    path: Path,
    example: dict[str, Tensor],
    columns: dict[str, list[str]],
    **options: Any,
) -> None:
    """``example`` holds one window's inputs by name. ``options`` go to ``torch.onnx.export``."""
    # Sizes of 1 would be taken for constants.
    inputs = {name: torch.cat([one, one]) for name, one in example.items()}
    inputs["past_target"] = inputs["past_target"].repeat(1, 3, 1)
    if network.cycles is not None:
        inputs["last_time"] = torch.zeros(2, dtype=torch.int64)
    shapes: dict[str, dict[int, Any]] = {name: {0: Dim("batch")} for name in inputs}
    shapes["past_target"][1] = Dim("rows", min=network.lookback)
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    # The exporter reports on its own internals, and on packages that this graph does not use.
    with warnings.catch_warnings(action="ignore"):
        logger.setLevel(logging.ERROR)
        try:
            settings: dict[str, Any] = {"output_names": ["forecast"], "verbose": False} | options
            program = torch.onnx.export(
                _Exported(copy.deepcopy(network)).cpu().eval(),
                kwargs=inputs,
                dynamic_shapes=shapes,
                **settings,
            )
        finally:
            logger.setLevel(level)
    assert program is not None
    facts = {"columns": columns, "input_chunk_length": network.lookback}
    program.model.metadata_props.update({name: json.dumps(fact) for name, fact in facts.items()})
    with staged(path) as stand_in:
        program.save(stand_in)
