"""Choose a network's hedge on validation data, part of whose gain is luck."""

from collections.abc import Callable

import torch
from torch import Tensor

from freeformer_forecast.nn import FreEformer
from freeformer_forecast.nn.hedge import Hedge, pulled
from freeformer_forecast.training.windows import Batch

TRUSTS = (0.2, 0.4, 0.6, 0.8, 1.0)
FIRST_TRUST = 0.4
# Moving an interval's centre mostly pays only with covariates, which the network overfits.
FIRST_SPREAD_TRUST = 1.0
FIRST_SPREAD_TRUST_WITH_COVARIATES = 0.8
# Over a few steps, rises and falls do differ. Far ahead, the difference is mostly a passing drift.
MIRRORED_HORIZON = 48
# The share of the loss that a change of 1 has to gain on a single stretch of data.
TRUST_TOLL = 2.5
ASYMMETRY_TOLL = 0.65
PULL_TOLL = 0.005


def _is_point(network: FreEformer) -> bool:
    return network.output.n_parameters == 1


def _asymmetries(network: FreEformer) -> tuple[float, ...]:
    is_mirrored = network.horizon >= MIRRORED_HORIZON and _is_point(network)
    return (0.0, 1.0) if is_mirrored else (1.0,)


def first_hedge(network: FreEformer) -> Hedge:
    """What does best on most data, before any is seen."""
    if _is_point(network):
        return Hedge(FIRST_TRUST, min(_asymmetries(network)))
    has_covariates = network.past or network.future
    return Hedge(FIRST_SPREAD_TRUST_WITH_COVARIATES if has_covariates else FIRST_SPREAD_TRUST)


def _losses_and_forecast(
    network: FreEformer, batch: Batch, loss: Callable[[Tensor], Tensor], hedges: list[Hedge]
) -> tuple[Tensor, Tensor]:
    start = network.starting_forecast(
        batch.past_target, batch.future_covariates, batch.position, batch.history
    )
    own, trusted = network.hedge, {}
    for asymmetry in {hedge.asymmetry for hedge in (own, *hedges)}:
        network.hedge = Hedge(1, asymmetry)
        trusted[asymmetry] = network.parameters_of(*batch.inputs)
    network.hedge = own

    def forecast(hedge: Hedge) -> Tensor:
        parameters = trusted[hedge.asymmetry]
        blend = start.lerp(network.output.point(parameters), hedge.trust)
        if hedge.pull:
            _, frame = network.norm(batch.past_target, batch.history)
            blend = pulled(blend.mT, batch.past_target.mT, frame.scale, hedge.pull).mT
        return network.output.moved(parameters, blend)

    own_forecast = forecast(own)
    losses = {
        hedge: loss(own_forecast if hedge == own else forecast(hedge))
        for hedge in dict.fromkeys(hedges)
    }
    return torch.stack([losses[hedge] for hedge in hedges]), own_forecast


class HedgeSearch:
    """Each validation uses the hedge that did best in the last, and tries all the others.

    Without ``stretches``, the amount of validation data, the network keeps the hedge that it has.
    """

    _SAVED = ("prior", "validated", "next", "best")

    def __init__(self, network: FreEformer, stretches: float | None) -> None:
        self.network, self.stretches = network, stretches
        self.blends = [Hedge(trust, share) for share in _asymmetries(network) for trust in TRUSTS]
        self.prior = self.validated = self.next = network.hedge
        self.in_training = self.best = Hedge() if stretches else network.hedge
        self._losses: list[Tensor] = []

    @property
    def options(self) -> list[Hedge]:
        """Every blend, and then each pull. A pull is too slow to try with every blend."""
        pulls = (0.0, 1.0) if _is_point(self.network) else (0.0,)
        return self.blends + [self.validated._replace(pull=pull) for pull in pulls]

    def with_toll(self, loss: float, hedge: Hedge) -> float:
        """The loss, raised by what a move from the prior could gain by luck."""
        if not self.stretches:
            return loss
        toll = TRUST_TOLL * (hedge.trust - self.prior.trust) ** 2
        toll += ASYMMETRY_TOLL * abs(hedge.asymmetry - self.prior.asymmetry)
        toll += PULL_TOLL * abs(hedge.pull - self.prior.pull)
        return loss + abs(loss) * toll / self.stretches

    def start_validation(self) -> None:
        self.network.hedge = self.validated = self.next
        self._losses = []

    def validate(self, batch: Batch, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """As ``network.parameters_of``, noting each option's loss on the way."""
        losses, parameters = _losses_and_forecast(self.network, batch, loss, self.options)
        self._losses.append(len(parameters) * losses)
        return parameters

    def choose_next(self, over_processes: Callable[[Tensor], Tensor]) -> None:
        if self._losses:
            totals = over_processes(torch.stack(self._losses).sum(0)).tolist()
            tolled = list(zip(map(self.with_toll, totals, self.options), self.options, strict=True))
            (_, blend), (_, pull) = min(tolled[: len(self.blends)]), min(tolled[len(self.blends) :])
            self.next = blend._replace(pull=pull.pull)

    def state_dict(self) -> dict[str, tuple[float, ...]]:
        return {name: tuple(getattr(self, name)) for name in self._SAVED}

    def load_state_dict(self, state: dict[str, tuple[float, ...]]) -> None:
        for name in self._SAVED:
            setattr(self, name, Hedge(*state[name]))
        if not self.stretches:
            self.in_training = self.next = self.validated
