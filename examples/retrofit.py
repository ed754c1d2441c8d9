"""Give torch's own Transformer encoder the enhanced attention."""

import torch
from torch import nn

from freeformer_forecast import enhance_attention

encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, batch_first=True), num_layers=2)
tokens = torch.randn(8, 21, 32)

enhance_attention(encoder, tokens)

for name, weight in encoder.named_parameters():
    if "learned" in name:
        print(name, tuple(weight.shape))
print("Output:", tuple(encoder(tokens).shape))
