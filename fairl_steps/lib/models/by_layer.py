"""Loads a model one layer at a time, so that no process has to hold all of it.

It steps into Transformers' own loader, which converts, unpacks and quantises each layer's weights as it always does.
`tests/test_private_apis.py` checks that what it uses is still there.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """The repeated blocks by their names: the items of the outermost lists."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and layer_holding(name, found) is None:
            found |= {f"{name}.{number}": layer for number, layer in enumerate(module)}
    return found


def layer_holding(name: str, layers: dict[str, nn.Module]) -> str | None:
    parts = name.split(".")
    return next((prefix for end in range(1, len(parts)) if (prefix := ".".join(parts[:end])) in layers), None)


@contextmanager
def _opened(files: list[str]) -> Iterator[dict[str, Any]]:
    """A checkpoint's tensors, which are read only when they are used. Closing it gives their pages back."""
    with ExitStack() as held:
        tensors: dict[str, Any] = {}
        for file in files:
            if file.endswith(".safetensors"):
                opened = held.enter_context(safe_open(file, "pt"))
                tensors |= {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            else:
                tensors |= torch.load(file, "cpu", mmap=True)
        yield tensors


@dataclass
class Deferred:
    """The layers that `from_pretrained` has left on the meta device, each with a function that loads it.

    That returns the names of any of the layer's weights that the checkpoint lacks.
    """

    loaders: dict[str, Callable[[], list[str]]] = field(default_factory=dict)

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        stock = PreTrainedModel._load_pretrained_model

        def all_but_the_layers(model: PreTrainedModel, _: object, files: list[str], settings: Any) -> Any:
            layers, expected = layers_of(model), model.state_dict()
            renamings = [one for one in settings.weight_mapping or [] if isinstance(one, WeightRenaming)]
            converters = [one for one in settings.weight_mapping or [] if isinstance(one, WeightConverter)]
            stored: dict[str | None, list[str]] = {}
            with _opened(files) as tensors:
                for key in tensors:
                    name = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)[0]
                    name = key if name not in expected and key in expected else name
                    stored.setdefault(layer_holding(name, layers), []).append(key)

            def load(layer: str | None) -> Any:
                own = [name for name in expected if layer_holding(name, layers) == layer]
                with _opened(files) as tensors:
                    report, offloaded = stock(
                        model, {key: tensors[key] for key in stored.get(layer, [])}, files, settings, own
                    )
                report.missing_keys.intersection_update(own)
                return report, offloaded

            def lacking(layer: str) -> Callable[[], list[str]]:
                def loader() -> list[str]:
                    report = load(layer)[0]
                    faulty = {*report.missing_and_mismatched(), *report.conversion_errors}
                    return sorted(faulty - model.all_tied_weights_keys.keys())

                return loader

            self.loaders = {layer: lacking(layer) for layer in layers}
            for weight in (weight for layer in layers.values() for weight in layer.parameters()):
                weight._is_hf_initialized = True  # type: ignore[attr-defined]  # Packed ones could not be.
            return load(None)

        with patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(all_but_the_layers)):
            yield
