"""Replay training steps as CUDA graphs.

A small network's step is hundreds of kernels, which take longer to launch than to run.
"""

import threading
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer, callbacks
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor, nn

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.training.loss import batch_loss
from freeformer_forecast.training.subsets import forecast_parameters
from freeformer_forecast.training.windows import Batch

# Each kind of batch keeps its own memory, and a larger one gains less.
MAX_TOKENS = 2_048
_ONLOOKERS = (
    callbacks.Checkpoint,
    callbacks.EarlyStopping,
    callbacks.LearningRateMonitor,
    callbacks.ModelSummary,
    callbacks.ProgressBar,
    callbacks.Timer,
)


def can_replay(trainer: Trainer, network: FreEformer, ours: Iterable[type[Callback]]) -> bool:
    """Whether nothing needs the Python inside a step to run, or could disturb its recording."""
    # While a graph is recorded, another thread's CUDA calls fail.
    working = [thread for thread in threading.enumerate() if not thread.daemon]
    return (
        isinstance(trainer.strategy, SingleDeviceStrategy)
        and trainer.strategy.root_device.type == "cuda"
        and trainer.precision == "32-true"
        and trainer.accumulate_grad_batches == 1
        and working == [threading.current_thread()]
        and not torch.is_anomaly_enabled()
        and all(isinstance(one, (*_ONLOOKERS, *ours)) for one in trainer.callbacks)  # type: ignore[attr-defined]
        and not any(map(_has_hooks, network.modules()))
    )


def _has_hooks(module: nn.Module) -> bool:
    on_weights = any(weight._backward_hooks for weight in module.parameters(recurse=False))
    on_calls = module._forward_pre_hooks or module._forward_hooks
    return bool(on_weights or on_calls or module._backward_pre_hooks or module._backward_hooks)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all recordings, since cuBLAS keeps a workspace for each stream for good."""
    return torch.cuda.Stream(device)


class Recording:
    """The forecast, loss and gradients of one kind of batch."""

    def __init__(self, network: FreEformer, batch: Batch) -> None:
        device = batch.past_target.device
        self.batch = batch.map(Tensor.clone)
        self.graph = torch.cuda.CUDAGraph()
        stream = _side_stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        # A rehearsal loads the kernels. It must not use up the step's random numbers.
        with torch.random.fork_rng([device]), torch.cuda.stream(stream):
            self._step(network)
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.parameters, self.loss, self.gradients = self._step(network)

    def _step(self, network: FreEformer) -> tuple[Tensor, Tensor, list[Any]]:
        # Stand-ins share the weights' memory, but not their gradients or their stream.
        trained = {name: w for name, w in network.named_parameters() if w.requires_grad}
        stand_ins: dict[str, Tensor] = {
            name: nn.Parameter(w.detach()) for name, w in trained.items()
        }
        parameters = forecast_parameters(network, self.batch, stand_ins)
        loss = batch_loss(network.output, parameters, self.batch)
        loss.backward()
        gradients = [(weight, stand_ins[name].grad) for name, weight in trained.items()]
        return parameters.detach(), loss.detach(), gradients

    def replay(self, batch: Batch) -> None:
        for slot, part in zip(self.batch, batch, strict=True):
            if slot is not None and part is not None:
                slot.copy_(part)
        self.graph.replay()

    def hand_over_gradients(self) -> None:
        for weight, gradient in self.gradients:
            weight.grad = gradient


class Replayer:
    """Records each kind of batch when it first comes."""

    def __init__(self, network: FreEformer) -> None:
        self.network = network
        self.recordings: dict[tuple[Any, ...], Recording] = {}
        self.latest: Recording | None = None

    def step(self, batch: Batch) -> Recording | None:
        """The recording, holding this batch's results; or None if the batch is too large."""
        self.latest = None
        if batch.past_target[:, 0].numel() <= MAX_TOKENS:
            kind = tuple(None if part is None else part.shape for part in batch)
            if kind not in self.recordings:
                self.recordings[kind] = Recording(self.network, batch)
            self.latest = self.recordings[kind]
            self.latest.replay(batch)
        return self.latest
