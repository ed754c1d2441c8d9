"""Gradient descent: the optimiser, the choice of weights, and a plain loop that uses both."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import get_ema_multi_avg_fn

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.training.held_out import held_out_loss
from freeformer_forecast.training.loss import DIVERGED, Criterion, losses
from freeformer_forecast.training.plan import Plan
from freeformer_forecast.tuning import Tuning

PAPER_RATE = 1e-4
WARM_UP_STEPS = 10

MakeOptimiser = Callable[[], Optimizer]


def default_optimiser(network: FreEformer, plan: Plan, **options: Any) -> Optimizer:
    """The recipe's optimiser. ``options`` override its arguments."""
    tuning, config = network.tuning, network.config
    trained = {name: w for name, w in network.named_parameters() if w.requires_grad}
    if plan.is_paper:
        published: dict[str, Any] = {"lr": PAPER_RATE, "fused": True}
        return Adam(trained.values(), **published | options)
    rate = tuning.rate * min(1, 32 / config.d_model) ** 0.75
    settings = {
        "lr": rate,
        "betas": (0.9, 0.99),
        "weight_decay": tuning.weight_decay,
        "fused": True,
    }
    is_gentle = config.pretrained and config.additions and "lr" not in options
    gentle = [name for name in trained if is_gentle and name.startswith(("trunk.", "head."))]
    groups: list[dict[str, Any]] = [
        {"params": [weight for name, weight in trained.items() if name not in gentle]},
        {"params": [trained[name] for name in gentle], "lr": tuning.pretrained_rate},
    ]
    return AdamW([group for group in groups if group["params"]], **settings | options)


def default_schedule(optimiser: Optimizer, plan: Plan) -> LambdaLR:
    """It steps with every batch. The paper halves the rate each epoch after the second.

    Ours warms up and then stays level, since averaging the weights does the work of a decay.
    """
    if plan.is_paper:
        return LambdaLR(optimiser, lambda step: 0.5 ** max(0, step // plan.steps_per_epoch - 1))
    return LambdaLR(optimiser, lambda step: min(1, (step + 1) / WARM_UP_STEPS))


class Selection:
    """Keeps an EMA of the weights, and the one with the lowest held-out loss (early stopping)."""

    def __init__(self, network: nn.Module, plan: Plan, tuning: Tuning) -> None:
        self.plan, self.tuning = plan, tuning
        self.live = [weight.detach() for weight in network.parameters() if weight.requires_grad]
        self.average, self.best = self._snapshot(), self._snapshot()
        self.losses: list[float] = []
        """Of the starting weights, and then of each epoch."""
        self.steps = self.best_steps = 0

    def _snapshot(self) -> list[Tensor]:
        return [weight.clone() for weight in self.live]

    def _adopt(self, weights: list[Tensor]) -> None:
        for live, weight in zip(self.live, weights, strict=True):
            live.copy_(weight)

    def after_step(self) -> None:
        self.steps += 1
        span = 1 if self.plan.is_paper else 1 + self.tuning.average_share * self.steps
        get_ema_multi_avg_fn(1 - 1 / span)(self.average, self.live, 0)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within it, the network has the averaged weights."""
        live = self._snapshot()
        self._adopt(self.average)
        try:
            yield
        finally:
            self._adopt(live)

    def record(self, loss: float) -> None:
        """Take the held-out loss of the averaged weights."""
        if not math.isfinite(loss):
            raise ValueError(DIVERGED)
        bars = [first - self.plan.margin * abs(first) for first in self.losses[:1]]
        if loss < min([*self.losses, *bars], default=math.inf):
            self.best, self.best_steps = [weight.clone() for weight in self.average], self.steps
        self.losses.append(loss)

    @property
    def has_stalled(self) -> bool:
        patience, trained = self.plan.patience, self.losses[1:]
        if patience is None or len(trained) <= patience:
            return False
        # The first steps often lose a little, so the starting weights are a bar only from half-way.
        if 2 * len(trained) >= self.plan.epochs and min(trained) > self.losses[0]:
            return True
        earlier, gain = min(trained[:-patience]), self.tuning.least_gain * (not self.plan.is_paper)
        return min(trained[-patience:]) >= earlier - gain * abs(earlier)

    def finish(self) -> None:
        """Leave the chosen weights in the network."""
        self._adopt(self.best if self.losses else self.average)


def descend(
    network: FreEformer,
    plan: Plan,
    criterion: Criterion | None = None,
    make_optimiser: MakeOptimiser | None = None,
    rate_factor: float = 1.0,
) -> Selection:
    """Carry out a plan in plain torch, on the network's device."""
    selection, device = Selection(network, plan, network.tuning), network.head.weight.device
    optimiser = make_optimiser() if make_optimiser else default_optimiser(network, plan)
    for group in optimiser.param_groups:
        group["lr"] *= rate_factor
    schedule = default_schedule(optimiser, plan)
    for epoch in range(plan.epochs + 1):
        if plan.held_out is not None:
            with selection.averaged():
                selection.record(held_out_loss(network, plan.held_out, criterion))
        if epoch == plan.epochs or selection.has_stalled:
            break
        network.train()
        for key in plan.batches(epoch):
            batch = plan.training[key].to(device)
            optimiser.zero_grad()
            point_loss, spread_loss = losses(network.decompose(batch.inputs), batch, criterion)
            (point_loss + spread_loss()).backward()
            optimiser.step()
            schedule.step()
            selection.after_step()
    selection.finish()
    network.eval().zero_grad()
    return selection
