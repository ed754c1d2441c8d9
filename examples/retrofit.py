"""Give torch's own Transformer encoder the enhanced attention, started from the data."""

import torch
from generated import river
from torch import nn

from freeformer_forecast import enhance_attention

gauges = river()
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, batch_first=True), num_layers=2)
tokens = torch.randn(8, gauges.shape[1], 32)  # One token for each gauge.

enhance_attention(encoder, tokens, data=gauges)

for name, weight in encoder.named_parameters():
    if "learned" in name:
        leader = gauges.columns[weight[2].argmax().item()]
        print(name, tuple(weight.shape), "- the town looks to", leader)
print("Output:", tuple(encoder(tokens).shape))
