"""Find and bridge missing values."""

import torch
from torch import Tensor


def may_hold(mask: Tensor) -> bool:
    """False only if ``mask`` is known to be False everywhere, so that work can be skipped."""
    # An exported graph cannot branch on its input.
    return torch.compiler.is_exporting() or bool(mask.any())


def fill_gaps(values: Tensor, observed: Tensor) -> Tensor:
    """Hold the last observed value along the last axis, and before the first, the first one.

    A row with no value becomes zero.
    """
    if not may_hold(~observed):
        return values
    steps = torch.arange(values.shape[-1], device=values.device).expand_as(values)
    seen = observed.long().cumsum(-1)
    # Slot k holds the step of the k-th observation. The missing steps all land in slot 0.
    slots = torch.cat([seen[..., :1], seen], -1).mul(0).scatter(-1, seen * observed, steps)
    return values.where(observed, 0).gather(-1, slots.gather(-1, seen.clamp(min=1)))


def masked_mean(values: Tensor, mask: Tensor, dim: int = -1) -> Tensor:
    """The mean where the float ``mask`` is 1, or 0 if it never is. The axis is kept."""
    return (values * mask).sum(dim, keepdim=True) / mask.sum(dim, keepdim=True).clamp(min=1)
