"""The paper's equations one at a time, with no shortcut, on a FreEformer's own weights.

The tests check the network against this, and the speed benchmark times it.
"""

import torch
from torch.nn import functional as F


def _linear(layer, values):
    return F.linear(values, layer.weight, layer.bias)


def _dropped(values, module):
    return F.dropout(values, module.dropout.p, module.training)


def _attention(block, tokens):
    layer = block.attention
    parts = _linear(layer.qkv, tokens).chunk(3, -1)
    q, k, v = (part.unflatten(-1, (layer.n_heads, -1)).transpose(1, 2) for part in parts)
    weights = torch.softmax(q @ k.mT / q.shape[-1] ** 0.5, -1)
    if layer.learned is not None:
        weights = F.normalize(weights + F.softplus(layer.learned.logits), p=1, dim=-1)
    return _linear(layer.out, (_dropped(weights, block) @ v).transpose(1, 2).flatten(2))


def _encoded(encoder, spectrum):
    tokens = _linear(encoder.embed, spectrum.flatten(2))
    for block in encoder.blocks:
        tokens = block.attention_norm(tokens + _dropped(_attention(block, tokens), block))
        inner = _dropped(F.gelu(_linear(block.up, tokens)), block)
        tokens = block.feed_forward_norm(tokens + _dropped(_linear(block.down, inner), block))
    return _linear(encoder.restore, encoder.norm(tokens)).view(spectrum.shape)


def literal_forward(network, window):
    x, mixer = window.mT, network.mixer
    gain, shift = network.columns["gain"], network.columns["shift"]
    mean, deviation = x.mean(-1, keepdim=True), x.std(-1, correction=0, keepdim=True)
    x = (x - mean) / deviation * gain + shift
    extended = torch.einsum("bnt,d->bndt", x, mixer.extension)
    spectrum = torch.fft.rfft(extended, norm="ortho")
    real, imaginary = map(
        _encoded, mixer.branch_encoders(), (spectrum.real, spectrum.imag), strict=True
    )
    restored = torch.fft.irfft(torch.complex(real, imaginary), x.shape[-1], norm="ortho")
    hidden = F.gelu(_linear(mixer.head, (restored + extended).flatten(2)))
    y = _dropped(_linear(network.head, hidden), network.head)
    return ((y - shift) / gain * deviation + mean).mT
