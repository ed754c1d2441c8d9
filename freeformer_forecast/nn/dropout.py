"""Dropout with a cheap mask on the CPU."""

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """Cuts four 16-bit draws from each random 64-bit word.

    torch's CPU dropout draws once for each element, which costs as much as the layers it follows.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        if not input.is_cpu or torch.compiler.is_compiling():
            return super().forward(input)
        count = input.numel()
        words = torch.empty(count // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[:count].view(input.shape)
        threshold = int(self.p * 2**16) - 2**15
        # A clamp in floating point is vectorised; a comparison and a cast from bool are not.
        kept = draws.float().sub_(threshold - 1).clamp_(0, 1).mul_(1 / (1 - self.p))
        return input * kept.to(input.dtype)
