"""Linear layers that take the faster of torch's two CPU libraries.

torch multiplies with MKL. On AMD's processors with AVX-512, oneDNN is about twice as fast.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Below either size, the call costs more than it saves.
LEAST_MULTIPLICATIONS = 2**23
LEAST_WIDTH = 32

_CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
# Only AMD has SSE4a.
ONEDNN_IS_FASTER = bool(
    _CPU.get("sse4a") and _CPU.get("avx512_f") and torch.backends.mkldnn.is_available()
)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            linear(gradient, weight.T) if needed[0] else None,
            _over_rows(rows, inputs.flatten(0, -2)) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
        )


def _over_rows(left: Tensor, right: Tensor) -> Tensor:
    """``left.T @ right``. oneDNN copies a transposed input, so that is the narrower one."""
    if left.shape[1] > right.shape[1]:
        return _over_rows(right, left).T
    return linear(left.T, right.T)


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    return bool(
        ONEDNN_IS_FASTER
        and not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and inputs.numel() * len(weight) >= LEAST_MULTIPLICATIONS
        and min(*weight.shape, inputs.numel() // weight.shape[1]) >= LEAST_WIDTH
        and inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and torch.backends.mkldnn.enabled
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
    )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As ``torch.nn.functional.linear``."""
    if not _suits_onednn(inputs, weight):
        return F.linear(inputs, weight, bias)
    # oneDNN has only a slow loop for weights that are neither packed nor transposed.
    packed = weight if weight.T.is_contiguous() else weight.contiguous()
    return _Product.apply(inputs, packed, None if bias is None else bias.contiguous())


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def silent(n_inputs: int, n_outputs: int) -> Linear:
    """A layer that starts with no effect, and uses up no random numbers."""
    layer = Linear(n_inputs, n_outputs, device="meta").to_empty(device="cpu")
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer
