"""The linear effects of what is known ahead: future covariates and the calendar."""

from typing import NamedTuple

import torch
from torch import Tensor

from freeformer_forecast.nn.calendar import Calendar, Cycles
from freeformer_forecast.nn.normalisation import swing

# Fitting the effects takes time that grows with the square of their number.
MAX_COVARIATES = 64


def count_terms(n_covariates: int, cycles: Cycles | None) -> int:
    """Three terms for each covariate, unless there are too many, and then the calendar's waves."""
    # Faster data has many repeats of its cycles, and the network learns them as well.
    n_waves = 2 * len(cycles.frequencies) if cycles and cycles.step >= 1 else 0
    return 3 * n_covariates * (n_covariates <= MAX_COVARIATES) + n_waves


class Known(NamedTuple):
    """What a batch knows of the steps in its look-back and its horizon."""

    lookback: int
    scores: Tensor | None
    """The future covariates, standardised: (batch, time, columns)."""
    calendar: Calendar | None
    phase: Tensor | None

    def effect(self, weights: Tensor, window: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map (rows, terms) to (batch, rows, look-back), which has no mean, and (..., horizon).

        Where the ``window`` is flat, as a stuck sensor's is, the calendar has no effect.
        """
        n_waves = 0 if self.calendar is None else self.calendar.n_features
        of_covariates, of_waves = weights.split([weights.shape[-1] - n_waves, n_waves], -1)
        parts = []
        if self.scores is not None and of_covariates.shape[-1]:
            both = of_covariates @ self._covariate_terms(self.scores)
            parts.append((both[..., : self.lookback], both[..., self.lookback :]))
        if self.calendar is not None:
            if window is not None:
                of_waves = of_waves * (window.amax(-1, keepdim=True) > 0)
            parts.append(self.calendar(of_waves, self.phase))
        past, future = (sum(others, first) for first, *others in zip(*parts, strict=True))
        level = past.mean(-1, keepdim=True)
        return past - level, future - level

    def _covariate_terms(self, scores: Tensor) -> Tensor:
        """Each step's covariates, their sizes, and those of the step before: (batch, terms, time).

        They are scaled by the look-back as the target is, so that one effect fits all windows.
        """
        scores = (scores / swing(scores[:, : self.lookback])).mT
        previous = torch.cat([scores[..., :1], scores[..., :-1]], -1)
        return torch.cat([scores, scores.abs(), previous], 1)
