"""The paper's Transformer: from a window, through its spectrum, to the head's hidden layer."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Attention(nn.Module):
    """Self-attention over the variates. Enhanced, it is (A V + S V) / (1 + S 1), S learned."""

    def __init__(self, n_variates: int, d_model: int, n_heads: int, enhanced: bool) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.qkv = nn.Linear(d_model, 3 * d_model)
        logits = {"logits": torch.zeros(n_variates, n_variates)}
        self.learned = nn.ParameterDict(logits) if enhanced else None
        self.out = nn.Linear(d_model, d_model)

    def forward(self, tokens: Tensor) -> Tensor:
        parts = self.qkv(tokens).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.n_heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        if self.learned is not None:
            learned = F.softplus(self.learned["logits"])
            attended = (attended + learned @ parts[2]) / (1 + learned.sum(-1, keepdim=True))
        return self.out(attended)


class Block(nn.Module):
    """A post-norm Transformer block. ``isolation`` drops a token's whole attention output."""

    def __init__(
        self, attention: Attention, d_model: int, d_ff: int, dropout: float, isolation: float
    ) -> None:
        super().__init__()
        self.attention = attention
        self.attention_norm = nn.LayerNorm(d_model)
        self.up = nn.Linear(d_model, d_ff)
        self.down = nn.Linear(d_ff, d_model)
        self.feed_forward_norm = nn.LayerNorm(d_model)
        self.dropout = nn.Dropout(dropout)
        self.isolation = nn.Dropout1d(isolation)

    def forward(self, tokens: Tensor, context: Tensor | float = 0.0) -> Tensor:
        """``context`` joins only the residual stream: this block's attention does not see it."""
        attended = self.isolation(self.dropout(self.attention(tokens)))
        tokens = self.attention_norm(tokens + context + attended)
        inner = self.dropout(F.gelu(self.up(tokens)))
        return self.feed_forward_norm(tokens + self.dropout(self.down(inner)))


class Encoder(nn.Module):
    """Maps one branch of each variate's spectrum to a token, through the blocks, and back."""

    def __init__(self, n_inputs: int, d_model: int, blocks: list[Block]) -> None:
        super().__init__()
        self.embed = nn.Linear(n_inputs, d_model)
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(d_model)
        self.restore = nn.Linear(d_model, n_inputs)

    def forward(self, spectrum: Tensor, context: Tensor) -> Tensor:
        first, *others = self.blocks
        tokens = first(self.embed(spectrum), context)
        for block in others:
            tokens = block(tokens)
        return self.restore(self.norm(tokens))


class SpectralMixer(nn.Module):
    """Extension, transform, an encoder per branch, inverse transform, shortcut, first head layer.

    The basis comes with the weights, as two (branches, coefficients, look-back) buffers.
    """

    analysis: Tensor
    synthesis: Tensor

    def __init__(
        self,
        lookback: int,
        embed_size: int,
        head_width: int,
        is_fourier: bool,
        branches: str,
        encoder: Callable[[int], Encoder],
    ) -> None:
        super().__init__()
        half = lookback // 2 + 1 if is_fourier else (lookback + 1) // 2
        n_branches, n_coefficients = (1, 2 * half) if branches == "joint" else (2, half)
        for name in ("analysis", "synthesis"):
            self.register_buffer(name, torch.zeros(n_branches, n_coefficients, lookback))
        self.extension = nn.Parameter(torch.ones(embed_size))
        self.encoders = nn.ModuleList(
            encoder(embed_size * n_coefficients) for _ in range(2 if branches == "separate" else 1)
        )
        self.head = nn.Linear(embed_size * lookback, head_width)

    def forward(self, window: Tensor, context: Tensor) -> Tensor:
        """Map (batch, variates, time) to (batch, variates, head width), before the activation."""
        total = extended = window.unsqueeze(-2) * self.extension[:, None]
        for branch in range(len(self.analysis)):
            encoder = self.encoders[branch % len(self.encoders)]
            spectrum = extended @ self.analysis[branch].T
            encoded = encoder(spectrum.flatten(-2), context).unflatten(-1, spectrum.shape[-2:])
            total = total + encoded @ self.synthesis[branch]
        return self.head(total.flatten(-2))
