"""Enhanced attention: softmax attention plus a learned positive matrix, rows scaled to sum to 1."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.config import ATTENTIONS, check_choice, check_heads
from freeformer_forecast.nn.indexing import take_rows
from freeformer_forecast.nn.products import Linear, linear

# On a GPU, the fused kernel's gradient differs from run to run. Training does without it as long as
# the softmax weights are this few.
MAX_UNFUSED_WEIGHTS = 2**25
# Up to here, a product for each sequence is cheaper than one for all, which has to copy the values.
FEW_TOKENS = 64


class Links(NamedTuple):
    """A sparse S, as each token's few neighbours. Both fields are (batch, tokens, links)."""

    positions: Tensor
    weights: Tensor

    def pick(self, values: Tensor) -> Tensor:
        """The neighbours' rows of (batch, tokens, width): (batch, tokens, links, width)."""
        firsts = torch.arange(values.shape[0], device=values.device) * values.shape[1]
        return take_rows(values.flatten(0, 1).contiguous(), firsts[:, None, None] + self.positions)

    def enhance(self, attended: Tensor, values: Tensor) -> Tensor:
        """(A V + S V) / (1 + S 1)."""
        mixed = (self.pick(values) * self.weights.unsqueeze(-1)).sum(-2)
        return (attended + mixed) / (1 + self.weights.sum(-1, keepdim=True))

    def matrix(self) -> Tensor:
        """S itself: (batch, tokens, tokens)."""
        square = self.weights.new_zeros(*self.weights.shape[:2], self.weights.shape[1])
        return square.scatter_add(-1, self.positions, self.weights)


class Tokens(NamedTuple):
    """What the attention layers are told about a batch's tokens."""

    ids: Tensor | None = None
    """(batch or 1, tokens): each one's row of a dense B, or -1 if it has none. None for all."""
    links: Links | None = None
    """S, for layers that have no B of their own."""


class LearnedTerm(nn.Module):
    """The matrix S = softplus(B), and how it joins a softmax attention A.

    The rows of A sum to 1, so the enhanced output is ``(A V + S V) / (1 + S 1)``. That lets A V
    come from any fused kernel, with no batch × heads × tokens × tokens tensor.
    """

    def __init__(self, n_tokens: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.randn(n_tokens, n_tokens) + torch.eye(n_tokens))

    def check_count(self, n_tokens: int) -> None:
        if n_tokens != self.logits.shape[-1]:
            raise ValueError(
                f"This enhanced attention was built for {len(self.logits)} tokens and got "
                f"{n_tokens}. It learns a weight for each pair of tokens, so the count is fixed."
            )

    def matrix(
        self, n_tokens: int, allowed: Tensor | None = None, ids: Tensor | None = None
    ) -> Tensor:
        """S, with zeros where the boolean mask ``allowed`` is False. For ``ids``, see `Tokens`."""
        learned = F.softplus(self.logits)
        if ids is None:
            self.check_count(n_tokens)
        else:
            learned = F.pad(learned, (0, 1, 0, 1))[ids.unsqueeze(-1), ids.unsqueeze(-2)]
        return learned if allowed is None else learned * allowed

    def forward(
        self,
        attended: Tensor,
        values: Tensor,
        allowed: Tensor | None = None,
        projection: Tensor | None = None,
        ids: Tensor | None = None,
    ) -> Tensor:
        """Turn ``attended`` = A V into the enhanced output. Both are (..., tokens, width).

        With a ``projection``, V is ``values @ projection.T``, and S mixes the narrower ``values``.
        """
        learned = self.matrix(values.shape[-2], allowed, ids)
        share = 1 / (1 + learned.sum(-1, keepdim=True))
        learned = learned * share
        if values.shape[-2] <= FEW_TOKENS or learned.ndim > 2:
            mixed = learned.expand(*values.shape[:-1], -1) @ values
        else:
            by_token = values.movedim(-2, 0)
            mixed = linear(learned, by_token.flatten(1).T).view(by_token.shape).movedim(0, -2)
        if projection is not None:
            mixed = linear(mixed, projection)
        return torch.addcmul(mixed, attended, share)

    def combine(self, softmax: Tensor, allowed: Tensor | None = None) -> Tensor:
        """The enhanced weights themselves, from A of shape (..., tokens, tokens)."""
        learned = self.matrix(softmax.shape[-1], allowed)
        return (softmax + learned) / (1 + learned.sum(-1, keepdim=True))


def split_heads(tokens: Tensor, n_heads: int) -> Tensor:
    """(batch, tokens, width) to (batch, heads, tokens, width / heads)."""
    return tokens.unflatten(-1, (n_heads, -1)).transpose(1, 2)


def merge_heads(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


class EnhancedAttention(nn.Module):
    """Multi-head self-attention over a fixed number of tokens, with the learned term.

    Parameters
    ----------
    n_tokens
        Tokens in each sequence.
    d_model
        Width of a token.
    n_heads
        Attention heads. They share the learned term.
    attention
        "enhanced", or "softmax" to leave the learned term out.
    """

    def __init__(
        self, n_tokens: int, d_model: int, n_heads: int, attention: str = "enhanced"
    ) -> None:
        super().__init__()
        check_heads(d_model, n_heads)
        check_choice("attention", attention, ATTENTIONS)
        self.n_heads = n_heads
        self.qkv = Linear(d_model, 3 * d_model)
        self.learned = LearnedTerm(n_tokens) if attention == "enhanced" else None
        self.out = Linear(d_model, d_model)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (batch, tokens, d_model) to the same shape."""
        return self.attend(self.qkv(tokens), Tokens())

    def attend(
        self, qkv: Tensor, about: Tokens, factors: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """The output, from tokens already projected to (batch, tokens, 3 d_model).

        ``factors`` are narrow inputs and the weight that maps them to the values, if there are any.
        """
        parts = qkv.chunk(3, dim=-1)
        queries, keys, values = (split_heads(part, self.n_heads) for part in parts)
        n_weights = qkv.shape[0] * self.n_heads * qkv.shape[1] ** 2
        if qkv.is_cuda and qkv.requires_grad and n_weights <= MAX_UNFUSED_WEIGHTS:
            attended = merge_heads(self.softmax_weights(qkv) @ values)
        else:
            attended = merge_heads(F.scaled_dot_product_attention(queries, keys, values))
        if self.learned is not None:
            source, projection = factors or (parts[2], None)
            attended = self.learned(attended, source, projection=projection, ids=about.ids)
        elif about.links is not None:
            attended = about.links.enhance(attended, parts[2])
        return self.out(attended)

    def softmax_weights(self, qkv: Tensor) -> Tensor:
        """A itself: (batch, heads, tokens, tokens)."""
        queries, keys, _ = (split_heads(part, self.n_heads) for part in qkv.chunk(3, dim=-1))
        return (queries @ keys.mT * queries.shape[-1] ** -0.5).softmax(-1)
