"""The shared-prefix forward. It replaces the one call through which TRL's trainers reach a model."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.utils import ModelOutput
from trl.trainer.utils import FusedCausalLMOutput, add_fused_lm_head

from fairl_steps.core.progress import say
from fairl_steps.lib.models.fused_layers import install_fused_layers
from fairl_steps.lib.models.head import score_tokens
from fairl_steps.lib.prefix import attention
from fairl_steps.lib.prefix.context_parallel import run_split
from fairl_steps.lib.prefix.tree import fold

Forward = Callable[..., ModelOutput]

# Architectures whose tokens meet only in causal attention. The tests compare each with the stock path.
SHAREABLE = {
    "cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo2",
    "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3",
}  # fmt: skip


def why_cannot_share_prefixes(config: PreTrainedConfig, wanted: bool, router_loss: bool = False) -> str | None:
    """Why a model has to take the stock path, or None if it need not."""
    if not wanted:
        return "`share_prefixes` is false"
    if config.model_type not in SHAREABLE:
        return f"the architecture {config.model_type} is not known to mix tokens in causal attention alone"
    if getattr(config, "use_bidirectional_attention", False):
        return "its attention is not causal"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the batch's length"
    return "its router loss weighs every token of every row" if router_loss else None


def share_prefixes(model: PreTrainedModel, reason_not_to: str | None) -> None:
    """Make a Transformers model take the shared path, or say why it cannot."""
    if reason_not_to:
        say(f"using the stock forward pass, without shared prefixes: {reason_not_to}")
    elif not is_shared(model):
        model.base_model.attention_kernel = model.config._attn_implementation
        model.config._attn_implementation_internal = attention.NAME
        install_fused_layers(model)


def is_shared(model: PreTrainedModel) -> bool:
    return bool(model.config._attn_implementation == attention.NAME)


def run_backbone(
    backbone: PreTrainedModel, tokens: Tensor | np.ndarray, positions: Tensor | np.ndarray, attend: attention.Attend
) -> Tensor:
    """The last hidden state of each token, for tokens that stand in one row: [tokens, hidden size]."""
    tokens, positions = (torch.as_tensor(values, device=backbone.device)[None] for values in (tokens, positions))
    return backbone(input_ids=tokens, position_ids=positions, use_cache=False, attend=attend).last_hidden_state[0]


def hidden_at(
    backbone: PreTrainedModel, input_ids: Tensor, attention_mask: Tensor, wanted: Tensor
) -> tuple[Tensor, Tensor]:
    """Hidden states, [states, hidden size], and for each true entry of `wanted`, in row order, the index of its state.

    The three arguments are [rows, tokens].
    """
    if not is_shared(backbone):
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)
        states = backbone(input_ids=input_ids, attention_mask=attention_mask, position_ids=positions, use_cache=False)
        hidden = states.last_hidden_state[wanted]
        return hidden, torch.arange(len(hidden), device=hidden.device)
    ids, real, asked = torch.stack([input_ids, attention_mask, wanted]).cpu().numpy()
    picks = [np.flatnonzero(row[present > 0]) for row, present in zip(asked, real, strict=True)]
    # Nothing after a row's last wanted token can matter.
    ends = [int(pick[-1]) + 1 if len(pick) else 1 for pick in picks]
    tree = fold([row[present > 0][:end].tolist() for row, present, end in zip(ids, real, ends, strict=True)])
    attend = attention.TreeAttention(tree, backbone.attention_kernel, backbone.device)
    run = functools.partial(run_backbone, backbone)
    if group := getattr(backbone, "context_group", None):
        run = functools.partial(run_split, run, group=group)
    hidden = run(tree.tokens, tree.positions, attend)
    nodes = np.concatenate([path[pick] for path, pick in zip(tree.paths, picks, strict=True)])
    return hidden, torch.from_numpy(nodes).to(hidden.device)


def _shared_log_probs(
    model: PreTrainedModel,
    input_ids: Tensor,
    attention_mask: Tensor,
    labels: Tensor,
    temperature: float,
    outputs: tuple[str, ...],
) -> FusedCausalLMOutput:
    targets = labels[:, 1:]
    scored = targets != -100
    hidden, nodes = hidden_at(model.base_model, input_ids, attention_mask, torch.nn.functional.pad(scored, (0, 1)))
    # Rows that predict the same token from the same node go through the head once.
    size = model.config.vocab_size
    pairs, inverse = (nodes * size + targets[scored].to(nodes.device)).unique(return_inverse=True)
    values = score_tokens(model, hidden.index_select(0, pairs // size), pairs % size, temperature, outputs)
    padded_values = {
        name: value.new_zeros(scored.shape, device=scored.device).masked_scatter(
            scored, value.to(scored.device).index_select(0, inverse.to(scored.device))
        )
        for name, value in values.items()
    }
    return FusedCausalLMOutput(label_mask=scored, **padded_values)


def replace_forward(model: PreTrainedModel, replacement: Callable[..., object]) -> None:
    """Route a model's calls to `replacement(original, **arguments)`, inside whatever later wraps the model."""
    original = model.forward

    @functools.wraps(original)
    def forward(*arguments: object, **named: object) -> object:
        return replacement(functools.partial(original, *arguments), **named)

    model.forward = forward


def patch_forward_for_log_probs(
    model: PreTrainedModel, temperature: float = 1.0, outputs: tuple[str, ...] = ("log_probs",)
) -> None:
    """Answer `model(..., fused_lm_head=True)` from the tree. A model that cannot share keeps TRL's own answer."""
    plain = type(model).forward.__get__(model)

    @functools.cache
    def stock_at(temperature: float) -> Forward:
        installed, model.forward = model.forward, plain
        add_fused_lm_head(model, temperature=temperature, outputs=outputs)
        fused, model.forward = model.forward, installed
        return fused

    def forward(stock: Forward, temperature: float = temperature, **given: Any) -> ModelOutput:
        if not given.get("fused_lm_head"):
            return stock(**given)
        mask = given["attention_mask"]
        # The head's Triton kernels run on the current GPU, and with layers spread out the head is on another.
        with torch.cuda.device_of(model.get_output_embeddings().weight):
            if is_shared(model):
                return _shared_log_probs(model, given["input_ids"], mask, given["labels"], temperature, outputs)
            if not mask[:, 0].all():
                given["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
            return stock_at(temperature)(**given)

    replace_forward(model, forward)


def patch_forward_for_scores(model: PreTrainedModel) -> None:
    """Answer a reward model's calls from the tree, where Transformers reads it: at the last token that is no pad."""

    def forward(stock: Forward, input_ids: Tensor, attention_mask: Tensor, **_: object) -> ModelOutput:
        columns = torch.arange(input_ids.shape[1], device=input_ids.device)
        last = (columns * attention_mask * (input_ids != model.config.pad_token_id)).argmax(1)
        hidden, nodes = hidden_at(model.base_model, input_ids, attention_mask, columns == last[:, None])
        return SequenceClassifierOutput(logits=model.score(hidden.index_select(0, nodes)).float())

    if is_shared(model):
        replace_forward(model, forward)
