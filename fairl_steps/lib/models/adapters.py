"""Chains of trained LoRA adapters: loading them, and merging them."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.lora import Linear, LoraLayer, ParamWrapper
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from fairl_steps.core.progress import warn
from fairl_steps.core.specs import ModelRef
from fairl_steps.core.store.artifacts import Manifest, Store
from fairl_steps.lib.models.families import is_wrapper, name_of, text_backbone
from fairl_steps.lib.models.loading import grow_vocabulary, load_weights, plain_folder, snapshot_folder
from fairl_steps.lib.models.lora_targets import embedding_names, excluding_towers

MOSTLY_KEPT = 0.9


def untie_if_trained(model: PreTrainedModel, config: LoraConfig) -> None:
    """Untie the head if the adapter changes it or the embeddings, or saving would drop one of the two."""
    head, touched = model.get_output_embeddings(), [*(config.modules_to_save or []), *config.target_modules]
    if head is None or head.weight is not model.get_input_embeddings().weight:
        return
    if any(name.rpartition(".")[2] in embedding_names(model) for name in touched):
        if not hasattr(head.weight, "ds_id"):  # ZeRO-3's shards cannot be copied, and PEFT trains copies anyway.
            head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}


@dataclass
class Lineage:
    # Every stage from the pretrained model on, oldest first.
    stages: list[tuple[Path, Manifest]]
    # The last full weights on the way, and the adapter stages after them.
    weights: Path
    adapters: list[tuple[Path, Manifest]]

    @property
    def quantize(self) -> str | None:
        """How the last adapter stage that quantised its base did so."""
        kinds = [manifest["settings"]["quantize"] for _, manifest in self.adapters]
        return next(filter(None, reversed(kinds)), None)


def lineage(model: ModelRef, store: Path) -> Lineage:
    """Follows the manifests, so that each adapter meets the very build of its parent that it was trained on."""
    stages: list[tuple[Path, Manifest]] = []
    stage, build = model.stage, None
    while stage:
        folder, manifest = Store(store).open(stage, build)
        stages.insert(0, (snapshot_folder(folder, None if stages else model.snapshot), manifest))
        stage = manifest["start"]
        build = manifest["parents"].get(stage)
    full = [n for n, (folder, _) in enumerate(stages) if (folder / "model").exists()]
    if not full:
        return Lineage(stages, model.root.folder, stages)
    return Lineage(stages, stages[full[-1]][0] / "model", stages[full[-1] + 1 :])


def _fit_to_wrapper(config: LoraConfig, model: PreTrainedModel, folder: Path) -> dict[str, str] | None:
    """The first release trained some wrappers as their language model alone. Returns how to rename such an adapter."""
    inside = name_of(text_backbone(model), model)
    with safe_open(folder / "adapter" / "adapter_model.safetensors", "pt") as file:
        if any(f".{inside}." in name for name in file.keys()):  # noqa: SIM118
            return None
    config.target_modules = {re.sub(r"^model\.", f"{inside}.", name) for name in config.target_modules}
    config.exclude_modules = excluding_towers(model, sorted(config.exclude_modules or []))
    return {r"^model\.": f"{inside}."}


def _attach(model: PreTrainedModel, folder: Path, manifest: Manifest) -> PeftModel:
    config = LoraConfig.from_pretrained(folder / "adapter")
    if config.task_type == "CAUSAL_LM" and model.get_output_embeddings() is None:
        config.task_type = None  # A language model's adapter, under a reward model: its head does not apply.
    grow_vocabulary(model, manifest["vocabulary"])
    untie_if_trained(model, config)
    renamed = _fit_to_wrapper(config, model, folder) if is_wrapper(model.config) else None
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return PeftModel.from_pretrained(
            model, folder / "adapter", config=config, torch_device="cpu", key_mapping=renamed
        )


def _unloaded(model: PreTrainedModel) -> PreTrainedModel:
    vars(model).pop("peft_config", None)
    return model


@torch.no_grad()
def merge_adapter(model: PreTrainedModel, folder: Path, manifest: Manifest) -> tuple[PreTrainedModel, float]:
    """The merged model, and the share of the adapter's update that would survive rounding its weights to bf16."""
    adapted, kept, whole = _attach(model, folder, manifest), 0.0, 0.0
    for layer in (module for module in adapted.modules() if type(module) is Linear):
        weight, update = layer.get_base_layer().weight.float(), layer.get_delta_weight("default").float()
        kept += float((((weight + update).bfloat16().float() - weight.bfloat16().float()) * update).sum())
        whole += float(update.square().sum())
    return _unloaded(adapted.merge_and_unload(safe_merge=True)), kept / whole if whole else 1.0


class FrozenUpdate:
    """A trained adapter's update, added to a layer's output. PEFT cannot see it, so cannot turn it off."""

    def __init__(self, down: Tensor, up: Tensor, scale: float) -> None:
        self.down, self.up, self.scale = down.detach(), up.detach(), scale

    def __call__(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        self.down, self.up = self.down.to(output.device), self.up.to(output.device)
        update = nn.functional.linear(nn.functional.linear(inputs[0].to(self.down.dtype), self.down), self.up)
        return output + (update * self.scale).to(output.dtype)


def freeze_adapter(model: PreTrainedModel, folder: Path, manifest: Manifest) -> PreTrainedModel:
    """Keep an adapter beside quantised or 16-bit weights. Merged into them, much of it would be rounded away."""
    adapted = _attach(model, folder, manifest)
    merged = 0
    for layer in [module for module in adapted.modules() if isinstance(module, LoraLayer)]:
        # PEFT adapts experts and routers as bare parameters, whose modules are no linear layers.
        if "default" in layer.lora_A and not isinstance(layer, ParamWrapper):
            update = FrozenUpdate(
                layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]
            )
            layer.get_base_layer().register_forward_hook(update)
        else:
            layer.merge()
            merged += 1
    if merged and model.dtype != torch.float32:
        warn(f"{merged} of {manifest['name']}'s LoRA layers are merged into 16-bit weights, which rounds their update.")
    return _unloaded(adapted.unload())


def warn_of_rounding(model: ModelRef, store: Path, dtype: torch.dtype) -> None:
    """For a job that has to take a merged model in 16 bits."""
    merged = Store(store).manifest(model.merged) if model.merged and dtype == torch.bfloat16 else None
    if merged and merged["kept_in_bf16"] < MOSTLY_KEPT:
        warn(f"this job needs {model.name} merged and in bf16, which keeps {merged['kept_in_bf16']:.0%} of its update.")


def load_trained(
    model: ModelRef, store: Path, dtype: torch.dtype, quantize: str | None = None, merged: bool = False, **options: Any
) -> PreTrainedModel:
    """A model as it was trained: merged where that loses nothing or `merged` demands it, else with frozen adapters."""
    chain = lineage(model, store)
    options.setdefault("as_published", not chain.stages)
    if chain.adapters and not model.merged:
        quantize = quantize or chain.quantize
    # Dequantised weights lie between the 16-bit values, so rounding does not pull a merge back onto them.
    elif not quantize and (merged or dtype == torch.float32 or chain.quantize):
        warn_of_rounding(model, store, dtype)
        return load_weights(model, plain_folder(model, store), dtype, **options)
    loaded = load_weights(model, chain.weights, dtype, quantize=quantize, **options)
    for folder, manifest in chain.adapters:
        loaded = freeze_adapter(loaded, folder, manifest)
    return loaded


def train_in_float32(model: PreTrainedModel) -> None:
    """AdamW's small updates vanish in 16-bit weights, which is what TRL and PEFT leave some trained layers in."""
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()


@contextmanager
def temporarily_merged(model: PreTrainedModel) -> Iterator[None]:
    """Merge the adapter where that rounds nothing away, for a quicker rollout. Then put back the very same weights."""
    layers = [module for module in model.modules() if type(module) is Linear and not module.merged]
    layers = [layer for layer in layers if layer.get_base_layer().weight.dtype == torch.float32]
    originals = [layer.get_base_layer().weight.data for layer in layers]
    if originals and originals[0].is_cuda and 2 * sum(w.nbytes for w in originals) > torch.cuda.mem_get_info()[0]:
        layers, originals = [], []
    try:
        with torch.no_grad():
            for layer, weight in zip(layers, originals, strict=True):
                layer.get_base_layer().weight.data = (weight + layer.get_delta_weight("default")).to(weight.dtype)
                layer.merged_adapters.append("default")
        yield
    finally:
        for layer, weight in zip(layers, originals, strict=True):
            layer.get_base_layer().weight.data = weight
            layer.merged_adapters.clear()
