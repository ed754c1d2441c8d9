"""Feed a plan's batches to Lightning, on one process or many."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, DistributedSampler

from freeformer_forecast.nn.covariates import STEP_WIDTH
from freeformer_forecast.training.plan import Plan
from freeformer_forecast.training.selection import WeightSelection
from freeformer_forecast.training.shocks import shock_share, with_shocks
from freeformer_forecast.training.subsets import draw_variates
from freeformer_forecast.training.windows import Array, Batch, BatchSource, Windows

# Without gradients, batches can be larger, but only so far before they fall out of the cache.
INFERENCE_TOKENS = 2_048
# A batch shares the work on the learned attention, which grows with the square of the variates.
INFERENCE_WINDOWS = 8
MAX_CELLS = 2**24


def inference_batch_size(windows: Windows) -> int:
    # A few tensors of features are alive for each step that has future covariates.
    features = 0 if windows.future_covariates is None else 4 * STEP_WIDTH
    cells = (windows.n_columns + features) * windows.shape.length
    wanted = max(INFERENCE_TOKENS // windows.n_variates, INFERENCE_WINDOWS)
    return max(1, min(wanted, MAX_CELLS // cells))


class BatchIndices(DistributedSampler[Any]):
    """Yields each batch's window numbers, and their variates if it can ``draw`` any.

    The processes split every batch between them, so a run on many takes the same steps as on one.
    Being a DistributedSampler keeps Lightning from splitting the batches again.
    """

    def __init__(
        self,
        n_windows: Callable[[], int],
        batch_size: int,
        n_batches: int,
        *,
        seed: int | None,
        endless: bool,
        rank: int,
        world_size: int,
        draw: Callable[..., Array] | None = None,
    ) -> None:
        super().__init__(range(n_batches), world_size, rank, seed is not None, seed or 0)  # type: ignore[arg-type]
        self.n_windows, self.batch_size, self.n_batches = n_windows, batch_size, n_batches
        self.endless, self.draw = endless, draw

    def __len__(self) -> int:
        return self.n_batches

    def _pass(self, number: int, count: int) -> Array:
        if not self.shuffle:
            return np.arange(count)
        return np.random.default_rng([self.seed, number]).permutation(count)

    def __iter__(self) -> Iterator[Array | tuple[Array, Array]]:
        count = self.n_windows()
        if self.endless:
            # Short epochs take up where the last one stopped, so no window is drawn twice early.
            needed = self.n_batches * self.batch_size
            first, skip = divmod(self.epoch * needed, count)
            passes = range(first, first + (skip + needed - 1) // count + 1)
            order = np.concatenate([self._pass(number, count) for number in passes])[skip:]
        else:
            order = self._pass(self.epoch, count)
        rng = np.random.default_rng([self.seed, self.epoch, 1])
        for start in range(0, self.n_batches * self.batch_size, self.batch_size):
            batch = order[start : start + self.batch_size]
            ours = slice(self.rank % len(batch), None, self.num_replicas)
            yield (batch[ours], self.draw(rng=rng)[ours]) if self.draw else batch[ours]


def _unchanged(batch: Batch) -> Batch:
    return batch


class PlanData(LightningDataModule):
    """The loaders of a plan. ``options`` are the user's DataLoader arguments."""

    def __init__(self, plan: Plan, selection: WeightSelection, options: dict[str, Any]) -> None:
        super().__init__()
        self.plan, self.selection, self.options = plan, selection, dict(options)
        self.batch_size = plan.batch_size
        self.options.pop("batch_size", None)
        self.drop_last = self.options.pop("drop_last", False)
        shuffle = self.options.pop("shuffle", True)
        self.seed, self.shuffle = int(torch.randint(2**31, ())), shuffle
        self.shock_share = 0 if selection.is_paper else shock_share(selection.network.config)
        if refused := sorted(self.options.keys() & {"sampler", "batch_sampler", "collate_fn"}):
            raise ValueError(
                f"`dataloader_kwargs` cannot hold {refused}: whole batches are cut at once. "
                "Steer the training with `sample_weight`, `stride` or `max_samples_per_ts`."
            )

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        trainer = self.trainer
        if trainer is None or not trainer.training:
            return batch
        rng = np.random.default_rng([self.seed, trainer.global_step, trainer.global_rank + 1])
        return with_shocks(batch, self.shock_share, rng)

    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, dataloader_idx: int
    ) -> Batch:
        return batch.to(device)

    def train_dataloader(self) -> DataLoader[Batch]:
        plan = self.plan
        whole, rest = divmod(len(plan.training), self.batch_size)
        n_batches = plan.steps_per_epoch or max(1, whole + bool(rest and not self.drop_last))
        source = plan.training if plan.refit is None else plan.refit

        def n_windows() -> int:
            return len(plan.training if self.selection.search.refit_from is None else source)

        seed, draw = self.seed if self.shuffle else None, None
        if plan.subset_size:
            n_variates = self.selection.network.n_variates
            draw = partial(draw_variates, n_variates, self.batch_size, plan.subset_size)
        return self._loader(
            source, n_windows, self.batch_size, n_batches, seed, plan.is_automatic, draw
        )

    def val_dataloader(self) -> Any:
        source = self.plan.validation
        if source is None:
            return []
        batch_size = (
            inference_batch_size(source) if isinstance(source, Windows) else self.batch_size
        )
        return self._loader(source, source.__len__, batch_size, -(-len(source) // batch_size))

    def _loader(
        self,
        source: BatchSource,
        n_windows: Callable[[], int],
        batch_size: int,
        n_batches: int,
        seed: int | None = None,
        endless: bool = False,
        draw: Callable[..., Array] | None = None,
    ) -> DataLoader[Batch]:
        # Darts asks for a loader before there is a trainer, to see whether it is empty.
        trainer = self.trainer
        rank, world_size = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        indices = BatchIndices(
            n_windows,
            batch_size,
            n_batches,
            seed=seed,
            endless=endless,
            rank=rank,
            world_size=world_size,
            draw=draw,
        )
        return DataLoader(source, None, sampler=indices, collate_fn=_unchanged, **self.options)  # type: ignore[arg-type]
