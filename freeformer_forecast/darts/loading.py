"""Feed a plan's batches to Lightning, on one process or many."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader

from freeformer_forecast.training.held_out import inference_batch_size
from freeformer_forecast.training.plan import Key, Plan
from freeformer_forecast.training.windows import Batch


def loader_options(given: dict[str, Any] | None) -> dict[str, Any]:
    """The user's ``dataloader_kwargs``. Every batch is full, so ``drop_last`` has nothing to do."""
    options = {name: value for name, value in (given or {}).items() if name != "drop_last"}
    if refused := sorted(options.keys() & {"sampler", "batch_sampler", "collate_fn"}):
        raise ValueError(
            f"`dataloader_kwargs` cannot hold {refused}: whole batches are cut at once. "
            "Steer the training with `sample_weight`, `stride` or `max_samples_per_ts`."
        )
    return options


def _unchanged(batch: Batch) -> Batch:
    return batch


@dataclass
class Batches:
    """Not a DataLoader, whose sampler Lightning would replace."""

    dataset: Any
    keys: Callable[[], Iterable[Key]]
    count: int
    options: dict[str, Any]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        keys = list(self.keys())
        if self.options:
            options: Any = self.options | {"sampler": keys, "collate_fn": _unchanged}
            yield from DataLoader(self.dataset, None, **options)
        else:
            yield from map(self.dataset.__getitem__, keys)


class PlanData(LightningDataModule):
    """The loaders of a plan. Lightning's tuner may change ``batch_size``."""

    def __init__(self, plan: Plan, options: dict[str, Any]) -> None:
        super().__init__()
        self.plan, self.batch_size, self.options = plan, plan.batch_size, dict(options)
        self.options.pop("batch_size", None)
        self.shuffle = self.options.pop("shuffle", True)

    def state_dict(self) -> dict[str, Any]:
        """So that a resumed run draws the batches that it would have drawn."""
        return {"seed": self.plan.seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.plan = replace(self.plan, **state_dict)

    def train_dataloader(self) -> Batches:
        plan = self.plan
        return Batches(plan.training, self._training_keys, plan.steps_per_epoch, self.options)

    def _training_keys(self) -> Iterator[Key]:
        """The processes split every batch, so a run on many takes the same steps as on one."""
        trainer: Any = self.trainer
        plan = replace(self.plan, batch_size=self.batch_size)
        epoch = 0 if trainer.overfit_batches else trainer.current_epoch
        ours = slice(trainer.global_rank % plan.batch_size, None, trainer.world_size)
        for step, key in enumerate(plan.batches(epoch), epoch * plan.steps_per_epoch):
            indices, *variates = key if isinstance(key, tuple) else (key,)
            if not self.shuffle:
                indices = (step * len(indices) + np.arange(len(indices))) % len(plan.training)
            yield (indices[ours], variates[0][ours]) if variates else indices[ours]

    def val_dataloader(self) -> Any:
        """The held-out sample is small, so every process takes all of it."""
        if (windows := self.plan.held_out) is None:
            return []
        size = inference_batch_size(windows)
        keys = np.split(np.arange(len(windows)), range(size, len(windows), size))
        return Batches(windows, lambda: keys, len(keys), {})
