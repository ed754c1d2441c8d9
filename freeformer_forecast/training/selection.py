"""Choose the weights that a fit ends with."""

import math
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from freeformer_forecast.training.loss import DIVERGED
from freeformer_forecast.training.plan import REFIT_SHARE, SEARCH_EPOCHS, Plan

REFIT_RATE = 0.6
# The average spans this share of the steps so far.
AVERAGED_SHARE = 0.15
LONGEST_AVERAGE = 1_000
# The search ends once its latest third has gained less than this share of the loss.
LEAST_GAIN = 0.002
PATIENCE = 3
# About how far the loss on one stretch of data strays by luck, as a share.
NOISE = 0.3
# About what the network gains over its linear start, before any data is seen.
TYPICAL_GAIN = 0.05
PAPER_PATIENCE = 8


def _copy(source: list[Tensor], destination: list[Tensor]) -> None:
    for new, old in zip(source, destination, strict=True):
        old.copy_(new)


class WeightSelection(Callback):
    """Validates a running average of the weights, and keeps the best one.

    If the plan held windows out, the search is followed by a short, gentle refit on all of them,
    so that the newest observations inform the weights too.
    """

    _SAVED = ("averaged", "best", "start", "losses", "refit_from")

    def __init__(self, plan: Plan, recipe: str) -> None:
        self.plan, self.is_paper = plan, recipe == "paper"
        self.live: list[Tensor] = []
        self.averaged: list[Tensor] = []
        self.best: list[Tensor] = []
        self.start: list[Tensor] = []
        self.losses: list[float] = []
        self.refit_from: int | None = None
        self._set_aside: list[Tensor] = []

    @property
    def rate_factor(self) -> float:
        """The sooner the search overfitted, the less the refit may move."""
        if self.refit_from is None:
            return 1.0
        return REFIT_RATE * min(1, (self._best_epochs + 1) / 4)

    @property
    def _best_epochs(self) -> int:
        return min(range(len(self.losses)), key=self.losses.__getitem__, default=0)

    @property
    def _has_stalled(self) -> bool:
        if self.is_paper:
            recent, gain = PAPER_PATIENCE, 0.0
        elif self.plan.is_automatic:
            recent, gain = max(PATIENCE, len(self.losses) // 3), LEAST_GAIN
        else:
            return False
        earlier = min(self.losses[:-recent], default=None)
        return earlier is not None and min(self.losses[-recent:]) >= earlier - gain * abs(earlier)

    def _snapshot(self) -> list[Tensor]:
        return [weight.clone() for weight in self.live]

    def _take_back(self) -> None:
        if self._set_aside:
            _copy(self._set_aside, self.live)
            self._set_aside = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trained = {name: p for name, p in pl_module.named_parameters() if p.requires_grad}
        self._names, self.live = list(trained), [p.detach() for p in trained.values()]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_back()
        self.averaged, self.best, self.start = (
            [weight.to(pl_module.device) for weight in resumed]
            for resumed in (self.averaged or self._snapshot(), self.best, self.start)
        )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        span = min(1 + AVERAGED_SHARE * trainer.global_step, LONGEST_AVERAGE)
        get_ema_multi_avg_fn(0 if self.is_paper else 1 - 1 / span)(self.averaged, self.live, 0)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.averaged:
            self._set_aside = self._snapshot()
            _copy(self.averaged, self.live)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # An automatic plan validates in full before training, so the starting weights can win.
        counts = self.plan.is_automatic or not trainer.sanity_checking
        if counts and self.refit_from is None:
            loss = float(trainer.callback_metrics["val_loss"])
            if not math.isfinite(loss):
                raise ValueError(DIVERGED)
            if loss < min(self.losses, default=math.inf):
                self.best = self._snapshot()
            self.losses.append(loss)
            self.start = self.start or self.best
        self._take_back()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        done = trainer.current_epoch + 1
        stalled = self._has_stalled
        if self.refit_from is not None:
            trainer.should_stop |= done >= self.refit_from + REFIT_SHARE * self._best_epochs
        elif self.plan.refit is None:
            trainer.should_stop |= stalled
        elif stalled or trainer.should_stop or done >= SEARCH_EPOCHS:
            self.refit_from = done
            self._adopt(self._trusted())
            self.best = []

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._adopt(self._trusted() or self.averaged)
        self.live, self.averaged, self.best, self.start = [], [], [], []

    def _trusted(self) -> list[Tensor]:
        """The best weights, drawn back toward the start as far as their gain may be luck."""
        if not self.best or self.plan.stretches is None or not self.losses[0] > 0:
            return self.best
        gain = 1 - min(self.losses) / self.losses[0]
        signal = gain**2 + TYPICAL_GAIN**2
        trust = signal / (signal + NOISE**2 / self.plan.stretches)
        return [start.lerp(best, trust) for start, best in zip(self.start, self.best, strict=True)]

    def _adopt(self, weights: list[Tensor]) -> None:
        if weights:
            _copy(weights, self.live)
            _copy(weights, self.averaged)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Whoever loads the checkpoint to forecast wants the weights that were validated.
        if self.averaged:
            checkpoint["state_dict"].update(zip(self._names, self.averaged, strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {"live": self.live} | {name: getattr(self, name) for name in self._SAVED}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._set_aside = state_dict["live"]
        for name in self._SAVED:
            setattr(self, name, state_dict[name])
        if not self.plan.is_automatic:
            self.refit_from = None
