"""The search stage of `training.fit`, carried out by a Lightning Trainer."""

import copy
import signal
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor

from freeformer_forecast.darts import checkpoints
from freeformer_forecast.darts.loading import PlanData
from freeformer_forecast.darts.module import FreEformerModule
from freeformer_forecast.training.descent import Selection
from freeformer_forecast.training.held_out import held_out_loss
from freeformer_forecast.training.plan import Plan

# A strategy that forks hands back only the weights and the metrics, so the outcome rides on those.
_OUTCOME = "freeformer_search"
_PROGRESS = ("losses", "steps", "best_steps")


def _copy(source: list[Tensor], destination: list[Tensor]) -> None:
    for new, old in zip(source, destination, strict=True):
        old.copy_(new)


def averages_weights(trainer: Trainer) -> bool:
    """Whether the user has given it one of Lightning's own callbacks for that."""
    averagers = (WeightAveraging, StochasticWeightAveraging)
    return any(isinstance(one, averagers) for one in trainer.callbacks)  # type: ignore[attr-defined]


class WeightSelection(Callback):
    """Does with a `Selection` what `training.descent.descend` does.

    If one of Lightning's own callbacks averages the weights, this one leaves them to it.
    """

    selection: Selection

    def __init__(self, plan: Plan, *, may_keep_start: bool, load_best: bool) -> None:
        self.plan, self.may_keep_start, self.load_best = plan, may_keep_start, load_best
        self.is_active = False
        self.resumed: dict[str, Any] = {}
        self.live: list[Tensor] = []
        """The weights that training goes on from, while validation has the averaged ones."""
        self.buffers: dict[str, Tensor] = {}
        self.recorded_steps, self.total = -1, 0.0

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        network = pl_module.network
        if self.resumed:
            # The checkpoint's own weights are averaged and calibrated, to forecast with.
            network.load_state_dict(self.resumed["network"])
        self.buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
        self.is_active = not averages_weights(trainer)
        self.selection = Selection(network, self.plan, network.tuning)
        for name, value in self.resumed.get("selection", {}).items():
            is_weights = name not in _PROGRESS
            value = [weight.to(pl_module.device) for weight in value] if is_weights else value
            setattr(self.selection, name, value)
        if self.selection.losses or not self.may_keep_start:
            self.recorded_steps = self.selection.steps
        self._record(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self.selection.after_step()

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.total = 0.0
        if self.is_active:
            self.live = [weight.clone() for weight in self.selection.live]
            _copy(self.selection.average, self.selection.live)

    def on_validation_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self._restore_buffers(pl_module)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any
    ) -> None:
        self.total += float(outputs) * len(batch.inputs.past_target)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.is_active and self.plan.held_out is not None:
            _copy(self.live, self.selection.live)
            is_whole = (
                isinstance(trainer.limit_val_batches, float) and trainer.limit_val_batches == 1
            )
            self._record(
                trainer, pl_module, self.total / len(self.plan.held_out) if is_whole else None
            )
            trainer.should_stop |= self.selection.has_stalled

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._restore_buffers(pl_module)
        if self.is_active:
            self._record(trainer, pl_module)
            self.selection.finish()
        self.is_active = False

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Unlike the hooks above, this one runs even if there is no step to take."""
        if not self.buffers and self.resumed:
            self.on_train_start(trainer, pl_module)
            self.on_train_end(trainer, pl_module)
        progress = {name: getattr(self.selection, name) for name in _PROGRESS if self.buffers}
        if self.load_best:
            checkpoints.load_best(trainer, pl_module)
        outcome: Any = {"progress": progress, "paths": checkpoints.paths_of_run(trainer)}
        trainer.callback_metrics[_OUTCOME] = outcome

    def _record(self, trainer: Trainer, module: Any, loss: float | None = None) -> None:
        """Note the held-out loss of the averaged weights, once for each state of them."""
        selection, held_out = self.selection, self.plan.held_out
        if not self.is_active or held_out is None or self.recorded_steps == selection.steps:
            return
        if loss is None:
            was_training = module.network.training
            with selection.averaged():
                loss = held_out_loss(module.network, held_out, module.criterion)
            module.network.train(was_training)
        # All processes must come to the same decisions.
        selection.record(trainer.strategy.broadcast(loss))
        self.recorded_steps = selection.steps

    def _restore_buffers(self, module: Any) -> None:
        """Descent changes none, but Lightning's averaging rounds those that hold whole numbers."""
        if not self.is_active:
            for name, buffer in self.buffers.items():
                module.network.get_buffer(name).copy_(buffer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        """Whoever loads it to forecast wants the weights that were validated, and calibrated."""
        if not self.buffers:
            return
        network, state = copy.deepcopy(pl_module.network), checkpoint["state_dict"]
        weights = {name: state[f"network.{name}"] for name in network.state_dict()}
        if self.is_active:
            trained = (name for name, w in network.named_parameters() if w.requires_grad)
            weights |= dict(zip(trained, self.selection.average, strict=True))
        network.load_state_dict(weights | self.buffers, strict=False)
        checkpoints.calibrate_provisionally(network.cpu(), self.plan)
        state.update(network.state_dict(prefix="network."))
        if "callbacks" in checkpoint:
            kept = {name: getattr(self.selection, name) for name in ("average", "best", *_PROGRESS)}
            own = {"selection": kept, "network": pl_module.network.state_dict()}
            checkpoint["callbacks"][self.state_key] = own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.resumed = state_dict


def search(
    trainer: Trainer,
    module: FreEformerModule,
    data: PlanData,
    callback: WeightSelection,
    resume_from: str | None,
) -> tuple[Selection, checkpoints.Paths]:
    """Leaves the chosen weights in the module, on the CPU."""
    trainer.callbacks.append(callback)  # type: ignore[attr-defined]
    try:
        trainer.fit(module, datamodule=data, ckpt_path=resume_from)
    finally:
        # The user's trainer may go on to serve another model.
        trainer.callbacks.remove(callback)  # type: ignore[attr-defined]
        if trainer.received_sigterm:
            # Lightning's own exit has status 0, so a killed job would look successful.
            raise SystemExit(128 + signal.SIGTERM)
    outcome: Any = trainer.callback_metrics.pop(_OUTCOME)
    module.cpu().eval().zero_grad()
    selection = Selection(module.network, data.plan, module.network.tuning)
    vars(selection).update(outcome["progress"])
    return selection, outcome["paths"]
