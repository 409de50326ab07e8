"""How many GPUs one vLLM server needs for a model."""

from transformers import PreTrainedConfig

from fairl_steps.core.errors import UserError
from fairl_steps.lib.models.layer_shapes import head_size, layer_configs

# In GiB on each GPU, beside the weights and the cache: activations and CUDA graphs.
WORKING_MEMORY = 3
# A server with room for fewer sequences of full length than this would crawl.
LEAST_SEQUENCES = 8


def _key_heads(layer: PreTrainedConfig) -> int:
    return int(getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads)


def cache_bytes_per_token(config: PreTrainedConfig) -> float:
    sizes = (_key_heads(layer) * head_size(layer) for layer in layer_configs(config))
    return float(2 * 2 * sum(sizes))  # Keys and values, of two bytes each.


def possible_sizes(config: PreTrainedConfig, gpus: int) -> list[int]:
    """vLLM divides the attention heads among a server's GPUs, and divides or repeats those of the keys."""
    shapes = {(layer.num_attention_heads, _key_heads(layer)) for layer in layer_configs(config)}
    return [
        n for n in range(1, gpus + 1) if all(heads % n == 0 and 0 in (keys % n, n % keys) for heads, keys in shapes)
    ]


def tensor_parallel_size(config: PreTrainedConfig, weights_gib: float, length: int, gpus: int, room_gib: float) -> int:
    """The fewest GPUs that hold the model, each with `room_gib`. The others serve replicas, which is faster."""
    sizes = possible_sizes(config, gpus)
    sequence = length * cache_bytes_per_token(config) / 2**30
    for sequences in (LEAST_SEQUENCES, 1):
        fitting = [n for n in sizes if (weights_gib + sequences * sequence) / n + WORKING_MEMORY <= room_gib]
        if fitting:
            return min(fitting, key=lambda size: (gpus % size, size))
    raise UserError(
        f"vLLM needs {weights_gib + sequence:.0f} GiB for this model, which it can spread over {max(sizes)} of the "
        f"{gpus} GPU(s), each with {max(0, room_gib):.0f} GiB to spare. Give it more GPUs, or in RL `rollout_gpus`."
    )
