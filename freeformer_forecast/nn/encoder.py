"""The Transformer that one branch of the spectrum passes through."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.config import NetworkConfig
from freeformer_forecast.nn.attention import FEW_TOKENS, EnhancedAttention, Tokens
from freeformer_forecast.nn.dropout import Dropout
from freeformer_forecast.nn.products import Linear, linear


def chain(inputs: Tensor, first: Tensor, second: Tensor, bias: Tensor) -> Tensor:
    """``inputs @ first.T @ second.T + bias``, multiplied in the cheaper order."""
    (middle, start), end = first.shape, len(second)
    if not torch.compiler.is_exporting():
        rows = inputs.numel() // start
        if rows * middle * (start + end) < start * end * (middle + rows):
            return linear(linear(inputs, first), second, bias)
    return linear(inputs, second @ first, bias)


class Block(nn.Module):
    """A post-norm Transformer block over variate tokens."""

    def __init__(self, n_variates: int, config: NetworkConfig) -> None:
        super().__init__()
        width, inner = config.d_model, config.d_ff or config.d_model
        # With the additions, B is sparse and comes with each batch.
        dense = "softmax" if config.additions else config.attention
        self.attention = EnhancedAttention(n_variates, width, config.n_heads, dense)
        self.attention_norm = nn.LayerNorm(width)
        self.up = Linear(width, inner)
        self.down = Linear(inner, width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.dropout = Dropout(config.dropout)

    def forward(
        self,
        tokens: Tensor,
        qkv: Tensor,
        about: Tokens,
        factors: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        attended = self.dropout(self.attention.attend(qkv, about, factors))
        tokens = self.attention_norm(tokens + attended)
        inner = self.dropout(F.gelu(self.up(tokens)))
        return self.feed_forward_norm(tokens + self.dropout(self.down(inner)))


class Encoder(nn.Module):
    """Projects each variate's extended spectrum to a token, and transforms the tokens.

    ``restore`` maps a token back to a spectrum. The caller applies it, so that it can be
    multiplied into the layers that follow.
    """

    def __init__(self, n_variates: int, n_coefficients: int, config: NetworkConfig) -> None:
        super().__init__()
        extended = config.embed_size * n_coefficients
        self.embed = Linear(extended, config.d_model)
        self.blocks = nn.ModuleList(Block(n_variates, config) for _ in range(config.n_layers))
        self.norm = nn.LayerNorm(config.d_model)
        self.restore = Linear(config.d_model, extended)

    def forward(self, window: Tensor, analysis: Tensor, extension: Tensor, about: Tokens) -> Tensor:
        """Map (batch, variates, time) to (batch, variates, d_model)."""
        # The extension has rank one and the transform is linear, so it folds into the projection.
        embed = extension @ self.embed.weight.unflatten(1, (len(extension), -1))
        first: Any = self.get_submodule("blocks.0.attention.qkv")
        (width, n_coefficients), factors = embed.shape, None
        if 2 * n_coefficients < width:
            # The first block's Q, K and V cost less from the spectrum than from the wider tokens.
            spectrum = linear(window, analysis)
            tokens = linear(spectrum, embed, self.embed.bias)
            weight, bias = first.weight @ embed, first(self.embed.bias)
            qkv = linear(spectrum, weight, bias)
            if window.shape[1] > FEW_TOKENS:
                to_values = torch.cat([weight, bias.unsqueeze(-1)], -1)[-width:]
                factors = F.pad(spectrum, (0, 1), value=1), to_values
        else:
            tokens = chain(window, analysis, embed, self.embed.bias)
            qkv = first(tokens)
        first_block, *others = self.blocks
        tokens = first_block(tokens, qkv, about, factors)
        for block in others:
            tokens = block(tokens, block.get_submodule("attention.qkv")(tokens), about)
        return self.norm(tokens)
