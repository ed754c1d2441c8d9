"""ONNX export: raw values in, raw forecasts out, at any batch size."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from freeformer_forecast.clock import Clock
from freeformer_forecast.files import staged
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.outputs import NegativeBinomial
from freeformer_forecast.training.windows import HISTORY_ROWS

# torch writes no older opset, and converting down gives a file that onnxruntime rejects.
LEAST_OPSET = 18


def _moments(rows: Tensor) -> Tensor:
    """The mean and deviation of (batch, time, variates), as (batch, variates, 2)."""
    observed = ~rows.isnan()
    low = rows.where(observed, torch.inf).amin(1, keepdim=True).double()
    offsets = (rows.double() - low).where(observed, 0)
    # With no value at all this is 0 / 0, and the network uses its training statistics.
    count = observed.double().sum(1, keepdim=True)
    mean = offsets.sum(1, keepdim=True) / count
    variance = (offsets - mean).where(observed, 0).square().sum(1, keepdim=True) / count
    return torch.cat([low + mean, variance.sqrt()], 1).mT


class _Exported(nn.Module):
    """Cuts a window as `Windows` does, in operations that ONNX has."""

    def __init__(self, network: FreEformer, clock: Clock | None) -> None:
        super().__init__()
        self.network, self.clock = network, clock

    def forward(
        self,
        past_target: Tensor,
        past_covariates: Tensor | None = None,
        future_covariates: Tensor | None = None,
        static_covariates: Tensor | None = None,
        last_time: Tensor | None = None,
    ) -> Tensor:
        network, rows = self.network, past_target.shape[1]
        ahead = network.shift + torch.arange(1, network.horizon + 1)
        steps = torch.cat([torch.arange(1 - network.lookback, 1), ahead])
        wanted = steps + (rows - 1)

        def padded(values: Any) -> Any:
            """Before a series' first row, everything is missing."""
            if values is None:
                return None
            return values.where(wanted[: values.shape[1], None] >= 0, torch.nan)

        window = padded(past_target.index_select(1, wanted[: network.lookback].clamp(min=0)))
        is_recent = torch.arange(rows) >= rows - network.lookback - HISTORY_ROWS
        history = _moments(past_target.where(is_recent.unsqueeze(-1), torch.nan))
        is_flat = ~(_moments(window)[..., 1:] > 0)
        position = None
        if self.clock is not None and last_time is not None:
            position = self.clock.positions_from_seconds(last_time, steps)
            position = position.where(wanted >= 0, torch.nan)
        forecast = network(
            window,
            padded(past_covariates),
            padded(future_covariates),
            static_covariates,
            position,
            history.where(is_flat & (wanted[0] > 0), torch.nan),
            signed=(past_target < 0).any(1),
        )
        if isinstance(network.output, NegativeBinomial):
            # As Darts gives them: r and p.
            mean, dispersion = forecast.unbind(-1)
            return torch.stack([1 / dispersion, 1 - 1 / (1 + mean * dispersion)], -1)
        return forecast


def export_onnx(
    network: FreEformer,
    path: Path,
    *,
    clock: Clock | None = None,
    dtype: torch.dtype = torch.float32,
    static_rows: int = 1,
    metadata: dict[str, Any] | None = None,
    external_data: bool = False,
    **options: Any,
) -> None:
    """Write a network as an ONNX graph.

    Parameters
    ----------
    network, path
        What to export, and where to.
    clock
        The clock that it was fitted on. With calendar cycles, the graph then takes ``last_time``.
    dtype
        The precision of the graph's inputs and output.
    static_rows
        Rows of static covariates: 1, or one for each variate.
    metadata
        Entries for the file's metadata, as values that JSON takes.
    external_data
        Keep the weights in a second file, ``path`` + ".data".
    **options
        For ``torch.onnx.export``.
    """
    if (options.get("opset_version") or LEAST_OPSET) < LEAST_OPSET:
        raise ValueError(
            f"`opset_version` must be at least {LEAST_OPSET}, the oldest that torch's exporter "
            f"writes; got {options['opset_version']}."
        )
    if not options.get("dynamo", True):
        raise ValueError("`dynamo=False` selects torch's old exporter, which cannot write this.")
    inputs = _example(network, clock, dtype, static_rows)
    shapes: dict[str, dict[int, Any]] = {name: {0: Dim("batch")} for name in inputs}
    shapes["past_target"][1] = Dim("rows")
    settings: dict[str, Any] = {"output_names": ["forecast"], "verbose": False} | options
    module = _Exported(copy.deepcopy(network), clock).cpu().eval()
    with staged(path) as stand_in, _quiet_exporter():
        program = torch.onnx.export(module, kwargs=inputs, dynamic_shapes=shapes, **settings)
        assert program is not None
        facts = {"input_chunk_length": network.lookback} | (metadata or {})
        program.model.metadata_props.update({name: json.dumps(one) for name, one in facts.items()})
        for node in program.model.graph:
            # Stack traces, which name the user's folders and outweigh the weights.
            node.metadata_props.clear()
        program.save(stand_in, external_data=external_data)


def _example(
    network: FreEformer, clock: Clock | None, dtype: torch.dtype, static_rows: int
) -> dict[str, Tensor]:
    """The inputs that the network uses. A batch of 1 would be taken for a constant."""
    n_past, n_future, n_static = network.n_covariates
    sizes = {
        "past_target": (3 * network.lookback, network.n_variates),
        "past_covariates": (network.lookback, n_past),
        "future_covariates": (network.lookback + network.horizon, n_future),
        "static_covariates": (static_rows, n_static),
    }
    inputs = {name: torch.zeros(2, *size, dtype=dtype) for name, size in sizes.items() if size[1]}
    if network.cycles is not None and clock is not None:
        inputs["last_time"] = torch.zeros(2, dtype=torch.int64)
    return inputs


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It reports on its own internals, and on packages that this graph does not use."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
