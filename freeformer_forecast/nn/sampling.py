"""Sample joint paths, through a Gaussian copula over steps and columns."""

from functools import singledispatch

import torch
from torch import Tensor

from freeformer_forecast.nn.forecast import Forecast
from freeformer_forecast.nn.network import FreEformer


@singledispatch
def sample_paths(
    network: FreEformer, forecast: Forecast, variates: Tensor | None, count: int
) -> Tensor:
    """(batch, variates, steps, count), from torch's generator. The output gives the marginals."""
    sides = forecast.spread.sides.sum(-2)
    batch, n_variates, n = sides.shape
    horizon, by_step = network.horizon, network.calibration.step_loadings
    by_column = network.columns(variates)["loadings"].unsqueeze(0)

    def over_steps(rows: int, steps: int) -> Tensor:
        loadings = by_step[:steps]
        common = torch.randn(count, batch, rows, loadings.shape[1], device=sides.device)
        own = torch.randn(count, batch, rows, steps, device=sides.device)
        return common.to(loadings) @ loadings.T + own.to(loadings) * _remainder(loadings).T

    chunks: list[Tensor] = []
    for done in range(0, n, horizon):
        steps = min(horizon, n - done)
        scores = by_column @ over_steps(by_column.shape[-1], steps)
        scores = scores + _remainder(by_column) * over_steps(n_variates, steps)
        if chunks:
            # Whatever spread a step has beyond the first pass's is error carried over.
            fresh = (
                (sides[..., :steps] / sides[..., done : done + steps]).nan_to_num(1).clamp(max=1)
            )
            scores = fresh * scores + (1 - fresh.square()).sqrt() * chunks[-1][..., -1:]
        chunks.append(scores)
    return network.output.at_scores(forecast, torch.cat(chunks, -1).movedim(0, -1))


def _remainder(loadings: Tensor) -> Tensor:
    """The deviation that the common factors leave of a unit variance."""
    return (1 - loadings.square().sum(-1, keepdim=True)).clamp(min=0).sqrt()
