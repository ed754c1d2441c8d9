"""Choose the weights that a fit ends with."""

import math
from dataclasses import asdict
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.training.hedging import HedgeSearch
from freeformer_forecast.training.loss import DIVERGED
from freeformer_forecast.training.plan import REFIT_SHARE, SEARCH_EPOCHS, Plan
from freeformer_forecast.training.search import Search

REFIT_RATE = 0.6
# The average spans this share of the steps so far.
AVERAGED_SHARE = 0.15
LONGEST_AVERAGE = 1_000


def _copy(source: list[Tensor], destination: list[Tensor]) -> None:
    for new, old in zip(source, destination, strict=True):
        old.copy_(new)


class WeightSelection(Callback):
    """Validates a running average of the weights, and keeps the best, with its hedge.

    If the plan held windows out, the search is followed by a short, gentle refit on all of them,
    so that the newest observations inform the weights too.
    """

    _SAVED = ("averaged", "best", "before_refit", "final_start")

    def __init__(self, network: FreEformer, plan: Plan, recipe: str) -> None:
        self.network, self.plan, self.is_paper = network, plan, recipe == "paper"
        self.search = Search()
        self.hedges = HedgeSearch(network, plan.stretches)
        self.live: list[Tensor] = []
        self.averaged: list[Tensor] = []
        self.best: list[Tensor] = []
        self.before_refit: list[Tensor] = []
        self.final_start: list[Tensor] = []
        self._set_aside: list[Tensor] = []
        self._names: list[str] = []

    @property
    def is_choosing_hedge(self) -> bool:
        return bool(self.plan.stretches) and self.search.refit_from is None

    @property
    def weights_before_refit(self) -> dict[str, Tensor]:
        """The last weights that had not trained on the held-out windows, if a refit followed."""
        names = [*self._names, *(f"network.start.{name}" for name in self._start)]
        saved, own = dict(zip(names, self.before_refit, strict=False)), self.network.state_dict()
        return {name: saved[key].cpu() for name in own if (key := f"network.{name}") in saved}

    @property
    def _start(self) -> dict[str, Tensor]:
        return dict(self.network.start.named_buffers()) if self.network.start else {}

    @property
    def rate_factor(self) -> float:
        """The sooner the search overfitted, the less the refit may move."""
        if self.search.refit_from is None:
            return 1.0
        return REFIT_RATE * min(1, (self.search.best_epochs + 1) / 4)

    @property
    def _has_stalled(self) -> bool:
        if self.is_paper:
            return self.search.has_stalled_as_published
        return self.plan.is_automatic and self.search.has_stalled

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
        self.averaged, self.best = (
            [weight.to(pl_module.device) for weight in resumed]
            for resumed in (self.averaged or self._snapshot(), self.best)
        )

    def on_train_batch_start(self, *_: Any) -> None:
        self.network.hedge = self.hedges.in_training

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.network.hedge = self.hedges.validated
        span = min(1 + AVERAGED_SHARE * trainer.global_step, LONGEST_AVERAGE)
        get_ema_multi_avg_fn(0 if self.is_paper else 1 - 1 / span)(self.averaged, self.live, 0)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.averaged:
            self._set_aside = self._snapshot()
            _copy(self.averaged, self.live)
        self.hedges.start_validation()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # An automatic plan validates in full before training, so the starting weights can win.
        counts = self.plan.is_automatic or not trainer.sanity_checking
        if counts and self.search.refit_from is None:
            loss = float(trainer.callback_metrics["val_loss"])
            if not math.isfinite(loss):
                raise ValueError(DIVERGED)
            if self.search.record(self.hedges.with_toll(loss, self.network.hedge)):
                self.best, self.hedges.best = self._snapshot(), self.network.hedge
            self.hedges.choose_next(trainer.strategy.reduce)
        self._take_back()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        search, done = self.search, trainer.current_epoch + 1
        stalled = self._has_stalled
        if search.refit_from is not None:
            trainer.should_stop |= done >= search.refit_from + REFIT_SHARE * search.best_epochs
        elif self.plan.refit is None:
            trainer.should_stop |= stalled
        elif stalled or trainer.should_stop or done >= SEARCH_EPOCHS:
            search.refit_from = done
            self.hedges.next = self.hedges.best
            self._adopt(self.best)
            start = list(self._start.values())
            if self.best:
                self.before_refit = [weight.to("cpu", copy=True) for weight in self.best + start]
            if self.final_start:
                _copy(self.final_start, start)
            self.best, self.final_start = [], []

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._adopt(self.best or self.averaged)
        self.network.hedge = self.hedges.best
        self.live, self.averaged, self.best = [], [], []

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
        weights = {name: getattr(self, name) for name in ("live", *self._SAVED)}
        return weights | {"search": asdict(self.search), "hedges": self.hedges.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._set_aside = state_dict["live"]
        for name in self._SAVED:
            setattr(self, name, state_dict[name])
        self.hedges.load_state_dict(state_dict["hedges"])
        search = Search(**state_dict["search"])
        self.search = search if self.plan.is_automatic else Search(losses=search.losses)
