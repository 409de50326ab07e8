"""Cheaper forward passes for the layers that every model repeats. They change nothing but rounding."""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

# Norms that are `weight * x / rms(x)` and nothing else. Gemma's, for one, adds 1 to its weight.
PLAIN_NORMS = {
    f"{name}RMSNorm"
    for name in ("Granite", "Llama", "Mistral", "Mixtral", "Olmo2", "Phi3", "Qwen2", "Qwen3", "Qwen3Moe", "SmolLM3")
}
# Below this many weights, preparing a oneDNN kernel for each new shape costs more than it saves.
LARGE = 2**16


def project(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` without a gradient. On CPUs oneDNN's product is quicker than the BLAS that torch uses for float32."""
    plain = states.is_cpu and states.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if plain and weight.numel() >= LARGE and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(states.contiguous(), weight, bias, "none", [], "")
    return F.linear(states, weight, bias)


class FrozenProjection(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return project(states, weight, None)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        (weight,) = context.saved_tensors
        return gradient.to(weight.dtype) @ weight, None


def _linear(layer: nn.Linear, states: Tensor) -> Tensor:
    weight = layer.weight
    if weight.is_cpu and type(weight) is nn.Parameter and not hasattr(weight, "ds_id"):
        if not torch.is_grad_enabled():
            return project(states, weight, layer.bias)
        if not weight.requires_grad and layer.bias is None:
            return FrozenProjection.apply(states, weight)
    return F.linear(states, weight, layer.bias)


def _norm(layer: Any, states: Tensor) -> Tensor:
    """One kernel on a GPU instead of seven, and no float32 copy to keep for the backward pass."""
    if not states.is_cuda or states.dtype != layer.weight.dtype or type(layer.weight) is not nn.Parameter:
        return type(layer).forward(layer, states)
    with torch.autocast("cuda", enabled=False):
        return F.rms_norm(states, layer.weight.shape, layer.weight, layer.variance_epsilon)


def _adapted(layer: Any, states: Tensor) -> Tensor:
    """PEFT's forward without its float32 copy of the input, and without its pass over the output to scale it."""
    result = layer.base_layer(states)
    if layer.disable_adapters or layer.merged:
        return result
    down, up = layer.lora_A["default"], layer.lora_B["default"]
    if not torch.is_autocast_enabled(states.device.type):
        states = states.to(down.weight.dtype)
    return result.add(up(down(layer.lora_dropout["default"](states))), alpha=layer.scaling["default"]).to(result.dtype)


def streamline(model: nn.Module) -> None:
    for module in model.modules():
        if "forward" in vars(module):  # Wrapped already, as when layers are spread over GPUs.
            continue
        if type(module) is nn.Linear and module.weight.numel() >= LARGE and not torch.cuda.is_available():
            module.forward = MethodType(_linear, module)  # type: ignore[method-assign]
        elif type(module).__name__ in PLAIN_NORMS:
            module.forward = MethodType(_norm, module)
        elif type(module) is lora.Linear and not module.lora_variant:
            module.forward = MethodType(_adapted, module)
