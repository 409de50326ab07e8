"""Products whose backward passes are written out, so that they move less memory and keep less of it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Below this many weights, preparing a oneDNN kernel for each new shape costs more than it saves.
LARGE = 2**16
# oneDNN copies the weights into its own layout for each product. Without AVX-512, so few rows do not repay that.
FEW_ROWS = 32 if torch.backends.cpu.get_cpu_capability() == "AVX2" else 0


def project(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` without a gradient. On CPUs oneDNN's product is quicker than the BLAS that torch uses for float32."""
    plain = states.is_cpu and states.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not plain or weight.numel() < LARGE or not torch.backends.mkldnn.is_available():
        return F.linear(states, weight, bias)
    if bias is None and 1 < states.numel() // weight.shape[1] <= FEW_ROWS and weight.is_contiguous():
        columns = weight @ states.reshape(-1, weight.shape[1]).T
        return columns.T.contiguous().view(*states.shape[:-1], -1)
    return torch.ops.mkldnn._linear_pointwise.default(states.contiguous(), weight, bias, "none", [], "")


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else torch.tanh(scores / softcap) * softcap


class FrozenProjection(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return project(states, weight, None)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        (weight,) = context.saved_tensors
        return project(gradient.to(weight.dtype), weight.T, None), None


class AdaptedProjection(torch.autograd.Function):
    """A frozen layer and its LoRA, all in one type. Each way, the adapter's product adds itself to the layer's."""

    @staticmethod
    def forward(
        context: Any, states: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        narrow = (states @ down.T).mul_(scale)
        context.scale = scale
        context.save_for_backward(states, narrow, weight, down, up)
        return project(states, weight, bias).addmm_(narrow, up.T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        states, narrow, weight, down, up = context.saved_tensors
        of_narrow = (gradient @ up).mul_(context.scale)
        of_states = project(gradient, weight.T, None).addmm_(of_narrow, down) if context.needs_input_grad[0] else None
        return of_states, None, None, of_narrow.T @ states, gradient.T @ narrow, None


class Gated(torch.autograd.Function):
    """`silu(gate) * up`, without keeping `silu(gate)`, which is as large as anything that a layer keeps."""

    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gate, up = context.saved_tensors
        return torch.ops.aten.silu_backward(gradient * up, gate), F.silu(gate).mul_(gradient)
