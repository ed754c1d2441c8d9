"""One thin adapter for each library's layout and mask convention.

An adapter becomes the class of the layer that it enhances, so it reads that layer's attributes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freeformer_forecast.nn.attention import LearnedTerm, merge_heads, split_heads

# Libraries block a pair with -inf, or with a large negative number in its place.
BLOCKING_BIAS = -1e4


class Call(NamedTuple):
    n_tokens: int
    like: Tensor
    """Has the layer's device and precision."""


def is_same(first: Tensor, second: Tensor) -> bool:
    return first is second or torch.equal(first, second)


def _bias(like: Tensor, *masks: Tensor | None) -> Tensor | None:
    """The sum of the masks as additive scores. In a boolean mask, True blocks."""
    biases = [
        mask.to(like.dtype)
        if mask.is_floating_point()
        else like.new_zeros(mask.shape).masked_fill(mask, -torch.inf)
        for mask in masks
        if mask is not None
    ]
    return sum(biases[1:], biases[0]) if biases else None


def _future(n_tokens: int, like: Tensor) -> Tensor:
    return like.new_ones((n_tokens, n_tokens), dtype=torch.bool).triu(1)


class Adapter(nn.Module):
    replaces: str
    projected_by: str | None = None
    learned: LearnedTerm

    @classmethod
    def fits(cls, layer: nn.Module) -> bool:
        kind = type(layer)
        return f"{kind.__module__.partition('.')[0]}.{kind.__name__}" == cls.replaces

    @staticmethod
    def inspect(layer: Any, query: Tensor, key: Tensor, *_: Any) -> Call | None:
        """What a call with the original's arguments attends over; None for cross-attention."""
        raise NotImplementedError

    @staticmethod
    def check(layer: Any, name: str) -> None:
        """Refuse the options that enhanced attention cannot keep."""

    def attend(
        self,
        heads: tuple[Tensor, Tensor, Tensor],
        bias: Tensor | None,
        dropout: float,
        *,
        need_weights: bool,
        scale: float | None = None,
        scores: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and weights for queries, keys and values of (batch, heads, tokens, width).

        Dropout stays where the layer had it, on the softmax weights.
        """
        queries, keys, values = heads
        for part in (queries, keys):
            self.learned.check_count(part.shape[-2])
        allowed = None if bias is None else bias > BLOCKING_BIAS
        dropout = dropout if self.training else 0.0
        if not need_weights:
            attended = F.scaled_dot_product_attention(*heads, bias, dropout, scale=scale)
            return self.learned(attended, values, allowed), None
        if scores is None:
            scores = queries @ keys.mT * (scale or queries.shape[-1] ** -0.5)
            scores = scores if bias is None else scores + bias
        weights = self.learned.combine(F.dropout(scores.softmax(-1), dropout), allowed)
        return weights @ values, weights


class EnhancedMultiheadAttention(Adapter, nn.MultiheadAttention):
    replaces = "torch.MultiheadAttention"

    @classmethod
    def fits(cls, layer: nn.Module) -> bool:
        return type(layer) is nn.MultiheadAttention

    @staticmethod
    def inspect(layer: Any, query: Tensor, key: Tensor, *_: Any) -> Call | None:
        return (
            Call(query.shape[-2 if layer.batch_first else 0], query)
            if is_same(query, key)
            else None
        )

    @staticmethod
    def check(layer: Any, name: str) -> None:
        if layer.bias_k is not None or layer.add_zero_attn:
            raise ValueError(
                f"The layer {name!r} adds keys of its own (`add_bias_kv` or `add_zero_attn`), "
                "which the learned term has no place for. Leave it out with `include`."
            )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        is_batched = query.ndim == 3
        time_first = is_batched and not self.batch_first
        separate = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        matrices = separate if self.in_proj_weight is None else self.in_proj_weight.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        projected = map(F.linear, (query, key, value), matrices, biases, strict=True)
        by_batch = (
            x.transpose(0, 1) if time_first else x.view(-1, *x.shape[-2:]) for x in projected
        )
        queries, keys, values = (split_heads(x, self.num_heads) for x in by_batch)

        n_tokens = keys.shape[-2]
        if attn_mask is None and is_causal:
            attn_mask = _future(n_tokens, query)
        elif attn_mask is not None and attn_mask.ndim == 3:
            attn_mask = attn_mask.unflatten(0, (-1, self.num_heads))
        padding = None if key_padding_mask is None else key_padding_mask.reshape(-1, 1, 1, n_tokens)
        bias = _bias(queries, attn_mask, padding)
        heads, weights = self.attend(
            (queries, keys, values), bias, self.dropout, need_weights=need_weights
        )

        output = self.out_proj(merge_heads(heads))
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if is_batched else weights[0]
        if time_first:
            output = output.transpose(0, 1)
        return output if is_batched else output[0], weights


class EnhancedFullAttention(Adapter):
    """iTransformer's. It takes and gives (batch, tokens, heads, width)."""

    replaces = "neuralforecast.FullAttention"
    projected_by = "AttentionLayer"
    dropout: nn.Dropout
    mask_flag: bool
    output_attention: bool
    scale: float | None

    @staticmethod
    def inspect(layer: Any, query: Tensor, key: Tensor, *_: Any) -> Call | None:
        return Call(query.shape[1], query) if query.shape == key.shape else None

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: Any,
        tau: Any = None,
        delta: Any = None,
    ) -> tuple[Tensor, Tensor | None]:
        blocked = None
        if self.mask_flag:
            blocked = _future(keys.shape[1], keys) if attn_mask is None else attn_mask.mask
        heads = queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)
        output, weights = self.attend(
            heads,
            _bias(queries, blocked),
            self.dropout.p,
            need_weights=self.output_attention,
            scale=self.scale,
        )
        return output.transpose(1, 2).contiguous(), weights


class EnhancedPatchAttention(Adapter):
    """PatchTST's. Keys arrive transposed, and residual attention hands its scores on."""

    replaces = "neuralforecast._ScaledDotProductAttention"
    attn_dropout: nn.Dropout
    res_attention: bool
    scale: Tensor

    @staticmethod
    def inspect(layer: Any, query: Tensor, key: Tensor, *_: Any) -> Call | None:
        return Call(query.shape[2], query) if query.shape == key.mT.shape else None

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        prev: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        padding = None if key_padding_mask is None else key_padding_mask[:, None, None]
        heads, dropout = (q, k.mT, v), self.attn_dropout.p
        if not self.res_attention:
            # On this path, the original reads True as allowed.
            if attn_mask is not None and attn_mask.dtype == torch.bool:
                attn_mask = ~attn_mask
            return self.attend(heads, _bias(q, attn_mask, padding), dropout, need_weights=False)
        # What an earlier layer blocked stays blocked in the scores that it hands on.
        bias = _bias(q, attn_mask, padding)
        offset = _bias(q, bias, prev)
        scores = q @ k * self.scale if offset is None else q @ k * self.scale + offset
        if prev is not None and (prev.detach().amin() <= BLOCKING_BIAS):
            bias = offset
        return *self.attend(heads, bias, dropout, need_weights=True, scores=scores), scores


class EnhancedChannelAttention(Adapter):
    """basicts' attention, which is Leddam's cross-channel block."""

    replaces = "basicts.MultiHeadAttention"
    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    out_proj: nn.Linear
    dropout: nn.Dropout
    n_heads: int

    @staticmethod
    def inspect(layer: Any, query: Tensor, key: Tensor | None, *_: Any) -> Call | None:
        return Call(query.shape[1], query) if key is None else None

    @staticmethod
    def check(layer: Any, name: str) -> None:
        if layer.rope is not None or layer.num_kv_groups > 1:
            raise ValueError(
                f"The layer {name!r} has rotary positions or grouped keys, which are not "
                "supported. Leave it out with `include`."
            )

    def forward(
        self,
        hidden_states: Tensor,
        key_value_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_value: Any = None,
        use_cache: bool = False,
        output_attentions: bool = False,
        layer_idx: int | None = None,
    ) -> tuple[Tensor, Tensor | None, Any]:
        if use_cache or key_value_states is not None:
            raise ValueError(
                "Enhanced attention has a fixed token count, and takes no cache and no other keys."
            )
        projections = (self.q_proj, self.k_proj, self.v_proj)
        queries, keys, values = (
            split_heads(layer(hidden_states), self.n_heads) for layer in projections
        )
        heads, weights = self.attend(
            (queries, keys, values),
            _bias(queries, attention_mask),
            self.dropout.p,
            need_weights=output_attentions,
        )
        return self.out_proj(merge_heads(heads)), weights, past_key_value


ADAPTERS: tuple[type[Adapter], ...] = (
    EnhancedMultiheadAttention,
    EnhancedFullAttention,
    EnhancedPatchAttention,
    EnhancedChannelAttention,
)
