"""Turn a stage into a plain Transformers folder, with its tokenizer, chat template, stop tokens and model card."""

from typing import Any

import torch

from fairl_steps.core.files import link_tree
from fairl_steps.core.progress import warn
from fairl_steps.lib.models.adapters import MOSTLY_KEPT, lineage, merge_adapter
from fairl_steps.lib.models.hardware import NAMED_DTYPES
from fairl_steps.lib.models.loading import load_chat, load_weights
from fairl_steps.lib.models.saving import check_weights, prepare_to_save
from fairl_steps.merge.card import model_card
from fairl_steps.merge.jobs import MergeSpec


def run(spec: MergeSpec) -> dict[str, Any]:
    chain = lineage(spec.model, spec.store)
    last = chain.stages[-1][1]
    quantize, kept, dtype_name = chain.quantize, 1.0, last["dtype"]
    if chain.adapters:
        # An adapter's update is often smaller than the gap between two 16-bit numbers.
        dtype_name = spec.model.root.dtype.replace("auto", "float32")
        dtype, chat = NAMED_DTYPES[dtype_name], load_chat(spec.model)
        scorer = last["settings"]["method"] == "reward"
        model = load_weights(spec.model, chain.weights, dtype, scorer=scorer, quantize=quantize, device_map={"": "cpu"})
        if quantize:
            model = model.dequantize(dtype=dtype)
        for folder, manifest in chain.adapters:
            model, kept = merge_adapter(model, folder, manifest)
        if dtype == torch.bfloat16 and kept < MOSTLY_KEPT:
            warn(f"merging in bf16 keeps {kept:.0%} of the adapter's update. Remove the model's `dtype` to keep all.")
        prepare_to_save(model, spec.model, chat)
        model.save_pretrained(spec.output, max_shard_size="5GB")
        chat.tokenizer.save_pretrained(spec.output)
        check_weights(spec.output)
    else:
        link_tree(chain.weights, spec.output)
    card = model_card(spec.model.root, [manifest for _, manifest in chain.stages], quantize, kept)
    (spec.output / "README.md").write_text(card, encoding="utf-8")
    return {"dtype": dtype_name, "kept_in_bf16": kept, "lineage": [manifest["id"] for _, manifest in chain.stages]}
