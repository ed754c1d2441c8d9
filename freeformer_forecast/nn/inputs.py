"""What the network takes."""

from typing import NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    """A batch of windows in raw units, with NaN for what is missing."""

    past_target: Tensor
    """(batch, look-back, variates)."""
    past_covariates: Tensor | None = None
    """(batch, look-back, columns)."""
    future_covariates: Tensor | None = None
    """(batch, look-back + horizon, columns)."""
    static_covariates: Tensor | None = None
    """(batch, 1 or variates, columns)."""
    position: Tensor | None = None
    """(batch, look-back + horizon) step numbers on the clock, or (batch,) for the last past step.

    Without them, the calendar is left out.
    """
    history: Tensor | None = None
    """(batch, variates, 2): each series' recent mean and deviation, for flat and empty windows."""
    variates: Tensor | None = None
    """(batch or 1, variates): which column each one is, or -1 for a new one. By default, all."""
    signed: Tensor | None = None
    """(batch, variates): whether each series was negative before its window."""
    effects: Tensor | None = None
    """(batch, look-back + horizon, variates): stands in for the future covariates in training."""
    profiles: Tensor | None = None
    """(batch, variates, bins): stands in for the stored calendar profiles in training."""
    past_columns: Tensor | None = None
    """(1, columns): which past covariates are given. By default all, though only leaders count."""
