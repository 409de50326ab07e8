"""Rough sizes of a stage's GPU memory and disk use, from its architecture."""

from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from fairl_steps.core.settings.rl import Rl
from fairl_steps.lib.models.quantization import published_format
from fairl_steps.train.jobs import TrainSpec

# The CUDA context, the output head's chunks and the allocator's slack.
OVERHEAD = 2 * 2**30


@dataclass(frozen=True)
class Estimate:
    gpu_memory_gib: float
    # The part of that which no batch size changes: weights, gradients and the optimizer's state.
    fixed_gib: float
    scratch_gib: float
    store_gib: float


def estimate(spec: TrainSpec, model: PreTrainedModel, longest: int, recompute: bool) -> Estimate:
    """For bf16 training on the GPUs that the stage asks for. Reward models and vLLM come on top."""
    stage, resources, config = spec.settings, spec.resources, model.config.get_text_config()
    total = sum(weight.numel() for weight in model.parameters())
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    ranks = max(1, (resources.gpus or 1) * resources.nodes - resources.rollout_gpus)
    level = 3 if resources.strategy == "fsdp" or resources.tensor_parallel > 1 else resources.zero_stage

    def on_gpu(size: float, sharded_from: int, part: str = "") -> float:
        return 0 if part in resources.offload else size / (ranks if level >= sharded_from else 1)

    width = 2 if resources.zero_stage else 4
    # bitsandbytes quantises linear layers only, and so neither experts nor embeddings.
    linear = sum(m.weight.numel() for m in model.modules() if isinstance(m, nn.Linear) and not m.weight.requires_grad)
    packed = {"nf4": 0.6, "fp4": 0.6, "int8": 1.1}.get(stage.quantize or published_format(model.config) or "", 2)
    frozen = linear * packed + (total - trained - linear) * 2
    weights = on_gpu(frozen + trained * width, 3, "parameters")
    learning = on_gpu(trained * width, 2) + on_gpu(trained * (12 if resources.zero_stage else 8), 1, "optimizer")
    tokens, hidden, layers = (
        max(stage.micro_batch_tokens or 8192, longest),
        config.hidden_size,
        config.num_hidden_layers,
    )
    per_layer = 2 * (10 * hidden + 4 * (getattr(config, "intermediate_size", None) or 4 * hidden))
    activations = tokens * (layers * 2 * hidden + 2 * per_layer if recompute else layers * per_layer)
    copies = 2 if stage.critic_source not in (None, "none") else 1
    fixed = copies * (weights + learning)
    memory = fixed + copies * activations / resources.context_parallel + OVERHEAD
    if stage.has_reference_model:
        memory += weights
    if isinstance(stage, Rl):
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        cached = stage.concurrency * (stage.max_new_tokens + longest / stage.group_size)
        memory += cached * layers * 4 * heads * hidden / config.num_attention_heads + (2 * total if level == 3 else 0)
    checkpoints = (stage.keep_checkpoints + 1) * copies * trained * (14 if resources.zero_stage else 12)
    kept = trained * width + (2 * total if stage.lora else 0)
    return Estimate(*(size / 2**30 for size in (memory, fixed, checkpoints, kept)))
