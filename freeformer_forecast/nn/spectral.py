"""The paper's core: from a window, through its spectrum, to the head's hidden layer."""

import torch
from torch import Tensor, nn

from freeformer_forecast.config import NetworkConfig
from freeformer_forecast.nn.attention import Tokens
from freeformer_forecast.nn.bases import basis_matrices
from freeformer_forecast.nn.encoder import Encoder
from freeformer_forecast.nn.products import Linear, linear


class SpectralMixer(nn.Module):
    """Extension, transform, one encoder per branch, inverse transform, shortcut, first head layer.

    Everything after the encoders is linear. With many tokens it is cheaper to multiply those
    layers into one matrix than to pass each token through them. Both ways give the same result.
    """

    analysis: Tensor
    synthesis: Tensor

    def __init__(self, n_variates: int, lookback: int, width: int, config: NetworkConfig) -> None:
        super().__init__()
        self.lookback = lookback
        n_branches = 1 if config.branches == "joint" else 2
        matrices = basis_matrices(config.basis, lookback)
        for name, matrix in zip(("analysis", "synthesis"), matrices, strict=True):
            by_branch = matrix.reshape(n_branches, -1, lookback)
            self.register_buffer(name, torch.tensor(by_branch, dtype=torch.float32))
        n_coefficients = self.analysis.shape[1]
        # A lone random factor could start near zero and mute the input.
        start = torch.ones if config.embed_size == 1 else torch.randn
        self.extension = nn.Parameter(start(config.embed_size))
        self.encoders = nn.ModuleList(
            Encoder(n_variates, n_coefficients, config)
            for _ in range(2 if config.branches == "separate" else 1)
        )
        self.head = Linear(config.embed_size * lookback, width)

        to_spectrum = n_branches * config.embed_size * n_coefficients * (config.d_model + lookback)
        stepwise = to_spectrum + self.head.weight.numel()
        folded = width * (n_branches * config.d_model + lookback)
        saving = stepwise - folded
        self.fold_from_tokens = width * to_spectrum / saving if saving > 0 else None

    def branch_encoders(self) -> list[Encoder]:
        """The encoder of each branch, which is the same one twice if they share it."""
        encoders = [module for module in self.encoders if isinstance(module, Encoder)]
        return encoders * (len(self.analysis) // len(encoders))

    def forward(self, window: Tensor, about: Tokens) -> Tensor:
        """Map the end of (batch, variates, time) to (batch, variates, width)."""
        window = window[..., -self.lookback :]
        tokens = [
            encoder(window, analysis, self.extension, about)
            for encoder, analysis in zip(self.branch_encoders(), self.analysis, strict=True)
        ]
        fold = torch.compiler.is_exporting() or (
            self.fold_from_tokens is not None
            and window.shape[0] * window.shape[1] >= self.fold_from_tokens
        )
        return self._folded(window, tokens) if fold else self._stepwise(window, tokens)

    def _stepwise(self, window: Tensor, tokens: list[Tensor]) -> Tensor:
        spectra = [
            encoder.restore(branch).unflatten(-1, (len(self.extension), -1))
            for encoder, branch in zip(self.branch_encoders(), tokens, strict=True)
        ]
        restored = torch.cat(spectra, -1) @ self.synthesis.flatten(0, 1)
        with_shortcut = torch.addcmul(restored, window.unsqueeze(-2), self.extension[:, None])
        return self.head(with_shortcut.flatten(-2))

    def _folded(self, window: Tensor, tokens: list[Tensor]) -> Tensor:
        head = self.head.weight.unflatten(1, (len(self.extension), -1))
        weights = [self.extension @ head]
        bias: Tensor = self.head.bias
        for encoder, synthesis in zip(self.branch_encoders(), self.synthesis, strict=True):
            from_spectrum = linear(head, synthesis).flatten(1)
            weights.append(linear(from_spectrum, encoder.restore.weight.T))
            bias = bias + from_spectrum @ encoder.restore.bias
        return linear(torch.cat([window, *tokens], -1), torch.cat(weights, 1), bias)
