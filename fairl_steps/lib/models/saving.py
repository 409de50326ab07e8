"""What a model needs before it is saved, and the check of what was saved."""

from pathlib import Path

from safetensors import safe_open
from transformers import GenerationConfig, PreTrainedModel

from fairl_steps.core.errors import Failure
from fairl_steps.core.specs import ModelRef
from fairl_steps.lib.data.chat import Chat


def prepare_to_save(model: PreTrainedModel, source: ModelRef, chat: Chat) -> None:
    """Make plain Transformers pad and stop as fairl does."""
    model.config.get_text_config().pad_token_id = chat.tokenizer.pad_token_id
    if not model.can_generate():
        return
    model.config.get_text_config().use_cache = True
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # Some published settings contradict each other, and Transformers refuses to save those.
        model.generation_config = GenerationConfig(bos_token_id=chat.tokenizer.bos_token_id)
    model.generation_config.eos_token_id = chat.stops
    model.generation_config.pad_token_id = chat.tokenizer.pad_token_id
    model.generation_config._from_model_config = False


def check_weights(folder: Path) -> None:
    """Refuse weights that are absent, empty (as a sharded save can leave them) or not finite."""
    count = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensor, count = file.get_tensor(name), count + 1
                if tensor.numel() == 0 or not tensor.isfinite().all():
                    fault = "empty" if tensor.numel() == 0 else "not finite"
                    raise Failure(f"the saved weight {name} is {fault}, so no model is published.")
    if count == 0:
        raise Failure(f"no weights were saved in {folder}, so no model is published.")
