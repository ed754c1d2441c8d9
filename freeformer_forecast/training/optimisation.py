"""The default optimisers and rate schedules."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from freeformer_forecast.config import NARROW_VARIATES
from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.attention import LearnedTerm
from freeformer_forecast.training.plan import Plan

RATE = 4e-3
COVARIATE_RATE = 8e-3
REFERENCE_WIDTH = 32
REFERENCE_LOOKBACK = 96
# The learned attention starts as unit noise, which a short fit must be able to undo. In wide
# windows the noise averages out, and there are too many pairs to learn that fast.
LEARNED_TERM_BOOST = 10
WARM_UP_STEPS = 10
# Covariates let the network tell windows apart and learn them by heart, the sooner the fewer.
COVARIATE_DECAY = 0.5
REFERENCE_WINDOWS = 6_000
PAPER_RATE = 1e-4


def default_optimiser(
    network: FreEformer, recipe: str, options: dict[str, Any], plan: Plan, *, fused: bool
) -> Optimizer:
    """The recipe's optimiser. ``options`` override its arguments."""
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    if recipe == "paper":
        published: dict[str, Any] = {"lr": PAPER_RATE, "fused": fused}
        return Adam(trained, **published | options)
    rate = RATE if network.future is None else COVARIATE_RATE
    rate *= min(1, REFERENCE_WIDTH / network.config.d_model) ** 0.75
    rate *= min(1, REFERENCE_LOOKBACK / network.lookback) ** 0.75
    # A batch of wide windows holds few of them, so its gradient is noisy.
    width = plan.subset_size or network.n_variates
    rate *= min(1, max(0.5, (NARROW_VARIATES / width) ** 0.5))
    settings: dict[str, Any] = {"lr": rate, "betas": (0.9, 0.99), "fused": fused}
    if network.future is not None:
        settings["weight_decay"] = COVARIATE_DECAY * min(1, REFERENCE_WINDOWS / len(plan.training))
    settings |= options
    if "lr" in options or width > NARROW_VARIATES:
        return AdamW(trained, **settings)
    boosted = {module.logits for module in network.modules() if isinstance(module, LearnedTerm)}
    groups: list[dict[str, Any]] = [{"params": [w for w in trained if w not in boosted]}]
    if fast := [w for w in trained if w in boosted]:
        groups.append(
            {"params": fast, "lr": LEARNED_TERM_BOOST * settings["lr"], "weight_decay": 0}
        )
    return AdamW(groups, **settings)


def default_schedule(
    optimiser: Optimizer, recipe: str, factor: Callable[[], float]
) -> dict[str, Any]:
    """Lightning's description of the recipe's schedule.

    The paper halves the rate each epoch after the second. Ours warms up and then stays level:
    averaging the weights does the work of a decay, and leaves every epoch a fair candidate.
    """
    if recipe == "paper":
        halving = LambdaLR(optimiser, lambda epoch: 0.5 ** max(0, epoch - 1))
        return {"scheduler": halving, "interval": "epoch"}
    warm_up = LambdaLR(optimiser, lambda step: min(1, (step + 1) / WARM_UP_STEPS) * factor())
    return {"scheduler": warm_up, "interval": "step"}


def clip_gradients(network: nn.Module) -> None:
    """A likelihood's gradient is unbounded where a tight forecast meets a jump."""
    nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
