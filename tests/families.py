"""A tiny random model of each family that people train today, saved as it is published, with its own chat template."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
import trl
from tiny import make_tokenizer

TEMPLATES = Path(trl.__path__[0], "chat_templates")
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
SPARSE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
GROUPED = SPARSE | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
THREE_AXES = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 1.0,
    }
}
DELTA_NET = THREE_AXES | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
LATENT = {
    "kv_lora_rank": 8,
    "q_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "head_dim": 4,
    "num_key_value_heads": 4,
}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 8}
QWEN_TOWER = {
    "depth": 1,
    "num_heads": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
}
TOWER = {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 8, "intermediate_size": 8}
GEMMA_4 = {
    "layer_types": ALTERNATING["layer_types"] * 2,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 5,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 4,
    "final_logit_softcapping": 5.0,
}


@dataclass
class Family:
    model_type: str
    template: str
    # The tokenizer's EOS, and then any other tokens that the model was published to stop at.
    stops: tuple[str, ...]
    text: dict = field(default_factory=dict)
    tower: dict | None = None


CHATML_END = ("<|im_end|>",)
FAMILIES = {
    "qwen3-moe": Family("qwen3_moe", "qwen3", CHATML_END, SPARSE | {"num_experts": 4}),
    "mixtral": Family("mixtral", "mistral", ("</s>",), {"num_local_experts": 3}),
    "qwen3.5": Family("qwen3_5", "qwen3_5_think", CHATML_END, DELTA_NET, QWEN_TOWER),
    "qwen3.5-moe": Family(
        "qwen3_5_moe",
        "qwen3_6",
        CHATML_END,
        DELTA_NET | SPARSE | {"num_experts": 4, "shared_expert_intermediate_size": 8},
        QWEN_TOWER,
    ),
    "qwen3-vl": Family("qwen3_vl", "qwen3_vl", CHATML_END, THREE_AXES, QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "gemma3": Family(
        "gemma3", "gemma3", ("<eos>", "<end_of_turn>"), ALTERNATING, TOWER | {"image_size": 32, "patch_size": 2}
    ),
    "gemma4": Family(
        "gemma4",
        "gemma4",
        ("<eos>", "<turn|>"),
        GEMMA_4,
        TOWER | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4},
    ),
    "gpt-oss": Family(
        "gpt_oss", "gptoss", ("<|return|>",), ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2}
    ),
    "glm4-moe": Family("glm4_moe", "glm4moe", ("<|endoftext|>", "<|user|>", "<|observation|>"), GROUPED),
    "deepseek-v3": Family("deepseek_v3", "deepseekv3", ("<\uff5cend\u2581of\u2581sentence\uff5c>",), GROUPED | LATENT),
    "nemotron-h": Family(
        "nemotron_h", "nemotron_3_nano", CHATML_END, MAMBA | {"layers_block_type": ["mamba", "attention", "mlp"]}
    ),
    "lfm2": Family("lfm2", "lfm2", CHATML_END, {"layer_types": ["conv", "full_attention"]}),
    "mistral3": Family(
        "mistral3",
        "mistral_medium_3_5",
        ("</s>",),
        {"model_type": "ministral3"},
        TOWER | {"head_dim": 8, "image_size": 28},
    ),
}
WRAPPERS = [name for name, family in FAMILIES.items() if family.tower]
# How templates spell the tokens that are special in their models' tokenizers.
SPECIAL = re.compile(
    r'<\|[\w:"]+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|<\w+_of_\w+>|\[/?[A-Z][A-Z_]{3,}\]|\[gMASK\]|<sop>|</assistant>'
)


def tokenizer_for(template, stops=("</s>",)):
    text = (TEMPLATES / f"{template}.jinja").read_text()
    special = dict.fromkeys(["<pad>", "<s>", *stops, *SPECIAL.findall(text)])
    return make_tokenizer(text, list(special), stops[0], pad_token="<pad>")


def make(name, **changes):
    """A family's model and tokenizer."""
    family = FAMILIES[name]
    tokenizer = tokenizer_for(family.template, family.stops)
    text = SIZES | {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    text |= {"initializer_range": 0.15} | ({} if "layers_block_type" in family.text else {"num_hidden_layers": 2})
    text |= family.text | ({"vocab_size_per_layer_input": len(tokenizer)} if name == "gemma4" else {}) | changes
    tied = {name: value for name, value in changes.items() if name == "tie_word_embeddings"}
    values = {"text_config": text, "vision_config": family.tower} | tied if family.tower else text
    auto = transformers.AutoModelForImageTextToText if family.tower else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(family.model_type, **json.loads(json.dumps(values))))
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):  # A state that fades at once would hide a branch that starts from the wrong one.
            weight.data.fill_(-3)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(list(family.stops))
    return model.eval(), tokenizer


def save(name, folder="tiny", **changes):
    for part in make(name, **changes):
        part.save_pretrained(folder)
    if name in WRAPPERS:
        Path(folder, "preprocessor_config.json").write_text('{"do_resize": false}')
    return str(folder)
