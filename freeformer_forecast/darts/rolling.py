"""Forecast any number of steps from a batch of windows."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from darts.utils.likelihood_models.torch import TorchLikelihood
from torch import Tensor

from freeformer_forecast.darts.likelihoods import as_darts_output
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.outputs import Output
from freeformer_forecast.training.windows import Batch


class Request(NamedTuple):
    n: int
    roll_size: int
    num_samples: int = 1
    parameters: bool = False
    """The likelihood's parameters, in place of samples."""
    mc_dropout: bool = False


def forecast(
    network: FreEformer, likelihood: TorchLikelihood | None, batch: Batch, request: Request
) -> Tensor:
    """(samples, batch, n, columns). For MC dropout, ``network`` is in training mode."""
    n, samples, output = request.n, request.num_samples, network.output
    # Paths differ inside the network only with dropout, or once samples are fed back.
    branches = request.mc_dropout or (likelihood is not None and n > request.roll_size)
    if samples > 1 and branches:
        batch = batch.map(lambda part: part.repeat(samples, *[1] * (part.ndim - 1)))
    copies = 1 if branches else samples

    def draw(parameters: Tensor) -> Tensor:
        if copies > 1:
            parameters = parameters.repeat(copies, 1, 1, 1)
        if likelihood is None or request.parameters:
            return output.point(parameters)
        return likelihood.sample(as_darts_output(likelihood, parameters))

    chunks = list(_roll(network, batch, request, draw))
    if likelihood is not None and request.parameters:
        parameters = torch.cat(list(_widened(output, [chunk for chunk, _ in chunks])), 1)
        result = likelihood.predict_likelihood_parameters(as_darts_output(likelihood, parameters))
    else:
        result = chunks[0][1] if len(chunks) == 1 else torch.cat([drawn for _, drawn in chunks], 1)
    return result[:, :n].unflatten(0, (samples, -1))


def _roll(
    network: FreEformer, batch: Batch, request: Request, draw: Callable[[Tensor], Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each chunk's parameters and values. Chunks start at the same steps for every ``n``."""
    window, past, future, static, position, history = batch.inputs
    assert window is not None
    for done in range(0, request.n, request.roll_size):
        end = done + network.lookback
        parameters = network.parameters_of(
            window,
            None if past is None else past[:, done:end],
            None if future is None else future[:, done : end + network.horizon],
            static,
            position + done if done and position is not None else position,
            history,
        )[:, : request.roll_size]
        values = draw(parameters)
        yield parameters, values
        if done + request.roll_size < request.n:
            window = torch.cat([window, values[: len(window)]], 1)[:, -network.lookback :]


def _widened(output: Output, chunks: list[Tensor]) -> Iterator[Tensor]:
    """Add the uncertainty of the fed-back medians to the later chunks' quantiles.

    What a chunk's squared width grows by from its first step to its last is carried on. That is
    nearly all of it for a random walk, and none of it for noise around a level.
    """
    yield chunks[0]
    carried: Tensor | float = 0.0
    for before, chunk in pairwise(chunks):
        earlier, width = ((x[..., -1:] - x[..., :1]).double().square() for x in (before, chunk))
        carried = carried + (earlier[:, -1:] - earlier[:, :1]).clamp(min=0)
        factor = (1 + carried / width).sqrt().where(width > 0, 1).to(chunk.dtype)
        median = output.point(chunk).unsqueeze(-1)
        yield median + (chunk - median) * factor
