"""Writes a model's weights as they come, in the form that `save_pretrained` gives them, holding one shard at most."""

from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from fairl_steps.core.files import write_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 2 * 10**9


def _save_configs(model: PreTrainedModel, folder: Path) -> None:
    # With this setting Transformers would wait for the other ranks.
    parallel = vars(model.config).pop("distributed_config", None)
    model.save_pretrained(folder, state_dict={})
    if parallel:
        model.config.distributed_config = parallel


def write_shards(model: PreTrainedModel, parts: Iterable[dict[str, Tensor]], folder: Path) -> None:
    """Each part holds whole layers' weights, under the model's own names. `model` need have none itself."""
    folder.mkdir(parents=True, exist_ok=True)
    shards: list[list[str]] = []
    waiting: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(waiting, folder / f"shard-{len(shards)}", {"format": "pt"})
        shards.append(list(waiting))
        waiting.clear()

    _save_configs(model, folder)
    for part in parts:
        kept = {name: weight for name, weight in part.items() if name not in (model._keys_to_ignore_on_save or [])}
        for name, weight in revert_weight_conversion(model, kept).items():
            if waiting and sum(one.nbytes for one in waiting.values()) + weight.nbytes > SHARD_BYTES:
                flush()
            # The pieces of a fused weight share its memory, which safetensors refuses.
            is_piece = weight.untyped_storage().nbytes() != weight.nbytes
            waiting[name] = weight.detach().to("cpu", copy=is_piece).contiguous()
            total += weight.nbytes
    flush()
    files = (
        [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)] if shards[1:] else [SINGLE]
    )
    for number, file in enumerate(files):
        (folder / f"shard-{number}").rename(folder / file)
    if shards[1:]:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": dict(sorted(places.items()))})
