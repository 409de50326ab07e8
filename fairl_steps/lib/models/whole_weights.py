"""A model's weights as ordinary tensors, one layer at a time, however they are sharded, quantised or adapted."""

from collections.abc import Iterator
from typing import cast

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from fairl_steps.lib.models import hardware, quantization
from fairl_steps.lib.models.adapters import FrozenUpdate, with_update
from fairl_steps.lib.models.by_layer import layers_of
from fairl_steps.lib.models.loading import gathered


def whole(weight: Tensor) -> Tensor:
    """Every rank has to call, if it is sharded."""
    if isinstance(weight, DTensor):
        return cast(DTensor, weight.detach().to(hardware.device())).full_tensor()
    with gathered([weight]):
        return weight.detach().clone() if hasattr(weight, "ds_id") else weight.detach()


def low_rank_updates(module: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """For a linear layer: the `down` and the scaled `up` of each frozen adapter, and of the one that is trained."""
    base = module.get_base_layer() if isinstance(module, LoraLayer) else module
    hooks = [hook for hook in base._forward_hooks.values() if isinstance(hook, FrozenUpdate)]
    found = [(hook.down, hook.up * hook.scale) for hook in hooks]
    if isinstance(module, LoraLayer) and "default" in module.lora_A:
        down, up = (whole(side["default"].weight) for side in (module.lora_A, module.lora_B))
        found.append((down, up * module.scaling["default"]))
    return [(down.to(hardware.device()).float(), up.to(hardware.device()).float()) for down, up in found]


def _other_update(layer: LoraLayer) -> Tensor:
    """Of an adapter on experts or embeddings, whose layout only PEFT knows."""
    own = {name: weight for name, weight in layer.named_parameters() if name.startswith("lora_")}
    places = [(layer.get_submodule(name.rpartition(".")[0])._parameters, name.rpartition(".")[2]) for name in own]
    try:
        for (holder, key), weight in zip(places, own.values(), strict=True):
            holder[key] = nn.Parameter(whole(weight), requires_grad=False)
        with gathered([layer.get_param()] if isinstance(layer, ParamWrapper) else []):
            return torch.as_tensor(layer.get_delta_weight("default"))
    finally:
        for (holder, key), weight in zip(places, own.values(), strict=True):
            holder[key] = weight


def _own_weights(module: nn.Module, dtype: torch.dtype, adapted: bool) -> dict[str, Tensor]:
    """Those that a module holds itself. One that is neither quantised nor adapted keeps its dtype."""
    base = module.get_base_layer() if isinstance(module, LoraLayer) else module
    kept = {name: buffer for name, buffer in base._buffers.items() if name not in base._non_persistent_buffers_set}
    own = [*base._parameters.items(), *kept.items()]  # ZeRO-3's kind of mapping loses its items under `|`.
    weights = {name: whole(weight) for name, weight in own if weight is not None}
    if quantization.is_packed(base):
        weights["weight"] = quantization.unpacked(base, weights["weight"], dtype)
    if not adapted:
        return weights
    is_transposed = isinstance(module, LoraLayer) and vars(module).get("fan_in_fan_out")
    updates = {}
    if not isinstance(module, ParamWrapper) and (pairs := low_rank_updates(module)):
        update = torch.cat([up for _, up in pairs], 1) @ torch.cat([down for down, _ in pairs])
        updates["weight"] = update.T if is_transposed else update
        if isinstance(module, LoraLayer) and module.use_dora.get("default"):
            return weights | {"weight": with_update(weights["weight"].to(update), updates["weight"], module).to(dtype)}
    while isinstance(module, LoraLayer):  # PEFT nests one wrapper for each of the experts' weights.
        if isinstance(module, ParamWrapper) or "default" in module.lora_embedding_A:
            updates[vars(module).get("parameter_name", "weight")] = _other_update(module)
        module = module.base_layer
    return weights | {name: (weights[name].to(update) + update).to(dtype) for name, update in updates.items()}


def weights_under(
    module: nn.Module, prefix: str, dtype: torch.dtype, apart: set[nn.Module], adapted: bool = True
) -> dict[str, Tensor]:
    """By the names that they have without adapters. The modules in `apart` are left out."""
    if isinstance(module, ModulesToSaveWrapper):
        module = module.modules_to_save["default"]
    found = {prefix + name: weight for name, weight in _own_weights(module, dtype, adapted).items()}
    base = module.get_base_layer() if isinstance(module, LoraLayer) else module
    for name, child in base._modules.items():
        if child is not None and child not in apart:
            found |= weights_under(child, f"{prefix}{name}.", dtype, apart, adapted)
    return found


def without_tied_copies(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: weight for name, weight in weights.items() if name not in model.all_tied_weights_keys}


@torch.no_grad()
def whole_weights(model: PreTrainedModel, dtype: torch.dtype, adapted: bool = True) -> Iterator[dict[str, Tensor]]:
    """With the adapters merged into them, if `adapted`. Every rank has to go through them all."""
    layers = layers_of(model)
    yield without_tied_copies(model, weights_under(model, "", dtype, set(layers.values()), adapted))
    for name, layer in layers.items():
        yield without_tied_copies(model, weights_under(layer, f"{name}.", dtype, set(), adapted))
