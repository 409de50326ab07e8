"""Cheaper forward passes for the layers that every model repeats. They change nothing but rounding."""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import SiLUActivation

from fairl_steps.lib.models.families import family_of
from fairl_steps.lib.models.fused_ops import LARGE, AdaptedProjection, FrozenProjection, Gated, project


def _stands_alone(layer: nn.Module) -> bool:
    """Whether a layer's weights may be used without calling it: nothing gathers, moves or unpacks them for a call."""
    hooked = layer._forward_pre_hooks or layer._forward_hooks or hasattr(layer, "_hf_hook")
    whole = type(layer.weight) is nn.Parameter and not hasattr(layer.weight, "ds_id")
    return type(layer) is nn.Linear and whole and not hooked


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


def _gated(block: Any, states: Tensor) -> Tensor:
    gate, up = block.gate_proj(states), block.up_proj(states)
    return block.down_proj(Gated.apply(gate, up) if gate.requires_grad else F.silu(gate) * up)


def _adapted(layer: lora.Linear, states: Tensor) -> Tensor:
    """PEFT's forward without its float32 copy of the input, and without its passes over the output to scale and add."""
    base = layer.base_layer
    if layer.disable_adapters or layer.merged:
        return base(states)
    down, up, dropout, scale = (of["default"] for of in (layer.lora_A, layer.lora_B, layer.lora_dropout, layer.scaling))
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else down.weight.dtype
    if (
        torch.is_grad_enabled()
        and type(dropout) is nn.Identity
        and all(map(_stands_alone, (base, down, up)))
        and all(weight.dtype == dtype and not weight.requires_grad for weight in base.parameters())
        and up.bias is None
    ):
        rows, adapter = states.flatten(0, -2).to(dtype), (down.weight.to(dtype), up.weight.to(dtype))
        return AdaptedProjection.apply(rows, base.weight, base.bias, *adapter, scale).unflatten(0, states.shape[:-1])
    result = base(states)
    return result.add(up(down(dropout(states.to(dtype)))), alpha=scale).to(result.dtype)


def install_fused_layers(model: PreTrainedModel) -> None:
    family = family_of(model.config)
    for module in model.modules():
        if "forward" in vars(module):  # Wrapped already, as when layers are spread over GPUs.
            continue
        if type(module) is nn.Linear and module.weight.numel() >= LARGE and not torch.cuda.is_available():
            module.forward = MethodType(_linear, module)  # type: ignore[method-assign]
        elif type(module).__name__ == family.plain_norm:
            module.forward = MethodType(_norm, module)
        elif type(module).__name__ == family.gated_block and isinstance(module.act_fn, nn.SiLU | SiLUActivation):
            module.forward = MethodType(_gated, module)
        elif type(module) is lora.Linear and not module.lora_variant:
            module.forward = MethodType(_adapted, module)


def remove_fused_layers(model: nn.Module) -> None:
    for module in model.modules():
        own = vars(module).get("forward")
        if isinstance(own, MethodType) and own.__func__ in (_linear, _norm, _gated, _adapted):
            del module.forward
